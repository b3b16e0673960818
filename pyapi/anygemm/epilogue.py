"""The vocabulary of epilogues: Python functions that are fused into the kernel that multiplies.

    def gates(acc, split):
        return ep.where(ep.col < split, ep.sigmoid(acc), ep.tanh(acc))

Every function here also takes NumPy arrays, and `evaluate` runs a whole epilogue on them.
"""

import builtins
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from anygemm_builder.epilogue import expression
from anygemm_builder.epilogue.evaluation import compute, evaluate_expression
from anygemm_builder.epilogue.expression import CLIP, MAX_SIZE, RECTIFIER, Expr, tracing
from anygemm_builder.epilogue.reductions import Reducer
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import ArgumentError, EpilogueError
from anygemm_builder.model.spelling import Names

__all__ = [
    "MAX_SIZE", "abs", "argmax", "argmin", "batch", "cast", "clip", "col", "erf", "evaluate", "exp", "gelu",
    "gelu_tanh", "group", "leaky_relu", "log", "logsumexp", "max", "maximum", "min", "minimum", "per_group", "regions",
    "relu", "row", "sigmoid", "silu", "sqrt", "sum", "tanh", "where",
]  # fmt: skip

Axes = int | tuple[int, int]

row = Expr("row")
"""The row of `a` that an element comes from."""
col = Expr("col")
"""The column of `b` that an element comes from."""
batch = Expr("batch")
"""Which matrix of the batch an element is in, counted over all batch axes in row-major order."""
group = batch
"""Which group of `grouped_gemm` an element is in."""


@dataclass(frozen=True, eq=False)
class per_group:
    """Marks an epilogue input of `grouped_gemm` whose first axis has an entry for each group."""

    values: Any


def _apply(op: str, *args: Any, detail: Any = None) -> Any:
    if tracing.steps_left is not None or any(isinstance(arg, Expr) for arg in args):
        return Expr(op, *args, detail=detail)
    return compute(op, *args, detail=detail)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """Picks a side for each element. A costly side is skipped where it can be, unless the condition reads `acc`."""
    return _apply("where", condition, then, otherwise)


def minimum(x: Any, y: Any) -> Any:
    return _apply("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    return _apply("maximum", x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _apply("maximum", x, min, detail=CLIP)
    return x if max is None else _apply("minimum", x, max, detail=CLIP)


def abs(x: Any) -> Any:
    return builtins.abs(x)


def exp(x: Any) -> Any:
    return _apply("exp", x)


def log(x: Any) -> Any:
    return _apply("log", x)


def sqrt(x: Any) -> Any:
    return _apply("sqrt", x)


def erf(x: Any) -> Any:
    return _apply("erf", x)


def cast(x: Any, dtype: object) -> Any:
    """Converts as a store does: to the nearest value, and for integers saturating, with NaN as 0."""
    return _apply("cast", x, detail=as_dtype(dtype))


def _reduce(rule: str, x: Any, axis: Any) -> Any:
    reducer = Reducer.of(rule, axis)
    if tracing.steps_left is not None or isinstance(x, Expr) or tracing.is_evaluating:
        return Expr("reduce", x, detail=reducer)
    return reducer.compute(np.asarray(x))


def sum(x: Any, axis: Axes = -1) -> Any:
    """Adds along `axis`, which is -1, -2 or (-2, -1). Like any reduction, it may only be returned."""
    return _reduce("sum", x, axis)


def max(x: Any, axis: Axes = -1) -> Any:
    """The highest value along `axis`, or NaN if there is one. For the higher of two values, use `maximum`."""
    return _reduce("max", x, axis)


def min(x: Any, axis: Axes = -1) -> Any:
    """The lowest value along `axis`, or NaN if there is one. For the lower of two values, use `minimum`."""
    return _reduce("min", x, axis)


def argmax(x: Any, axis: Axes = -1) -> Any:
    """The first index of the highest value, or of a NaN. Over both axes it counts row by row."""
    return _reduce("argmax", x, axis)


def argmin(x: Any, axis: Axes = -1) -> Any:
    """The first index of the lowest value, or of a NaN. Over both axes it counts row by row."""
    return _reduce("argmin", x, axis)


def logsumexp(x: Any, axis: Axes = -1) -> Any:
    """Computes `log(sum(exp(x), axis))`, with no overflow on the way."""
    return _reduce("logsumexp", x, axis)


def relu(x: Any) -> Any:
    return _apply("where", x < 0, 0, x, detail=RECTIFIER)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return _apply("where", x < 0, x * negative_slope, x, detail=RECTIFIER)


def gelu(x: Any) -> Any:
    """Computes GELU in its exact form, with erf."""
    return _apply("gelu", x)


def gelu_tanh(x: Any) -> Any:
    return _apply("gelu_tanh", x)


def silu(x: Any) -> Any:
    return _apply("silu", x)


def sigmoid(x: Any) -> Any:
    return _apply("sigmoid", x)


def tanh(x: Any) -> Any:
    return _apply("tanh", x)


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (relu, leaky_relu, gelu, gelu_tanh, silu, sigmoid, tanh)
}
ACTIVATION_NAMES = Names("epilogue", ACTIVATIONS, {"swish": "silu"})


def activation_name(name: str) -> str:
    """The key in `ACTIVATIONS` for a name in any case, with or without its underscore: "ReLU", or "LeakyReLU"."""
    if known := ACTIVATION_NAMES.find(name):
        return known
    raise ArgumentError(f"there is no epilogue named {name!r}; pass a function, or one of {', '.join(ACTIVATIONS)}")


def regions(
    x: Any, boundaries: Sequence[Any], functions: Sequence[Callable[[Any], Any] | str | None], axis: int = -1
) -> Any:
    """Applies one function to each region along an axis of the result.

    Region i runs from `boundaries[i - 1]` up to, but not including, `boundaries[i]`. A boundary may be a number or
    an epilogue input. A function may be the name of an activation, or None to leave its region as it is.
    """
    if isinstance(boundaries, Expr) or not hasattr(boundaries, "__len__"):
        raise EpilogueError("regions takes a list of boundaries, as in regions(acc, [split], [sigmoid, tanh])")
    if len(functions) != len(boundaries) + 1:
        raise EpilogueError(
            f"{len(boundaries)} boundaries make {len(boundaries) + 1} regions, but there are {len(functions)} functions"
        )
    if isinstance(x, Expr) and len(boundaries) > MAX_SIZE:
        raise expression.too_large()
    known = [boundary for boundary in boundaries if not isinstance(boundary, Expr) and np.ndim(boundary) == 0]
    if any(low > high for low, high in pairwise([0, *known])):
        raise EpilogueError(f"the boundaries of regions must rise from 0, but they are {known}")

    def value(function: Callable[[Any], Any] | str | None) -> Any:
        if isinstance(function, str):
            return ACTIVATIONS[activation_name(function)](x)
        if function is not None and not callable(function):
            raise EpilogueError(f"a region takes a function, None or one of {list(ACTIVATIONS)}, not {function!r}")
        return x if function is None else function(x if isinstance(x, Expr) else deepcopy(x))

    if not isinstance(axis, (int, np.integer)):
        raise EpilogueError(f"the axis of regions must be an integer, not {axis!r}")
    index = Expr("axis", detail=int(axis))
    result = value(functions[-1])
    for boundary, function in zip(reversed(boundaries), reversed(functions[:-1]), strict=True):
        result = where(index < boundary, value(function), result)
    eager = isinstance(x, np.ndarray) and isinstance(result, Expr)
    return evaluate_expression(result, x.shape) if eager else result


def evaluate(function: Callable[..., Any] | str, acc: Any, /, *second: Any, **inputs: Any) -> Any:
    """Runs an epilogue on the accumulators `acc` with NumPy, in their precision. It works on copies of the arrays.

    The epilogue of a `Pair` takes a `second` array of accumulators.
    """
    acc = np.array(acc)
    epilogue = ACTIVATIONS[activation_name(function)] if isinstance(function, str) else function
    outer, tracing.is_evaluating = tracing.is_evaluating, True  # a reduction must wait for its argument to be broadcast
    try:
        result = epilogue(acc, *map(np.array, second), **{name: deepcopy(value) for name, value in inputs.items()})
    finally:
        tracing.is_evaluating = outer

    def finish(value: Any) -> Any:
        return evaluate_expression(expression.as_expr(value), acc.shape)

    return tuple(map(finish, result)) if isinstance(result, tuple | list) else finish(result)
