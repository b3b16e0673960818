"""What a Pair may hold. The conformance stages test its kernels."""

import pickle

import numpy as np
import pytest

import anygemm as ag

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 30, 32), (32, 90)))
GATE, UP = W[:, :45], W[:, 45:]


def mixed(first, second):
    return first * 100 + second


@pytest.mark.parametrize(
    "halves",
    [
        lambda: (GATE, UP),
        lambda: (W[:, 0::2], W[:, 1::2]),
        lambda: (GATE.astype(np.float16), UP.copy()),
        lambda: (ag.pack(GATE), ag.pack(UP)),
        lambda: (GATE[:, 0], UP[:, 0]),
        lambda: (GATE.tolist(), UP.tolist()),
    ],
)
def test_each_kind_of_half(halves):
    first, second = halves()
    expected = mixed(X @ np.asarray(first), X @ np.asarray(second))
    np.testing.assert_array_equal(ag.gemm(X, ag.Pair(first, second), epilogue=mixed), expected)


def test_alpha_c_and_a_plain_bias_apply_to_both(device):
    c, bias = (X @ GATE)[0], W[0, :45]
    found = ag.gemm(X, ag.Pair(GATE, UP), alpha=2, c=c, bias=bias, epilogue=lambda g, u: (g, u), device=device)
    np.testing.assert_array_equal(found, [2 * X @ each + c + bias for each in (GATE, UP)])


def test_a_half_may_go_unused(device):
    np.testing.assert_array_equal(ag.gemm(X, ag.Pair(GATE, UP), epilogue=lambda g, u: g, device=device), X @ GATE)


def test_an_empty_k_and_an_out_that_is_the_second_half(device):
    found = ag.gemm(X[..., :0], ag.Pair(GATE[:0], UP[:0]), bias=ag.Pair(1, 2), epilogue=mixed, device=device)
    assert found.shape == (2, 30, 45) and (found == 102).all()
    square, up = W[:, :32], UP.copy()
    ag.gemm(square, ag.Pair(GATE.copy(), up), epilogue=mixed, out=up, device=device)
    np.testing.assert_array_equal(up, mixed(square @ GATE, square @ UP))


def test_experts_with_a_bias_each_and_a_deterministic_scatter(device):
    gates, ups, biases = np.stack([GATE, UP]), np.stack([UP, -GATE]), W[:4, :45].reshape(2, 2, 45)
    rows, group, out = np.arange(30) // 2, np.arange(30) // 20, np.zeros((15, 45), np.float32)
    placed = {"offsets": [20, 30], "scatter": rows, "accumulate": True, "deterministic": True, "out": out}
    ag.grouped_gemm(X[0], ag.Pair(gates, ups), bias=ag.Pair(*biases), epilogue=mixed, device=device, **placed)
    sums = (np.einsum("rk,rkn->rn", X[0], w[group]) + b[group] for w, b in zip((gates, ups), biases, strict=True))
    np.testing.assert_array_equal(out, mixed(*sums).reshape(15, 2, 45).sum(1))


def test_a_plan_takes_other_pairs_and_is_pickled():
    plan = pickle.loads(pickle.dumps(ag.plan(ag.gemm, X, ag.Pair(GATE, UP), epilogue=mixed)))
    np.testing.assert_array_equal(plan(X, ag.Pair(UP, GATE)), mixed(X @ UP, X @ GATE))
    with pytest.raises(ag.ArgumentTypeError, match="each call must pass one"):
        plan(X, GATE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.Pair(GATE, W), r"one shape, but have \(32, 45\) and \(32, 90\)"),
        (lambda: ag.gemm(X, ag.Pair(GATE.tolist(), W.tolist()), epilogue=mixed), "one shape"),
        (lambda: ag.grouped_gemm([X[0]], ag.Pair([GATE], [W]), epilogue=mixed), "one shape"),
        (lambda: ag.gemm(X, ag.Pair(GATE, ag.quantize(UP.T, "int8").T), epilogue=mixed), "quantised alike"),
        (lambda: ag.gemm(X, ag.Pair(GATE, UP)), "a function of both"),
        (lambda: ag.gemm(X, ag.Pair(GATE, UP), epilogue=lambda acc: acc), "two accumulators"),
        (lambda: ag.gemm(ag.Pair(X, X), GATE), "it is a Pair"),
        (lambda: ag.gemm(X, GATE, bias=ag.Pair(1, 2)), "it is a Pair"),
        (lambda: ag.nearest(X[0], ag.Pair(X[0], X[1])), "it is a Pair"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ag.Error, match=message):
        call()
