"""Every operator and function of an epilogue against NumPy, on seeded inputs that are exact, huge, infinite and NaN.

The values arrive as epilogue inputs, so that one kernel computes many operations on many values.
"""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import anygemm as ag
from anygemm import epilogue as ep

WIDTH = 64
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def through_a_kernel(device, functions, out_dtypes, **inputs):
    """The result of each function. It is given the inputs in order, which are vectors of one length."""
    (length,) = {len(values) for values in inputs.values()}
    rows = -(-length // WIDTH)
    matrices = {name: np.resize(values, (rows, WIDTH)) for name, values in inputs.items()}
    # An empty product leaves only the epilogue to compile.
    results = ag.gemm(
        np.zeros((rows, 0), np.float32),
        np.zeros((0, WIDTH), np.float32),
        epilogue=lambda acc, **traced: tuple(function(*traced.values()) for function in functions),
        epilogue_inputs=matrices,
        out_dtype=tuple(out_dtypes),
        device=device,
    )
    return [result.ravel()[:length] for result in results]


def disagreements(name, right, found, expected, *inputs):
    wrong = np.flatnonzero(~right)
    examples = [f"{[each[at] for each in inputs]} gives {found[at]!r}, not {expected[at]!r}" for at in wrong[:3]]
    return [f"{name}: {len(wrong)} are wrong; {'; '.join(examples)}"] if len(wrong) else []


def same(found, expected):
    return (found == expected) | ((found != found) & (expected != expected))


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def special_floats(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [
        0,
        0.1,
        0.5,
        0.75,
        1,
        1 - info.epsneg,
        1 + info.eps,
        1.5,
        2,
        2.5,
        3,
        10,
        1e10,
        1e30,
        whole - 0.5,
        whole + 1,
    ]
    sizes += [2 * whole, info.max, info.tiny, info.smallest_subnormal, 3 * info.smallest_subnormal, np.inf]
    return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)


def float_pairs(dtype):
    """All pairs of special values; then pairs of any bits, of ordinary numbers, and of those with exact results."""
    generator, info, count = np.random.default_rng(0), np.finfo(dtype), 4000
    any_bits = np.frombuffer(generator.bytes(2 * count * info.bits // 8), dtype).reshape(2, -1)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    digits, twos = np.arange(1, 2000), np.full(len(exponents), 2)
    tens = np.array([float(f"1e{n}") for n in range(-10, 23)])
    m, n = generator.integers(1, 2 ** (info.nmant // 2), (2, count))
    bases, powers = np.meshgrid(np.arange(-20, 40), np.arange(-5, 34))
    groups = [
        every_pair(special_floats(dtype)),
        any_bits,
        generator.normal(0, 5, (2, count)),
        generator.normal(0, 5, (2, count)) * np.exp2(generator.integers(-30, 30, (2, count))),
        (1 + generator.normal(0, 0.01, count), generator.normal(0, 20 * info.maxexp, count)),
        generator.integers(-1000, 1000, (2, count)) / 4,
        (np.ldexp(1.0, exponents), twos + 1),
        (exponents, twos),
        (twos, exponents),
        (tens, 1 / tens),
        (digits**2, np.resize([0.5, 1.5, -0.5], len(digits))),
        (-(digits**3), digits),
        (m * m - n * n, 2 * m * n),
        (bases.ravel(), powers.ravel()),
    ]
    return [np.concatenate([np.asarray(group[side]).astype(dtype) for group in groups]) for side in (0, 1)]


def of_x(function):
    return lambda x, y: function(x)


def operations(*names):
    """NumPy's functions, and Python's operators, as functions of both x and y."""
    found = {name: getattr(np, name, None) or getattr(operator, name) for name in names}
    unary = ("neg", "pos", "inv", "round", "real", "imag")
    return {name: of_x(f) if name in unary or getattr(f, "nin", 2) == 1 else f for name, f in found.items()}


COMPARISONS = operations("lt", "le", "gt", "ge", "eq", "ne")
LOGICAL = operations("logical_and", "logical_or", "logical_xor", "logical_not")
CLASSES = operations("isnan", "isinf", "isfinite", "signbit") | {
    "finite and not 0": lambda x, y: (abs(x) > 0) & (abs(x) < np.inf),
    "finite and negative": lambda x, y: (x < 0) & (x > -np.inf),
    "finite and positive": lambda x, y: (x > 0) & (x < np.inf),
}
CHOICES = operations("minimum", "maximum", "fmin", "fmax") | {
    "clip": lambda x, y: np.clip(x, 1, y),
    "where": lambda x, y: np.where(x, y, x),
    "relu": lambda x, y: ep.relu(x),
}
ARITHMETIC = operations("add", "sub", "mul", "floordiv", "mod", "fmod", "neg", "pos", "abs", "square", "sign")
ROUNDING = operations("floor", "ceil", "trunc", "round")
BITWISE = operations("and_", "or_", "xor", "inv")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_operations_that_have_one_right_answer(device, dtype):
    signed = ARITHMETIC | ROUNDING | operations("truediv", "reciprocal", "rint", "fabs", "copysign", "sqrt")
    signed |= {"x % 3": lambda x, y: x % 3.0, "divmod": lambda x, y: divmod(7, x)[0], "x**2": lambda x, y: x**2}
    functions = signed | COMPARISONS | LOGICAL | CLASSES | CHOICES
    x, y = float_pairs(dtype)
    results, wrong = through_a_kernel(device, functions.values(), [dtype] * len(functions), x=x, y=y), []
    for (name, function), found in zip(functions.items(), results, strict=True):
        expected = function(x, y)
        right = same(found, expected)
        if name in signed:
            right &= (expected != 0) | (np.signbit(found) == np.signbit(expected))
        wrong += disagreements(name, right, found, expected, x, y)
    assert not wrong, "\n".join(wrong)


ROUNDED = {
    # The bound on each function's error, in eps.
    **{name: (f, 1) for name, f in operations("power", "log10", "cbrt", "hypot").items()},
    **{name: (f, 8) for name, f in operations("exp", "exp2", "log", "log2", "log1p", "expm1", "tanh").items()},
    "erf": (of_x(scipy.special.erf), 8),
    "2**x": (lambda x, y: 2**x, 1),
    "x**40": (lambda x, y: x**40, 1),
    "x**7": (lambda x, y: x**7, 8),
    "x**-2": (lambda x, y: x**-2, 8),
    "x**0": (lambda x, y: x**0, 0),
    "logaddexp": (np.logaddexp, 8),
}


def is_exact(name, x, y, result):
    """Whether `result` is the function's true value. Rational arithmetic decides, for the cases that it can."""
    if not (math.isfinite(x) and math.isfinite(y) and math.isfinite(result)):
        return False
    x, y, result = (Fraction(float(each)) for each in (x, y, result))

    def is_power(base, exponent, value):
        if not base or exponent.denominator > 4 or abs(exponent) > (1100 if base == 2 else 50):
            return False
        return base**exponent.numerator == value**exponent.denominator

    checks = {
        "power": lambda: is_power(x, y, result),
        "log2": lambda: is_power(Fraction(2), result, x),
        "log10": lambda: is_power(Fraction(10), result, x),
        "cbrt": lambda: result**3 == x,
        "hypot": lambda: result**2 == x**2 + y**2,
        "exp": lambda: x == 0,
        "log": lambda: x == 1,
        **dict.fromkeys(("exp2", "2**x"), lambda: is_power(Fraction(2), x, result)),
        **{f"x**{n}": lambda n=n: is_power(x, Fraction(n), result) for n in (40, 7, -2, 0)},
    }
    return checks.get(name, lambda: x == y == result == 0)()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_functions_are_close_and_exact_where_they_can_be(device, dtype):
    x, y = float_pairs(dtype)
    functions, info = [function for function, _ in ROUNDED.values()], np.finfo(dtype)
    results, wrong = through_a_kernel(device, functions, [dtype] * len(functions), x=x, y=y), []
    for (name, (function, bound)), found in zip(ROUNDED.items(), results, strict=True):
        wide = np.float64 if name == "erf" else np.longdouble
        true = function(x.astype(wide), y.astype(wide))
        expected = true.astype(dtype)
        # logaddexp adds a correction to the larger number, and the two may cancel.
        size = abs(true) + abs(np.maximum(x, y)) if name == "logaddexp" else abs(true)
        close = np.isfinite(expected) & (abs(found - true) <= bound * (info.eps * size + info.smallest_subnormal))
        for at in np.flatnonzero(close & (found != expected)):
            close[at] = not is_exact(name, x[at], y[at], expected[at])
        wrong += disagreements(name, close | same(found, expected), found, expected, x, y)
    assert not wrong, "\n".join(wrong)


def integer_pairs(dtype):
    generator, info = np.random.default_rng(1), np.iinfo(dtype)
    special = [0, 1, 2, 3, 7, -1, -2, -3, info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1]
    special = np.array([each for each in special if each >= info.min], dtype)
    any_bits = generator.integers(info.min, info.max, (2, 1000), dtype, endpoint=True)
    any_size = any_bits >> generator.integers(0, info.bits, any_bits.shape, dtype)
    return np.concatenate([every_pair(special), any_bits, any_size], axis=1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_operations(device, dtype):
    functions = ARITHMETIC | ROUNDING | BITWISE | COMPARISONS | LOGICAL | CLASSES | CHOICES
    functions |= {"x**3": lambda x, y: x**3, "x**19": lambda x, y: x**19, "x // 7": lambda x, y: x // 7}
    functions["round"] = lambda x, y: np.round(x)
    x, y = integer_pairs(dtype)
    results, wrong = through_a_kernel(device, functions.values(), [dtype] * len(functions), x=x, y=y), []
    for (name, function), found in zip(functions.items(), results, strict=True):
        wrong += disagreements(name, found == function(x, y), found, function(x, y), x, y)
    assert not wrong, "\n".join(wrong)


def values_of(dtype, count, seed):
    """Random values of any type, among which are its extremes."""
    generator = np.random.default_rng(seed)
    if dtype is np.bool_:
        return generator.random(count) < 0.5
    if dtype in INTEGERS:
        return generator.choice(integer_pairs(dtype)[0, :300], count)
    if dtype in NARROW_FLOATS:
        return np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype)
    return generator.choice(special_floats(dtype), count)


def test_narrow_types_are_computed_in_32_bits(device):
    """So the tests above hold for them too. Bitwise operators give NumPy's bits in the narrow type."""
    types = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, *NARROW_FLOATS]
    inputs = {f"{side}{at}": values_of(dtype, 4096, side == "x") for at, dtype in enumerate(types) for side in "xy"}
    cases = []
    for at, dtype in enumerate(types):
        x, y = inputs[f"x{at}"], inputs[f"y{at}"]
        wide = np.float32 if dtype in NARROW_FLOATS else np.int32
        functions = [(operator.mod, wide), (operator.lt, wide), (operator.sub, wide)]
        if dtype not in NARROW_FLOATS:
            functions.append((lambda x, y: ~(x & y) ^ (x | y) & y, dtype))
        if dtype is np.bool_:
            functions += [(operator.add, dtype), (operator.mul, dtype)]
        cases += [(at, f, wide, f(x.astype(taken), y.astype(taken))) for f, taken in functions]
    functions = [lambda *given, f=f, at=at: f(given[2 * at], given[2 * at + 1]) for at, f, _, _ in cases]
    results = through_a_kernel(device, functions, [wide for _, _, wide, _ in cases], **inputs)
    for (at, function, _, expected), found in zip(cases, results, strict=True):
        np.testing.assert_array_equal(found, expected, f"{function} of {types[at]}")


def test_integers_of_different_types(device):
    inputs = {dtype.__name__: values_of(dtype, 4096, at) for at, dtype in enumerate(INTEGERS)}
    pairs = [("int32", "uint32"), ("int8", "uint32"), ("int64", "uint32"), ("uint8", "int64"), ("uint16", "int32")]
    cases = [(f, *pair) for pair in pairs for f in (operator.sub, operator.floordiv, operator.mod, np.minimum)]
    cases += [(f, *pair) for pair in [("int64", "uint64"), ("uint64", "int16")] for f in COMPARISONS.values()]
    place = list(inputs).index
    functions = [lambda *given, f=f, x=x, y=y: f(given[place(x)], given[place(y)]) for f, x, y in cases]
    results = through_a_kernel(device, functions, [np.int64] * len(cases), **inputs)
    for case, function, found in zip(cases, functions, results, strict=True):
        np.testing.assert_array_equal(found, function(*inputs.values()), str(case))


def test_float_functions_of_integers(device):
    functions = operations("truediv", "sqrt", "log2", "log1p", "expm1", "logaddexp", "hypot", "fabs", "copysign")
    functions["power"] = lambda x, y: abs(x * 1.0) ** (y % 3)
    x, y = integer_pairs(np.int32)
    y = y.astype(np.uint32)
    results = through_a_kernel(device, functions.values(), [np.float64] * len(functions), x=x, y=y)
    for (name, function), found in zip(functions.items(), results, strict=True):
        np.testing.assert_allclose(found, function(x, y), rtol=2e-15, err_msg=name)


def test_casts(device):
    x, i = float_pairs(np.float32)[0], values_of(np.int64, 64, 2)
    i, targets = np.resize(i, len(x)), [np.bool_, *INTEGERS, *NARROW_FLOATS]
    cases = [(dtype, lambda x, i, dtype=dtype: ep.cast(x, dtype)) for dtype in targets]
    cases += [(dtype, lambda x, i, dtype=dtype: ep.cast(i, dtype)) for dtype in INTEGERS]
    cases += [(dtype, lambda x, i, dtype=dtype: i.astype(dtype)) for dtype in INTEGERS]
    # NumPy leaves it open what a float outside the type becomes.
    cases += [(dtype, lambda x, i, dtype=dtype: np.where(abs(x) < 99, x, 0).astype(dtype)) for dtype in INTEGERS[:4]]
    results = through_a_kernel(device, [f for _, f in cases], [dtype for dtype, _ in cases], x=x, i=i)
    for at, ((dtype, function), found) in enumerate(zip(cases, results, strict=True)):
        expected = function(x, i)
        assert not disagreements(f"case {at}, to {dtype}", same(found, expected), found, expected, x, i)


@pytest.mark.parametrize(("dtype", "part"), [(np.complex64, np.float32), (np.complex128, np.float64)])
def test_complex_operations(device, dtype, part):
    generator, info, count = np.random.default_rng(3), np.finfo(part), 2000
    whole = generator.integers(-40, 40, (2, count, 2)).astype(part).view(dtype)[..., 0]
    sizes = np.exp2(generator.integers(info.minexp + 30, info.maxexp - 3, (2, count, 1)))
    anywhere = (generator.normal(size=(2, count, 2)) * sizes).astype(part).view(dtype)[..., 0]
    special = np.stack(every_pair(np.array([0, 1, -2, info.max, np.inf, np.nan], part)), 1).view(dtype)[:, 0]
    x, y = np.concatenate([(whole[0] * whole[1], whole[1]), anywhere, every_pair(special)], axis=1)

    exact = operations("add", "sub", "neg", "conjugate", "real", "imag", "eq", "ne", "isnan", "isinf", "isfinite")
    exact |= LOGICAL | {"where": lambda x, y: np.where(x, x, y)}
    rounded = operations("mul", "truediv", "abs", "square", "reciprocal") | {"y**-3": lambda x, y: y**-3}
    functions = exact | rounded
    found = through_a_kernel(device, functions.values(), [dtype] * len(functions), x=x, y=y)
    found, wrong = dict(zip(functions, found, strict=True)), []
    for name, function in exact.items():
        wrong += disagreements(name, same(found[name], function(x, y)), found[name], function(x, y), x, y)
    for name, function in rounded.items():
        true = function(x.astype(np.clongdouble), y.astype(np.clongdouble))
        expected = function(x, y)
        right = abs(found[name] - true) <= 8 * info.eps * abs(true) + 4 * info.tiny
        # Which parts of an overflowed or undefined result are infinite, and which NaN, depends on the formula.
        right |= ~np.isfinite(expected) & ~np.isfinite(found[name])
        wrong += disagreements(name, right | same(found[name], expected), found[name], expected, x, y)
    assert not wrong, "\n".join(wrong)

    divisible = whole[1] != 0
    np.testing.assert_array_equal(found["truediv"][:count][divisible], whole[0][divisible])
    modulus = np.sqrt(x[:count].real.astype(float) ** 2 + x[:count].imag.astype(float) ** 2)
    np.testing.assert_array_equal(found["abs"][:count][modulus % 1 == 0], modulus[modulus % 1 == 0])
