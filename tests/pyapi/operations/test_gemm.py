"""The rules for shapes, arrays, types and aliasing, through host arrays on each back end."""

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((6, 7), (7,)),
        ((3, 6, 7), (7,)),
        ((7,), (3, 7, 5)),
        ((3, 6, 7), (7, 5)),
        ((3, 1, 7), (7, 5)),
        ((2, 1, 6, 7), (3, 7, 5)),
        ((0, 7), (7, 5)),
        ((6, 0), (0, 5)),
        ((0, 6, 7), (7, 5)),
        ((0,), (0,)),
    ],
)
def test_shapes_follow_matmul(device, a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape, seed=1)
    expected = a @ b
    bias = integers(*expected.shape[-1:], seed=2)
    result = ag.gemm(a, b, bias=bias, device=device)
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected + bias, strict=True)


def test_unusual_numpy_arrays(device, tmp_path):
    a, b = integers(9, 6), integers(6, 8, seed=1)
    mapped = np.memmap(tmp_path / "a", np.float32, "w+", shape=a.shape)
    mapped[:] = a
    unaligned = np.zeros(a.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(a.shape)
    unaligned[:] = a
    record = np.zeros(a.shape, [("pad", "u1"), ("value", "f4")])["value"]
    record[:] = a
    read_only = np.frombuffer(a.tobytes(), np.float32).reshape(a.shape)
    for unusual in (mapped, unaligned, record, read_only, a.astype(">f4"), a[::-1].copy()[::-1], memoryview(a)):
        np.testing.assert_array_equal(ag.gemm(unusual, b, device=device), a @ b, strict=True)
    np.testing.assert_array_equal(ag.gemm(np.broadcast_to(a[0], a.shape), b, device=device), np.tile(a[0] @ b, (9, 1)))
    assert ag.gemm([[1, 2], [3, 4]], [[1], [1]], device=device).tolist() == [[3], [7]]


def test_unusual_outs_keep_their_neighbours(device):
    a, b = integers(9, 6), integers(6, 8, seed=1)
    for buffer in (np.full((9, 16), -7, ">f4"), np.full((9, 16), -7, np.float32)):
        out = buffer[::-1, ::2]
        assert ag.gemm(a, b, out=out, device=device) is out
        np.testing.assert_array_equal(out, a @ b)
        assert (buffer[:, 1::2] == -7).all()


@pytest.mark.parametrize("overlap", ["a", "b", "shifted c", "transposed c", "bias"])
def test_any_overlap_with_out_gives_the_right_answer(device, overlap):
    buffer, other = integers(301, 300), integers(300, 300, seed=1)
    out = buffer[1:]
    a, b = (out if overlap == name else other for name in "ab")
    c = {"shifted c": buffer[:-1], "transposed c": out.T, "bias": out[0]}.get(overlap, other)
    expected = a @ b + c
    np.testing.assert_array_equal(ag.gemm(a, b, c=c, out=out, device=device), expected)


@pytest.mark.parametrize(
    ("a_type", "b_type", "keywords", "expected"),
    [
        ("f32", "f64", {}, "f64"),
        ("f16", "bf16", {}, "f32"),
        ("int8", "uint8", {}, "int32"),
        ("int8", "int16", {}, "int16"),
        ("int64", "uint64", {}, "f64"),
        ("e4m3fn", "e5m2", {}, "bf16"),
        ("e4m3fn", "f16", {}, "f16"),
        ("int8", "bf16", {}, "bf16"),
        ("int32", "bf16", {}, "f64"),
        ("f64", "complex64", {}, "complex128"),
        ("bool", "bool", {}, "bool"),
        ("int64", "int64", {"alpha": 0.5}, "f32"),
        ("int8", "int8", {"alpha": 2}, "int32"),
        ("int8", "int8", {"epilogue": "relu"}, "int32"),
        ("int8", "int8", {"epilogue": "tanh"}, "f32"),
        ("f16", "f16", {"c": ag.TensorSpec((4, 4), "f64")}, "f16"),
        ("f32", "f32", {"alpha": 1j}, "complex64"),
        ("f32", "f32", {"epilogue": lambda acc: acc > 0}, "bool"),
        ("f32", "f32", {"out_dtype": ml_dtypes.bfloat16}, "bf16"),
    ],
)
def test_result_types(a_type, b_type, keywords, expected):
    specs = ag.TensorSpec((4, 4), a_type), ag.TensorSpec((4, 4), b_type)
    assert ag.Plan(ag.gemm, specs, keywords, "avx2").problem.outputs[0].dtype.name == expected


def test_integer_sums_wrap_and_narrowing_stores_saturate(device):
    def product(value, dtype, **keywords):
        return ag.gemm(np.full((2, 4), value, dtype), np.full((4, 2), abs(value), dtype), device=device, **keywords)[
            0, 0
        ]

    assert product(2**15, np.int32) == 0
    assert product(2**15, np.int32, out_dtype=np.int64) == 2**32
    assert product(100, np.int16) == 40000 - 2**16
    assert product(100, np.int16, out_dtype=np.int32) == 40000
    assert [product(value, np.int8, out_dtype=np.int8) for value in (100, -100)] == [127, -128]


def test_a_narrow_result_is_rounded_once(device):
    # Rounded to f32 first, this would become a tie, and then fall to 1.
    just_over_a_tie = np.full((2, 1), 1 + 2.0**-11 + 2.0**-40)
    assert (ag.gemm(just_over_a_tie, np.ones((1, 2)), out_dtype="f16", device=device) == 1 + 2.0**-10).all()


def test_complex_scalars(device):
    a = (integers(5, 6) + 1j * integers(5, 6, seed=1)).astype(np.complex64)
    gram = a @ a.T
    np.testing.assert_array_equal(ag.gemm(a, a.T, alpha=2j, c=gram, beta=1 - 1j, device=device), (1 + 1j) * gram)


def test_scalars_of_any_kind(device):
    a = integers(9, 6)
    for alpha in (2, 2.0, np.float32(2), np.float64(2), np.int8(2), ml_dtypes.bfloat16(2)):
        np.testing.assert_array_equal(ag.gemm(a, a.T, alpha=alpha, device=device), 2 * a @ a.T)


def test_weights_stay_on_a_device(device):
    a, weights = integers(9, 6), integers(8, 6, seed=1)
    resident = ag.to_device(weights, device)
    assert (resident.shape, resident.T.shape, resident.dtype, resident.device) == ((8, 6), (6, 8), np.float32, device)
    result = ag.gemm(a, resident.T)
    assert isinstance(result, ag.Array)
    assert result.device is device
    np.testing.assert_array_equal(result.numpy(), a @ weights.T)
    np.testing.assert_array_equal(ag.to_device(result.T, device), weights @ a.T)


def test_torch_host_tensors(device):
    torch = pytest.importorskip("torch")
    a = torch.tensor(integers(9, 6)).bfloat16()
    result = ag.gemm(a, a.T, device=device)
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, a @ a.T)

    z = torch.tensor(integers(5, 6) + 1j * integers(5, 6, seed=1)).to(torch.complex64)
    for _ in range(2):  # the second call takes the fast path
        assert torch.equal(ag.gemm(z, z.conj().T, device=device), z @ z.conj().T)
        assert torch.equal(ag.gemm(z.real, z.conj().imag.T, device=device), z.real @ z.conj().imag.T)


def test_gradients_are_never_lost_silently(device):
    torch = pytest.importorskip("torch")
    weight, x = torch.nn.Parameter(torch.ones(6, 8)), torch.ones(9, 6)
    with torch.no_grad():
        assert (ag.gemm(x, weight, device=device) == 6).all()
    with pytest.raises(ag.ArgumentError, match=r"b cannot be used.*no_grad"):
        ag.gemm(x, weight, device=device)

    saved = torch.ones(9, 8)
    loss = (saved * weight[0]).sum()
    ag.gemm(x, weight.detach(), out=saved, device=device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_any_dlpack_producer(device):
    class Foreign:
        def __dlpack__(self, **options):
            return np.ones((9, 9), np.float32).__dlpack__(**options)

    assert (ag.gemm(Foreign(), Foreign(), device=device) == 9).all()


@pytest.mark.parametrize(
    ("dtype", "keywords", "expected"),
    [
        ("uint8", {"bias": np.int32([-20]), "out_dtype": "int64"}, -6),
        ("uint32", {"alpha": -1, "out_dtype": "int64"}, -14),
        ("uint64", {"bias": -5}, 9),
        ("uint64", {"epilogue": lambda acc: (acc - 14 > -1) & ~(acc - 14 == -1) & (-1 < acc)}, True),  # noqa: SIM300
        ("float32", {"c": np.int32([2**30]), "beta": 4}, 2.0**32),
        ("float32", {"c": np.uint32([1]), "beta": -1}, 13),
        ("int32", {"c": np.int32([2**30]), "beta": 4, "out_dtype": "int64"}, 2**32 + 14),
        ("int8", {"alpha": 2**32, "out_dtype": "f32"}, 14 * 2.0**32),
        ("bool", {"bias": np.int32([-5])}, -3),
    ],
)
def test_mixed_signs_and_widths_lose_nothing(device, dtype, keywords, expected):
    assert ag.gemm(np.full((1, 2), 7, dtype), np.ones((2, 1), dtype), device=device, **keywords).item() == expected


@pytest.mark.parametrize("keywords", [{"bias": 2**63}, {"alpha": 2**40}, {"bias": -(10**400)}])
def test_an_integer_that_does_not_fit_is_refused(device, keywords):
    ones, out = np.ones((2, 2), np.int32), np.full((2, 2), -7, np.int32)
    with pytest.raises(ag.ArgumentError, match="does not fit"):
        ag.gemm(ones, ones, out=out, device=device, **keywords)
    assert (out == -7).all()


def test_tensors_with_no_memory(device):
    torch = pytest.importorskip("torch")
    weight = torch.ones(9, 9, requires_grad=True)
    (zeros,) = torch.autograd.grad(weight.sgn().sum(), weight)
    assert (ag.gemm(weight.detach(), weight.detach(), device=device) == 9).all()
    assert (ag.gemm(zeros, zeros, device=device) == 0).all()
    with pytest.raises(ag.ArgumentTypeError, match="vmap"):
        torch.vmap(lambda row: ag.gemm(row, row, device=device))(weight.detach())
