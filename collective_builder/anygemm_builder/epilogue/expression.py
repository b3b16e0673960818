"""Traced values: operators on an `Expr` record what was asked for instead of computing it."""

import threading
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NoReturn

import numpy as np

from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import EpilogueError, Error

from .evaluation import evaluate_expression
from .recorded import Recorded

MAX_SIZE = 400
"""The size limit of an epilogue. Each operation counts 1, and each of `TRANSCENDENTAL` counts 8."""

TRANSCENDENTAL = frozenset(
    {"exp", "exp2", "log", "log2", "log10", "power", "cbrt", "erf", "sigmoid", "tanh", "silu"}
    | {"gelu", "gelu_slope", "gelu_tanh"}
)

_MOST_FACTORS = 16
"""A whole power up to this one is multiplied out. Each factor adds half an eps to the error."""

CLIP, RECTIFIER = "clip", "rectifier"
"""The detail of a `minimum` or a `maximum`, and of a `where`, whose gradient at the kink is not the usual one."""

VOCABULARY = (
    "an epilogue is written with operators, NumPy's ufuncs, and the functions of `from anygemm import epilogue as ep`: "
    "ep.where, ep.relu, ep.leaky_relu, ep.gelu, ep.gelu_tanh, ep.silu, ep.sigmoid, ep.tanh, ep.exp, ep.log, ep.sqrt, "
    "ep.erf, ep.abs, ep.minimum, ep.maximum, ep.clip and ep.cast; and it may return ep.sum, ep.max, ep.min, ep.argmax, "
    "ep.argmin or ep.logsumexp of a value"
)
"""The way out that an error gives when an epilogue uses something that cannot be traced."""


class _Tracing(threading.local):
    """What this thread is doing. Unlike a context variable, it can be read under `torch.compile`."""

    steps_left: int | None = None
    """How many more values the function being traced may make. It is None outside a trace."""
    is_evaluating = False
    """Whether `epilogue.evaluate` is running a function on arrays."""


tracing = _Tracing()


class _NoSuchMethod(Error, AttributeError):
    """A traced value was asked for a method of arrays, such as `.sum`."""


def too_large() -> EpilogueError:
    return EpilogueError(
        f"the epilogue is larger than the limit of {MAX_SIZE} operations "
        "(an activation, exp, log, erf or power counts 8); move part of it into a separate step"
    )


def _operators(op: str) -> tuple[Callable[["Expr", object], "Expr"], Callable[["Expr", object], "Expr"]]:
    """Makes the two methods of a binary operator: the usual one, and the one with its operands swapped."""
    return lambda self, other: Expr(op, self, other), lambda self, other: Expr(op, other, self)


class Expr(Recorded):
    """A value inside an epilogue. It stands for every element of the result at once."""

    __slots__ = ()

    def __init__(self, op: str, *args: object, detail: Any = None) -> None:
        if tracing.steps_left is not None:
            tracing.steps_left -= 1
            if tracing.steps_left < 0:
                raise too_large()
        self.op, self.args, self.detail = op, tuple(map(as_expr, args)), detail
        for arg in self.args:
            if arg.op == "reduce":
                raise EpilogueError(
                    f"the result of ep.{arg.detail.rule} is known only when the whole product is, so it may only be "
                    "returned, alone or in a tuple; do further arithmetic on what the call returns"
                )

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")

    def __eq__(self, other: object) -> "Expr":  # type: ignore[override]
        return Expr("equal", self, other)

    def __ne__(self, other: object) -> "Expr":  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> "Expr":
        return Expr("negative", self)

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return Expr("absolute", self)

    def __invert__(self) -> "Expr":
        return Expr("invert", self)

    def __pow__(self, exponent: object) -> "Expr":
        return power(self, exponent)

    def __rpow__(self, base: object) -> "Expr":
        return power(base, self)

    def __divmod__(self, other: object) -> tuple["Expr", "Expr"]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple["Expr", "Expr"]:
        return divmod(as_expr(other), self)

    @property
    def real(self) -> "Expr":
        return Expr("real", self)

    @property
    def imag(self) -> "Expr":
        return Expr("imag", self)

    def conj(self) -> "Expr":
        return Expr("conjugate", self)

    def clip(self, min: object = None, max: object = None) -> "Expr":
        return clip(self, min, max)

    def astype(self, dtype: object) -> "Expr":
        """Converts as NumPy does: a float is truncated, and an integer wraps. See also `epilogue.cast`."""
        return Expr("astype", self, detail=as_dtype(dtype))

    def __bool__(self) -> NoReturn:
        raise EpilogueError(
            "a traced value stands for every element at once, so `if`, `and`, `or`, `not`, min() and max() cannot test "
            "it; use ep.where(condition, then, otherwise), the operators &, | and ~, or ep.relu, ep.minimum and "
            "ep.maximum. ep.where is anygemm.epilogue.where"
        )

    def __float__(self) -> NoReturn:
        raise EpilogueError(f"a traced value is not a Python number, so `math` cannot take it; {VOCABULARY}")

    __int__ = __index__ = __complex__ = __trunc__ = __float__

    def __getitem__(self, index: object) -> NoReturn:
        raise EpilogueError(
            "an epilogue sees one element at a time, so a traced value cannot be indexed; select by value with "
            "ep.where(condition, then, otherwise), and by position with ep.regions, ep.row or ep.col"
        )

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise EpilogueError(
            "a traced value cannot be assigned to; in place of `acc[acc < 0] = 0`, write "
            "`acc = ep.where(acc < 0, 0, acc)` or `ep.relu(acc)`, after `from anygemm import epilogue as ep`"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _NoSuchMethod(f"a traced value stands for one element at a time, and has no .{name}; {VOCABULARY}")

    def __round__(self, digits: int | None = None) -> "Expr":
        return _round(self, digits or 0)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: object = (), options: object = None) -> NoReturn:
        raise EpilogueError(f"PyTorch's {function.__name__} cannot be fused into a kernel; {VOCABULARY}")

    def __lshift__(self, other: object) -> NoReturn:
        raise EpilogueError("an epilogue has no shifts; multiply or floor-divide by a power of two")

    __rshift__ = __rlshift__ = __rrshift__ = __lshift__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: object) -> Any:
        if method != "__call__" or options:
            raise EpilogueError(
                f"numpy.{ufunc.__name__} works in an epilogue only as a plain call, with no keywords; "
                "use the value that it returns, and ep.where to choose between values"
            )
        return _numpy_call(ufunc.__name__, args, {})

    def __array_function__(
        self, function: Any, types: object, args: tuple[object, ...], options: dict[str, object]
    ) -> Any:
        if tracing.steps_left is None and function.__name__ not in _NUMPY:
            return function(*(np.asarray(arg) if isinstance(arg, Expr) else arg for arg in args), **options)
        return _numpy_call(function.__name__, args, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """Computes an expression that was built from NumPy arrays and the coordinates."""
        if tracing.steps_left is not None:
            raise EpilogueError(f"a traced value has no contents, so it cannot become an array; {VOCABULARY}")
        return np.asarray(evaluate_expression(self), dtype)

    def __repr__(self) -> str:
        return f"<traced {self.op}>"


def as_expr(value: object) -> Expr:
    """A traced value for a number, an array or a traced value.

    `torch.compile` traces this function too, and cannot follow `isinstance` with a union of types.
    """
    if isinstance(value, Expr):
        return value
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (int, float, complex)):
        plain_type: type = next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))
        return Expr("constant", detail=plain_type(value))
    if isinstance(value, np.ndarray) and tracing.steps_left is None:
        return Expr("array", detail=value)
    raise EpilogueError(
        f"an epilogue works with traced values and numbers, not with {type(value).__name__}; "
        f"give the function a parameter for each array, and pass the array in epilogue_inputs. Otherwise, {VOCABULARY}"
    )


def clip(x: object, min: object = None, max: object = None) -> Expr:
    result = as_expr(x) if min is None else Expr("maximum", x, min, detail=CLIP)
    return result if max is None else Expr("minimum", result, max, detail=CLIP)


def power(base: object, exponent: object) -> Expr:
    x, y = as_expr(base), as_expr(exponent)
    fixed = y.detail if y.op == "constant" and not isinstance(y.detail, complex) else None
    if fixed is None or not abs(fixed) < 2**31 or fixed != int(fixed):
        return Expr("sqrt", x) if fixed == 0.5 else Expr("power", x, y)
    if isinstance(fixed, float) or fixed < 0:
        x = x * 1.0  # the result is a float
    if abs(fixed) > _MOST_FACTORS:
        return Expr("power", x, int(fixed))
    product = _whole_power(x, int(abs(fixed)))
    if fixed >= -1:
        return product if fixed >= 0 else 1 / product
    # The product may overflow although its reciprocal is a subnormal number.
    return Expr("where", _is_infinite(product), _whole_power(1 / x, -int(fixed)), 1 / product)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else Expr("where", True, 1, x)  # 1, of the type of x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _is_infinite(x: Expr) -> Expr:
    return (abs(x.real) == inf) | (abs(x.imag) == inf)


def _round(x: Expr, decimals: object = 0) -> Expr:
    if (decimals.detail if isinstance(decimals, Expr) else decimals) != 0:
        raise EpilogueError("an epilogue rounds only to whole numbers; for two decimals, write np.rint(x * 100) / 100")
    return Expr("rint", x)


def _log1p(x: Expr) -> Expr:
    # Dividing by what was really added cancels the rounding of 1 + x.
    total = 1.0 + x
    return Expr("where", (total == 1) | (x == inf), x, Expr("log", total) * (x / (total - 1)))


def _expm1(x: Expr) -> Expr:
    half = Expr("tanh", x * 0.5)
    return Expr("where", abs(half) < 0.46, 2 * half / (1 - half), Expr("exp", x) - 1)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    x = x * 1.0  # a difference of integers could wrap
    return Expr("maximum", x, y) + _log1p(Expr("exp", Expr("where", x == y, 0, -abs(x - y))))


_PRIMITIVES = (
    "add subtract multiply divide floor_divide remainder fmod negative absolute minimum maximum less less_equal equal "
    "bitwise_and bitwise_or bitwise_xor invert floor rint copysign sqrt cbrt hypot exp exp2 log log2 log10 tanh erf "
    "real imag conjugate"
)
_NUMPY: dict[str, Callable[..., Any]] = {op: partial(Expr, op) for op in _PRIMITIVES.split()} | {
    "where": lambda condition, x, y: Expr("where", condition, x, y),
    "clip": lambda x, a_min=None, a_max=None, *, min=None, max=None: clip(clip(x, a_min, a_max), min, max),
    "power": power,
    "divmod": divmod,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "not_equal": lambda x, y: x != y,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": lambda x: x * 0.0 == 0,
    "fmin": lambda x, y: Expr("where", (x < y) | (y != y), x, y),
    "fmax": lambda x, y: Expr("where", (x > y) | (y != y), x, y),
    "sign": lambda x: Expr("where", x > 0, 1, Expr("where", x < 0, -1, abs(x))),
    "signbit": lambda x: Expr("copysign", 1.0, x) < 0,
    "positive": lambda x: x,
    "fabs": lambda x: abs(x * 1.0),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -Expr("floor", -x),
    "trunc": lambda x: Expr("where", x < 0, -Expr("floor", -x), Expr("floor", x)),
    "round": _round,
    "log1p": _log1p,
    "expm1": _expm1,
    "logaddexp": _logaddexp,
    "expit": partial(Expr, "sigmoid"),
}


def _numpy_call(name: str, args: tuple[object, ...], options: dict[str, object]) -> Any:
    if name not in _NUMPY:
        others = ", ".join(sorted(_NUMPY))
        raise EpilogueError(f"numpy.{name} is not available in an epilogue; these are: {others}. In all, {VOCABULARY}")
    operands = [None if arg is None else as_expr(arg) for arg in args]
    try:
        return _NUMPY[name](*operands, **options)
    except EpilogueError:  # which is a TypeError too
        raise
    except TypeError:
        raise EpilogueError(f"numpy.{name} does not take these arguments in an epilogue") from None
