import pickle

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.quantized import require_close
from anygemm_builder.model.dtypes import BF16, F32, as_dtype

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((50, 300), np.float32), RNG.standard_normal((70, 300), np.float32)


@pytest.fixture
def q(device):
    return ag.quantize(ag.to_device(W, device), "int4")


def weights(q):
    return np.asarray(q.dequantize())


@pytest.mark.parametrize(("format", "block", "levels"), [("int4", 32, 15), ("int8", (3, 7), 255)])
def test_asymmetric_codes_span_each_block(device, format, block, levels):
    shifted = np.abs(W) + np.float32(0.01)
    found = weights(ag.quantize(ag.to_device(shifted.T.copy().T, device), format, block=block, symmetric=False))
    rows, cols = block if isinstance(block, tuple) else (1, block)
    for row in range(0, 50, rows):
        for col in range(0, 300, cols):
            given, rounded = (each[row : row + rows, col : col + cols] for each in (shifted, found))
            assert abs(given - rounded).max() <= given.max() / levels / 2 * 1.001


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_zeros_and_extreme_values_are_quantised(format):
    w = np.zeros((3, 50, 300), np.float32)
    w[1], w[2] = W * np.float32(1e-30), W * np.float32(5e37)
    found = ag.quantize(w, format).dequantize()
    assert not found[0].any() and (abs(found - w).max((1, 2)) <= abs(w).max((1, 2)) / 5).all()


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_named(format, bad):
    w = np.stack([W, W])
    w[1, 49, 299] = bad
    with pytest.raises(ag.ArgumentError, match=rf"w\[1, 49, 299\] is {bad}"):
        ag.quantize(w, format)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ag.quantize(W, "int3"), ag.ArgumentError, "no format 'int3'"),
        (lambda: ag.quantize(W[0], "int4"), ag.ShapeError, "must be a matrix"),
        (lambda: ag.quantize(W, "nf4", symmetric=False), ag.ArgumentError, "symmetric=False is for"),
        (lambda: ag.quantize(W, "int4", block=(1, 2, 3)), ag.ArgumentError, "block must be"),
        (lambda: ag.quantize(W * 1j, "int4"), ag.ArgumentTypeError, "must be real"),
        (lambda: ag.gemm(X, ag.quantize(W, "int4")), ag.ShapeError, "transpose b"),
        (lambda: ag.nearest(X, ag.quantize(W, "int4")), ag.ArgumentTypeError, "y is quantised"),
        (lambda: ag.gemm(W, np.eye(300), c=ag.quantize(W, "int4")), ag.ArgumentTypeError, "c is quantised"),
        (lambda: ag.grouped_gemm([ag.quantize(W, "int4")], [W.T]), ag.ArgumentTypeError, "a is quantised"),
        (lambda: ag.grouped_gemm([X, X], [ag.quantize(W, "int4").T, W.T]), ag.ArgumentTypeError, r"b\[1\] is not"),
        (
            lambda: ag.grouped_gemm([X, X], [ag.quantize(W, "int4", block=size).T for size in (128, 32)]),
            ag.ArgumentTypeError,
            "quantised alike",
        ),
        (lambda: ag.grouped_gemm([X], [ag.quantize(W[None], "int4").T]), ag.ShapeError, "must be a matrix"),
        (lambda: np.asarray(ag.quantize(W, "int4")), ag.ArgumentTypeError, "dequantize"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(0, 300), (50, 0), (0, 50, 300)])
def test_empty_arrays(shape):
    q = pickle.loads(pickle.dumps(ag.quantize(np.ones(shape, np.float32), "nvfp4")))
    x = X[:, : shape[-1]]
    assert q.dequantize().shape == shape
    np.testing.assert_array_equal(ag.gemm(x, q.T), x @ np.ones(shape, np.float32).swapaxes(-1, -2))


@pytest.mark.parametrize(
    ("given", "result"), [("f16", "f16"), ("bf16", "bf16"), ("f64", "f64"), ("int8", "bf16"), ("e4m3fn", "bf16")]
)
def test_the_result_has_the_plain_operands_type(q, given, result):
    x = (4 * X[:9]).astype(as_dtype(given).numpy)
    found = np.asarray(ag.gemm(ag.to_device(x, q.device), q.T))
    assert found.dtype == as_dtype(result).numpy
    require_close(found, x, weights(q).T, F32 if result == "f64" else as_dtype(result), "ieee", given)


def test_a_matrix_times_a_vector(q):
    require_close(np.asarray(ag.gemm(q, X[0]))[None], X[:1], weights(q).T, F32, "ieee", "q @ x")


def test_a_host_array_meets_codes_on_any_device(device):
    q, x = ag.quantize(W, "int4"), X.astype(ml_dtypes.bfloat16)
    require_close(np.asarray(ag.gemm(ag.to_device(x, device), q.T)), x, weights(q).T, BF16, "ieee", "")


@pytest.mark.parametrize(("dtype", "precision"), [(F32, "int8"), (BF16, "ieee")])
def test_batch_invariance(q, dtype, precision):
    x = X.astype(dtype.numpy)
    options = {"precision": precision, "batch_invariant": True, "out_dtype": "f32"}
    together = np.asarray(ag.gemm(x, q.T, **options))
    np.testing.assert_array_equal(ag.gemm(x[33:34], q.T, **options), together[33:34])
    require_close(together, x, weights(q).T, dtype, precision, "")


def test_rounded_activations_use_the_dot_product_atoms_and_keep_a_nan(cpu):
    x, q = X.copy(), ag.quantize(W, "int4")
    x[3, 7], x[4, 9], x[5] = np.nan, np.inf, 0
    plan = ag.plan(ag.gemm, x, q.T, precision="int8")
    found = plan(x, q.T)
    assert plan.config.atom.endswith("_blocks") == bool({"avx2", "asimddp"} & set(cpu.target.features))
    assert (~np.isfinite(found)).all(1).nonzero()[0].tolist() == [3, 4] and not found[5].any()
    assert np.isnan(found[3]).all() and not (found[4] * q.dequantize()[:, 9] < 0).any()


def test_a_plan_is_pickled_and_tuned_and_checks_its_operand(q):
    plan = pickle.loads(pickle.dumps(ag.plan(ag.gemm, X, q.T)))
    plan.tune(2, progress=False)
    require_close(np.asarray(plan(X, q.T)), X, weights(q).T, F32, "ieee", "")
    with pytest.raises(ag.ArgumentTypeError, match=r"b is the transpose of int4 in blocks of 32.*blocks of 128"):
        plan(X, ag.Quantized(np.ones((50, 150), "u1"), 1.0, element="int4", block=32).T)


@pytest.mark.parametrize("target", [None, "sm90", "sm80", "gfx942", "xe-hpc"])
@pytest.mark.parametrize("m", [1, 100, 4096])
def test_no_call_expands_the_weights_in_memory(target, m):
    q = ag.Quantized(np.zeros((1024, 2048), np.uint8), 1.0, element="int4", block=128)
    facts = ag.Plan(ag.gemm, (ag.TensorSpec((m, 4096), "bf16"), q.T), {}, target).explain().facts
    assert facts["workspace_bytes"] <= facts["config"]["split_k"] * 4 * 1024 * (m + 64) * (
        facts["config"]["split_k"] > 1
    )


def test_a_list_of_quantised_matrices_of_different_sizes(device):
    """The second is shorter than a block, which changes its encoding."""
    shapes = [(50, 300), (7, 100), (33, 129)]
    a = [X[: 1 + group, :k] for group, (_, k) in enumerate(shapes)]
    weights = [ag.quantize(W[:n, :k], "int4") for n, k in shapes]
    b = [ag.pack(each, device).T for each in weights]
    plan = pickle.loads(pickle.dumps(ag.plan(ag.grouped_gemm, a, b, device=device)))
    for found, x, q in zip(plan(a, b), a, weights, strict=True):
        np.testing.assert_allclose(ag.to_device(found, device).numpy(), x @ q.dequantize().T, atol=1e-3)
    with pytest.raises(ag.ArgumentTypeError, match=r"b\[0\] is not quantised"):
        plan(a, [each.dequantize().T for each in weights])
