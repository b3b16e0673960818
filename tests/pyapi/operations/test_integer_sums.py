"""Integer products near overflow. The reference is Python's own integers."""

from itertools import product

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm_builder.model.dtypes import ALL, F64, I32, as_dtype, product_type

INTEGERS = [dtype for dtype in ALL if dtype.is_integer]
SPEC = ag.TensorSpec


def near_the_limit(shape, dtype, seed=0):
    """Values near the ends of a type's range. Most have one sign, so that their sums grow."""
    generator, info = np.random.default_rng(seed), np.iinfo(dtype)
    steps = generator.integers(0, 4, shape).astype(dtype)
    return np.where((generator.random(shape) < 0.1) & (info.min < 0), info.min + steps, info.max - steps)


def exact(array):
    return array.astype(object)


def assert_holds(found, expected):
    """A float is within a few roundings of the exact value, and an integer is that value, saturated."""
    dtype = as_dtype(found.dtype)
    if dtype.is_integer:
        info = np.iinfo(found.dtype)
        assert found.tolist() == np.clip(expected, info.min, info.max).tolist()
    else:
        with np.errstate(over="ignore"):
            rounded = expected.astype(float).astype(found.dtype)
        np.testing.assert_allclose(
            found.astype(complex), rounded.astype(complex), rtol=8 * np.finfo(found.dtype).eps if dtype.size > 2 else 0
        )


CALLS = {
    "gemm": lambda a, b, k, out: (ag.gemm, (SPEC((2, k), a), SPEC((k, 2), b)), {"out_dtype": out}),
    "stacked": lambda a, b, k, out: (
        ag.grouped_gemm,
        (SPEC((2, k), a), SPEC((1, k, 2), b)),
        {"offsets": SPEC((1,), "int32"), "out": SPEC((2, 2), out), "accumulate": True},
    ),
    "lists": lambda a, b, k, out: (
        ag.grouped_gemm,
        ([SPEC((2, 1), a), SPEC((2, k), a)], [SPEC((1, 2), b), SPEC((k, 2), b)]),
        {"out_dtype": out},
    ),
    "conv": lambda a, b, k, out: (ag.conv, (SPEC((1, 2, k), a), SPEC((2, 1, k), b)), {"out_dtype": out}),
    "convolve2d": lambda a, b, k, out: (
        ag.convolve2d,
        (SPEC((1, k), a), SPEC((1, k), b), "valid"),
        {"out": SPEC((1, 1), out)},
    ),
}


def magnitude(dtype):
    return 1 if dtype.kind == "bool" else max(-np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


@pytest.mark.parametrize("operation", CALLS)
def test_the_accumulator_holds_every_sum_that_the_result_can(operation):
    operands = [*INTEGERS, as_dtype("bool")]
    pairs = product(operands, operands) if operation == "gemm" else zip(operands, operands, strict=True)
    config = ag.Config(mainloop="universal", split_k=1)
    for (a, b), out in product(pairs, ALL):
        term, own = magnitude(a) * magnitude(b), product_type(a, b)
        # The longest K that is safe in 32 bits, and the next, where arrays of that length are likely.
        safe = (2**31 - 1) // term
        for k in (safe, safe + 1) if 0 < safe < 2**18 else (3,):
            accumulator = ag.Plan(*with_config(CALLS[operation](a, b, k, out), config), "avx2").problem.accumulator
            case = f"{a} x {b} to {out}, K = {k}: {accumulator}"
            if own is F64 or (out.is_inexact and k * term >= 2**63):
                assert accumulator is F64, case
            elif out.is_inexact:
                assert accumulator is (I32 if k <= safe else as_dtype("int64")), case
            elif out is own:
                assert accumulator.size == max(4, own.size), case
            elif k * term > accumulator.highest:  # it may wrap, but only where the result or NumPy's product would
                as_wide_as_the_result = accumulator.size >= out.size >= 4 and accumulator.highest >= out.highest
                assert as_wide_as_the_result or accumulator.size == 8 or accumulator is own, case
                assert accumulator.size == 8 or max(a.size, b.size) < 4 or out.highest <= own.highest, case


def with_config(call, config):
    operation, args, keywords = call
    return operation, args, keywords | {"config": config}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"alpha": 0.5},
        {"out_dtype": "bf16"},
        {"epilogue": lambda acc: ep.relu(acc) * 0.5},
        {"epilogue": lambda acc, scale: acc * scale, "epilogue_inputs": {"scale": SPEC((4096,), "f32")}},
    ],
)
def test_bytes_keep_their_matrix_units_and_32_bit_arithmetic(dtype, keywords):
    a, b = SPEC((4096, 32768), dtype), SPEC((32768, 4096), dtype, byte_strides=(1, 32768))
    plan = ag.Plan(ag.gemm, (a, b), keywords, "sm90")
    assert (plan.problem.accumulator, plan.config.atom) == (I32, "wgmma")
    assert all(node.dtype.size <= 4 for node in plan.problem.epilogue.nodes)


def test_every_result_type_sees_the_whole_sum(device):
    a, b = near_the_limit((3, 9), np.uint16), near_the_limit((9, 5), np.int16)
    a[0] //= 2**15  # a row whose sums fit in more of the types
    types = tuple(dtype for dtype in ALL if dtype.size > 1 or dtype.is_integer)
    results = ag.gemm(a, b, epilogue=lambda acc: (acc,) * len(types), out_dtype=types, device=device)
    for found in results:
        assert_holds(found, exact(a) @ exact(b))


def test_a_long_sum_of_bytes_under_a_float_scale(device):
    a = np.full((1, 40000), 255, np.uint8)
    assert ag.gemm(a, a.T, alpha=0.5, device=device).item() == np.float32(1.3005e9)


def test_integer_arithmetic_on_the_way_to_a_float(device):
    """The sums fit in 32 bits here, but alpha, beta, the bias and the epilogue take them beyond that."""
    a, b = near_the_limit((3, 2000), np.int8), near_the_limit((2000, 5), np.int8, 1)
    sums = exact(a) @ exact(b)
    c, bias = near_the_limit((3, 5), np.int32), near_the_limit(5, np.int32, 1)
    functions = [
        lambda x: x * 0.5,
        lambda x: x * x * x / 3,
        lambda x: np.where(x < 0, 0, x) * 0.5,
        lambda x: np.maximum(-x, 5) * 1.0,
        lambda x: x // 1000 * 1.0,
        lambda x: x % 1000 * 1.0,
        lambda x: (x > 2**31 + 1) * 1.0,
    ]
    # In the last case the large terms cancel, and what is left must be exact.
    cancelling = (7 - sums - bias // 2).astype(np.int32)
    for alpha, beta, addend, offset in [
        (1, 1, c, bias),
        (-999, 3, c, bias),
        (3 * 10**9, -1, c, bias),
        (1, 1, cancelling, bias // 2),
    ]:
        keywords = {"alpha": alpha, "beta": beta, "c": addend, "bias": offset, "device": device}
        results = ag.gemm(a, b, epilogue=lambda acc: tuple(f(acc) for f in functions), **keywords)
        for function, found in zip(functions, results, strict=True):
            assert_holds(found, function(alpha * sums + beta * exact(addend) + exact(offset)))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(np.int32, None), (np.uint64, np.float64)])
def test_wide_operands_that_end_in_a_float(device, dtype, out_dtype):
    a, b, bias = near_the_limit((3, 9), dtype), near_the_limit((9, 5), dtype, 1), np.full(5, 0.5)
    found = ag.gemm(a, b, bias=bias, out_dtype=out_dtype, device=device)
    assert found.dtype == (out_dtype or np.float32)
    assert_holds(found, exact(a) @ exact(b) + 0.5)


def test_what_decides_between_f64_and_64_bit_integers():
    def accumulator(epilogue):
        operands = SPEC((2, 9), "int32"), SPEC((9, 2), "int32")
        return ag.Plan(ag.gemm, operands, {"epilogue": epilogue}, "avx2").problem.accumulator.name

    assert accumulator(lambda acc: ep.relu(acc + 1) / 2) == "f64"
    assert accumulator(lambda acc: ep.cast(acc * 0.5, "int8")) == "f64"
    assert accumulator(lambda acc: acc % 1000 / 2) == "int64"
    assert accumulator(lambda acc: acc.astype(np.int64) / 2) == "int64"
    assert accumulator(lambda acc: acc.astype(np.int64) // 2**32) == "int64"
    assert accumulator(lambda acc: (acc, acc / 2)) == "int64"
    assert accumulator(lambda acc: (acc % 1000, ep.col / 2)) == "int32"


def test_a_16_bit_image_summed_into_a_float(device):
    image = np.full((3, 3), 60000, np.uint16)
    assert ag.conv(image[None, :, :, None], image[None, :, :, None], out_dtype="f8", device=device).item() == 3.24e10


def test_convolve2d_into_an_unsigned_result(device):
    image, out = np.full((3, 3), 21000, np.uint16), np.zeros((1, 1), np.uint32)
    assert ag.convolve2d(image, image, "valid", out=out, device=device).item() == 9 * 21000**2


def test_stacked_groups_that_accumulate_into_a_float(device):
    a, b, out = near_the_limit((4, 9), np.int16), near_the_limit((2, 9, 3), np.int16, 1), np.zeros((2, 3))
    ag.grouped_gemm(a, b, offsets=[1, 4], scatter=[1, 1, 0, 1], out=out, accumulate=True, device=device)
    rows = np.concatenate([exact(a[:1]) @ exact(b[0]), exact(a[1:]) @ exact(b[1])])
    assert out.tolist() == [rows[2].tolist(), (rows[0] + rows[1] + rows[3]).tolist()]


def test_the_longest_k_of_a_list_decides(device):
    a, b = ([np.full(shape, 255, np.uint8) for shape in pair] for pair in ([(1, 2), (1, 40000)], [(2, 1), (40000, 1)]))
    results = ag.grouped_gemm(a, b, out_dtype=np.int64, device=device)
    assert [each.item() for each in results] == [2 * 255**2, 40000 * 255**2]


def test_nearest_sums_integers_as_floats(device):
    for x_type, y_type in product(INTEGERS, INTEGERS):
        plan = ag.Plan(ag.nearest, (SPEC((2, 9), x_type), SPEC((2, 9), y_type)), {}, "avx2")
        assert plan.problem.accumulator.kind == "float"
    x, y = near_the_limit((4, 9), np.uint16), near_the_limit((6, 9), np.uint16, 1) // np.arange(6, 0, -1, "u2")[:, None]
    found = ag.nearest(x, y, metric="inner_product", device=device)
    assert found.indices.tolist() == [5] * 4
    assert_holds(found.distances, exact(x) @ exact(y[5]))


def test_a_bool_product_is_a_bool_to_logical_operators(device):
    a, b = np.array([[1, 1]], bool), np.array([[1, 0, 1, 1], [1, 0, 0, 1]], bool)
    mask = np.array([1, 1, 1, 0], bool)

    def logical(acc, mask):
        return acc & mask, acc | mask, acc ^ mask, ~acc, acc == mask, ~(acc * mask), np.where(mask, acc, False) & mask

    found = ag.gemm(a, b, epilogue=lambda acc, mask: acc & mask, epilogue_inputs={"mask": mask}, device=device)
    assert found.dtype == bool and found.tolist() == [[True, False, True, False]]
    # Beside a result that counts the terms, the sum is not a bool from the start.
    *results, counts = ag.gemm(
        a, b, epilogue=lambda acc, mask: (*logical(acc, mask), acc + 0), epilogue_inputs={"mask": mask}, device=device
    )
    for found, expected in zip(results, logical(a @ b, mask), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert counts.tolist() == [[2, 0, 1, 2]]
