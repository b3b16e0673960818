"""The vocabulary of epilogues: Python functions that are fused into the kernel that multiplies.

    from anygemm import epilogue as ep

    def gates(acc, split):
        return ep.where(ep.col < split, ep.sigmoid(acc), ep.tanh(acc))

    ag.gemm(a, b, epilogue=gates, epilogue_inputs={"split": 64})

An epilogue's first argument is the accumulator, which stands for every element of the product at once. It may use
Python's operators, the functions of this module, and these indices of an element:

    row, col    The row of `a` and the column of `b` that it comes from.
    batch       The matrix of the batch that it is in, counted over all batch axes in row-major order.
    group       The group of `grouped_gemm` that it is in.

The reductions are `sum`, `max`, `min`, `argmax`, `argmin` and `logsumexp`. Their `axis` is -1, -2 or (-2, -1). An
epilogue may only return them, alone or in a tuple, and cannot compute further with them.

Every function here also takes NumPy arrays, and `evaluate` runs a whole epilogue on them.
"""

import builtins
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn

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
    """Marks an epilogue input of `grouped_gemm` as having an entry for each group.

    Args:
        values: An array whose first axis runs over the groups. The epilogue sees the entry of an element's own group.

    Example:
        >>> inputs = {"scale": ep.per_group(np.float32([1, 10]))}
        >>> tokens, experts = np.ones((3, 2), np.float32), np.ones((2, 2, 2), np.float32)
        >>> ag.grouped_gemm(
        ...     tokens, experts, offsets=[2, 3], epilogue=lambda acc, scale: acc * scale, epilogue_inputs=inputs
        ... )[:, 0]
        array([ 2.,  2., 20.], dtype=float32)
    """

    values: Any


def _apply(op: str, *args: Any, detail: Any = None) -> Any:
    """Records an operation while an epilogue is traced, and otherwise computes it with NumPy."""
    if tracing.steps_left is not None or any(isinstance(arg, Expr) for arg in args):
        return Expr(op, *args, detail=detail)
    return compute(op, *args, detail=detail)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """Gives `then` where `condition` holds, and `otherwise` elsewhere. It takes the place of `if` in an epilogue.

    A costly side is skipped where it is not needed, unless the condition reads the accumulator.

    Example:
        >>> ep.evaluate(lambda acc: ep.where(ep.col <= ep.row, acc, 0), [[1.0, 2.0], [3.0, 4.0]])
        array([[1., 0.],
               [3., 4.]])
    """
    return _apply("where", condition, then, otherwise)


def minimum(x: Any, y: Any) -> Any:
    """The lower of `x` and `y`, element by element.

    Example:
        >>> ep.minimum(np.array([-1.0, 0.0, 2.0]), 1)
        array([-1.,  0.,  1.])
    """
    return _apply("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    """The higher of `x` and `y`, element by element.

    Example:
        >>> ep.maximum(np.array([-1.0, 0.0, 2.0]), 1)
        array([1., 1., 2.])
    """
    return _apply("maximum", x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Limits `x` to the range from `min` to `max`. A limit that is None is not applied.

    Example:
        >>> ep.clip(np.array([-1.0, 0.0, 2.0]), 0, 1)
        array([0., 0., 1.])
    """
    x = x if min is None else _apply("maximum", x, min, detail=CLIP)
    return x if max is None else _apply("minimum", x, max, detail=CLIP)


def abs(x: Any) -> Any:
    """The absolute value of `x`.

    Example:
        >>> ep.abs(np.array([-1.0, 0.0, 2.0]))
        array([1., 0., 2.])
    """
    return builtins.abs(x)


def exp(x: Any) -> Any:
    """The exponential of `x`.

    Example:
        >>> ep.exp(np.array([-1.0, 0.0, 2.0])).round(3)
        array([0.368, 1.   , 7.389])
    """
    return _apply("exp", x)


def log(x: Any) -> Any:
    """The natural logarithm of `x`.

    Example:
        >>> ep.log(np.array([1.0, 2.0])).round(3)
        array([0.   , 0.693])
    """
    return _apply("log", x)


def sqrt(x: Any) -> Any:
    """The square root of `x`.

    Example:
        >>> ep.sqrt(np.array([4.0, 9.0]))
        array([2., 3.])
    """
    return _apply("sqrt", x)


def erf(x: Any) -> Any:
    """The error function of `x`.

    Example:
        >>> ep.erf(np.array([-1.0, 0.0, 2.0])).round(3)
        array([-0.843,  0.   ,  0.995])
    """
    return _apply("erf", x)


def cast(x: Any, dtype: object) -> Any:
    """Converts `x` to the type `dtype`, as a store does: to the nearest value. Integers saturate, and NaN gives 0.

    Example:
        >>> ep.cast(np.array([-3.0, 1.6, 300.0]), "uint8")
        array([  0,   2, 255], dtype=uint8)
    """
    return _apply("cast", x, detail=as_dtype(dtype))


def _reduce(rule: str, x: Any, axis: Any) -> Any:
    reducer = Reducer.of(rule, axis)
    if tracing.steps_left is not None or isinstance(x, Expr) or tracing.is_evaluating:
        return Expr("reduce", x, detail=reducer)
    return reducer.compute(np.asarray(x))


def sum(x: Any, axis: Axes = -1) -> Any:
    """Adds up `x` along `axis`, which is -1, -2 or (-2, -1). Like any reduction, it may only be returned.

    Example:
        >>> ep.sum(np.array([[1.0, 5.0], [3.0, 2.0]]))
        array([6., 5.])
    """
    return _reduce("sum", x, axis)


def max(x: Any, axis: Axes = -1) -> Any:
    """A reduction: the highest value of `x` along `axis`, or NaN if there is one. See also `maximum`.

    Example:
        >>> ep.max(np.array([[1.0, 5.0], [3.0, 2.0]]))
        array([5., 3.])
    """
    return _reduce("max", x, axis)


def min(x: Any, axis: Axes = -1) -> Any:
    """A reduction: the lowest value of `x` along `axis`, or NaN if there is one. See also `minimum`.

    Example:
        >>> ep.min(np.array([[1.0, 5.0], [3.0, 2.0]]), axis=-2)
        array([1., 2.])
    """
    return _reduce("min", x, axis)


def argmax(x: Any, axis: Axes = -1) -> Any:
    """A reduction: the index of the highest value of `x` along `axis`, or of a NaN.

    Of equal values, the first wins. Over both axes, the index counts row by row.

    Example:
        >>> ep.argmax(np.array([[1.0, 5.0], [3.0, 2.0]]))
        array([1, 0])
    """
    return _reduce("argmax", x, axis)


def argmin(x: Any, axis: Axes = -1) -> Any:
    """A reduction: the index of the lowest value of `x` along `axis`, or of a NaN.

    Of equal values, the first wins. Over both axes, the index counts row by row.

    Example:
        >>> ep.argmin(np.array([[1.0, 5.0], [3.0, 2.0]]))
        array([0, 1])
    """
    return _reduce("argmin", x, axis)


def logsumexp(x: Any, axis: Axes = -1) -> Any:
    """A reduction: the logarithm of the sum of the exponentials of `x` along `axis`, with no overflow on the way.

    Example:
        >>> ep.logsumexp(np.array([[1000.0, 1000.0]])).round(3)
        array([1000.693])
    """
    return _reduce("logsumexp", x, axis)


def relu(x: Any) -> Any:
    """Gives 0 where `x` is negative, and `x` elsewhere.

    Example:
        >>> ep.relu(np.array([-1.0, 0.0, 2.0]))
        array([0., 0., 2.])
    """
    return _apply("where", x < 0, 0, x, detail=RECTIFIER)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """Multiplies `x` by `negative_slope` where it is negative, and leaves it as it is elsewhere.

    Example:
        >>> ep.leaky_relu(np.array([-1.0, 0.0, 2.0]), 0.1)
        array([-0.1,  0. ,  2. ])
    """
    return _apply("where", x < 0, x * negative_slope, x, detail=RECTIFIER)


def gelu(x: Any) -> Any:
    """The GELU of `x` in its exact form, `x * (1 + erf(x / sqrt(2))) / 2`.

    Example:
        >>> ep.gelu(np.array([-1.0, 0.0, 2.0])).round(3)
        array([-0.159,  0.   ,  1.954])
    """
    return _apply("gelu", x)


def gelu_tanh(x: Any) -> Any:
    """The GELU of `x` in its tanh form, as with PyTorch's `approximate="tanh"`.

    Example:
        >>> ep.gelu_tanh(np.array([-1.0, 0.0, 2.0])).round(3)
        array([-0.159,  0.   ,  1.955])
    """
    return _apply("gelu_tanh", x)


def silu(x: Any) -> Any:
    """The SiLU, or swish, of `x`, which is `x * sigmoid(x)`.

    Example:
        >>> ep.silu(np.array([-1.0, 0.0, 2.0])).round(3)
        array([-0.269,  0.   ,  1.762])
    """
    return _apply("silu", x)


def sigmoid(x: Any) -> Any:
    """The logistic function of `x`, which is `1 / (1 + exp(-x))`.

    Example:
        >>> ep.sigmoid(np.array([-1.0, 0.0, 2.0])).round(3)
        array([0.269, 0.5  , 0.881])
    """
    return _apply("sigmoid", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent of `x`.

    Example:
        >>> ep.tanh(np.array([-1.0, 0.0, 2.0])).round(3)
        array([-0.762,  0.   ,  0.964])
    """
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
    """Applies a different function to each region along an axis of the result.

    Args:
        x: The value to transform, usually the accumulator.
        boundaries: Where each region but the first begins, in rising order. Each is a number or an epilogue input.
        functions: One for each region: a function, the name of an activation, or None to leave the region as it is.
        axis: The axis of the result that the boundaries cut.

    Example:
        >>> ep.evaluate(lambda acc: ep.regions(acc, [1, 2], ["relu", None, ep.abs]), [[-1.0, -2.0, -3.0]])
        array([[ 0., -2.,  3.]])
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
    """Runs an epilogue with NumPy, to try it out or to check a result. It compiles nothing, and changes no argument.

    Args:
        function: The epilogue, or the name of an activation.
        acc: The accumulators, such as `a @ b`. The epilogue is computed in their precision.
        second: For the epilogue of a `Pair`, the accumulators of the second product.
        inputs: The epilogue's inputs, by name.

    Returns:
        An array, or a tuple of them if the epilogue returns a tuple.

    Example:
        >>> ep.evaluate(lambda acc, gain: acc * gain + ep.col, [[1.0, 1.0]], gain=10)
        array([[10., 11.]])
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


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(__all__)}")
