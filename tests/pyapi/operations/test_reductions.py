"""What reductions do with their arguments. The conformance stages test their kernels."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

RNG = np.random.default_rng(0)
A, B = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 30, 20), (20, 45)))


@pytest.mark.parametrize(("a", "b"), [(A, B), (A[0, 0], B), (A, B[:, 0]), (A[:, :1], B), (A[0, 0], np.stack([B, -B]))])
def test_the_axes_are_those_of_the_result(device, a, b):
    product = a @ b
    axes = [-1, -2, (-2, -1)] if product.ndim > 1 else [-1]
    found = ag.gemm(a, b, epilogue=lambda acc: [ep.argmax(acc, axis) for axis in axes], device=device)
    expected = [product.argmax(axis) for axis in axes[:2]] + [product.reshape(*product.shape[:-2], -1).argmax(-1)]
    for ours, theirs in zip(found, expected, strict=False):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_types():
    def epilogue(acc):
        return acc, ep.sum(acc), ep.max(acc), ep.sum(acc > 0), ep.max(acc > 0), ep.argmin(acc)

    for given, expected in (("f2", "f2 f4 f4 i8 ? i8"), ("i1", "i4 i8 i4 i8 ? i8")):
        found = ag.gemm(A.astype(given), B.astype(given), epilogue=epilogue)
        for ours, theirs, dtype in zip(found, ep.evaluate(epilogue, A @ B), expected.split(), strict=True):
            np.testing.assert_array_equal(ours, theirs.astype(dtype), strict=True)


def test_one_out_dtype_is_for_what_is_stored_or_else_for_what_is_no_index():
    stored = ag.Plan(ag.gemm, (A, B), {"epilogue": lambda acc: (ep.sum(acc), acc), "out_dtype": "f16"}, None)
    alone = ag.Plan(ag.gemm, (A, B), {"epilogue": lambda acc: (ep.sum(acc), ep.argmax(acc)), "out_dtype": "f8"}, None)
    assert str(stored.problem).endswith("to f16, sum as f32")
    assert str(alone.problem).endswith("to sum as f64, argmax as int64")


def test_a_complex_sum():
    np.testing.assert_array_equal(ag.gemm(A * (1 + 2j), B, epilogue=ep.sum), (A * (1 + 2j) @ B).sum(-1))


def test_empty_axes(device):
    total, log_total = ag.gemm(A, B[:, :0], epilogue=lambda acc: (ep.sum(acc), ep.logsumexp(acc)), device=device)
    assert total.shape == (2, 30) and not total.any() and (log_total == -np.inf).all()
    assert ag.gemm(A[:, :0], B, epilogue=ep.max, device=device).shape == (2, 0)
    sums = ag.grouped_gemm([A[0], A[0, :0]], [B[:, :0], B], epilogue=ep.sum, device=device)
    assert [each.tolist() for each in sums] == [[0] * 30, []]


def test_an_out_that_overlaps_an_input(device):
    a = A[0].copy()
    ag.gemm(a, B[:, :20], epilogue=ep.sum, out=a[:, 3], device=device)
    np.testing.assert_array_equal(a[:, 3], (A[0] @ B[:, :20]).sum(1))


def test_rows_that_are_skipped_give_zero():
    found = ag.grouped_gemm(A[0], B[None], offsets=[3], gather=[4, -1, 7, 8], epilogue=lambda acc: ep.max(acc + 100))
    assert found.tolist() == [(A[0, 4] @ B).max() + 100, 0, (A[0, 7] @ B).max() + 100, 0]


def test_a_plan_is_pickled_and_repeats_its_bits(device):
    x, w = RNG.standard_normal((200, 30), np.float32), RNG.standard_normal((30, 5000), np.float32)
    plan = ag.plan(ag.gemm, x, w, epilogue=lambda acc: ep.logsumexp(acc, (-2, -1)), device=device)
    assert plan(x, w) == pickle.loads(pickle.dumps(plan))(x, w) == pytest.approx(ep.logsumexp(x @ w, (-2, -1)))


@pytest.mark.parametrize("target", ["avx2", "sm90", "gfx942"])
def test_the_workspace_does_not_grow_with_the_product(target):
    def workspace(side):
        a, b = ag.TensorSpec((side, 64), "f16"), ag.TensorSpec((64, side), "f16")
        keywords = {"epilogue": lambda acc: (ep.min(acc, -1), ep.min(acc, -2))}
        return ag.Plan(ag.gemm, (a, b), keywords, target).explain().facts["workspace_bytes"]

    assert workspace(10**6) < 11 * workspace(10**5) < 11 * 10**5 * 1024


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.gemm(A, B, epilogue=lambda acc: acc / ep.sum(acc)), "may only be returned"),
        (lambda: ag.gemm(A, B, epilogue=lambda acc: ep.max(ep.sum(acc))), "may only be returned"),
        (lambda: ag.gemm(A, B, epilogue=lambda acc: np.sqrt(ep.sum(acc))), "may only be returned"),
        (lambda: ep.evaluate(lambda acc: acc - ep.max(acc), A), "may only be returned"),
        (lambda: ag.gemm(A, B, epilogue=lambda acc: ep.sum(acc, None)), "takes axis=-1"),
        (lambda: ag.gemm(A, B, epilogue=lambda acc: ep.max(acc, acc)), "takes axis=-1"),
        (lambda: ag.gemm(A, B, epilogue=lambda acc: ep.sum(acc, 0)), "only its last two axes"),
        (lambda: ag.gemm(A[0, 0], B, epilogue=lambda acc: ep.sum(acc, -2)), r"shape \(45,\)"),
        (lambda: ag.gemm(A, B[:, :0], epilogue=ep.argmax), "empty axis has no argmax"),
        (lambda: ag.gemm(A * 1j, B, epilogue=ep.max), "complex values have no max"),
        (lambda: ag.gemm(A, B, epilogue=ep.argmax, out_dtype="f32"), "gives indices"),
        (lambda: ag.gemm(A, B, epilogue=ep.sum, out=A @ B), r"result has shape \(2, 30\)"),
        (lambda: ag.gemm(A, B, epilogue=ep.sum, batch_invariant=True), "depends on M"),
        (lambda: ag.grouped_gemm([A[0]], [B], epilogue=lambda acc: ep.sum(acc, -2)), "only along rows"),
        (lambda: ag.grouped_gemm([A[0]], [B], epilogue=ep.sum, accumulate=True, out=[A[0, :, 0]]), "does not go with"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ag.Error, match=message):
        call()
