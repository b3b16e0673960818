"""What each traced operation means on NumPy arrays, so that users can check an epilogue without a kernel."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import EpilogueError

from .recorded import Recorded, in_order

Array = np.ndarray[Any, Any]


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Any], Array]:
    def compute(x: Any) -> Array:
        result_type = (np.asarray(x) * 1.0).dtype
        with np.errstate(all="ignore"):
            return np.asarray(function(np.asarray(x, np.float64))).astype(result_type)

    return compute


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gated(x: Array, weight: Array) -> Array:
    return np.where(weight == 0, -0.0, x * weight)  # a weight of 0 gives -0.0 even when x is -inf


def _cast(x: Any, dtype: DType) -> Array:
    x = np.asarray(x)
    if not dtype.is_integer or x.dtype == bool:
        return np.asarray(x, dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    whole = x if x.dtype.kind in "iu" else np.nan_to_num(np.rint(x.astype(np.float64)))
    low, high = whole <= limits.min, whole >= limits.max
    inside = np.where(low | high, 0, whole).astype(dtype.numpy)
    return np.where(low, limits.min, np.where(high, limits.max, inside))


_erfc = np.vectorize(math.erfc, otypes=[float])

_SPECIAL: dict[str, Callable[..., Array]] = {
    "erf": _in_float64(np.vectorize(math.erf, otypes=[float])),
    "sigmoid": _in_float64(_sigmoid),
    "silu": _in_float64(lambda x: _gated(x, _sigmoid(x))),
    "gelu": _in_float64(lambda x: _gated(x, _erfc(-x / math.sqrt(2)) / 2)),
    "gelu_slope": _in_float64(lambda x: _erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": _in_float64(lambda x: _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))),
    "cast": _cast,
    "astype": lambda x, dtype: np.asarray(x).astype(dtype.numpy),
}


def compute(op: str, *args: Any, detail: Any = None) -> Any:
    function = _SPECIAL.get(op) or getattr(np, op)
    return function(*args, detail) if isinstance(detail, DType) else function(*args)


def evaluate_expression(output: Recorded, shape: tuple[int, ...] | None = None) -> Array:
    """Computes an expression. Its coordinates count over `shape`, by default the shape of the arrays in it."""
    steps = in_order((output,))
    arrays = [step.detail for step in steps if step.op == "array"]
    if shape is None:
        if not arrays:
            raise EpilogueError(
                "a traced value has no contents, so it cannot become a NumPy array; use anygemm.epilogue's functions"
            )
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    *batch, rows, cols = (1,) * (2 - len(shape)) + tuple(shape)  # a vector counts as one row
    coordinates = {
        "batch": np.arange(math.prod(batch)).reshape(*batch, 1, 1),
        "row": np.arange(rows)[:, None],
        "col": np.arange(cols),
    }

    def whole(value: Any) -> Array:
        return np.broadcast_to(value, (*batch, rows, cols)).reshape(shape)

    values: dict[int, Any] = {}
    for step in steps:
        if step.op == "reduce":  # which can only be the last
            return np.asarray(step.detail.compute(whole(values[id(step.args[0])])))
        if step.op in ("array", "constant"):
            value = step.detail
        elif step.op in coordinates:
            value = coordinates[step.op]
        elif step.op == "axis":
            value = np.indices(shape, sparse=True)[checked_axis(step.detail, len(shape))]
        else:
            with np.errstate(all="ignore"):  # the side of a `where` that is not chosen may hold anything
                value = compute(step.op, *(values[id(arg)] for arg in step.args), detail=step.detail)
        values[id(step)] = value
    return whole(values[id(output)]).copy()


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise EpilogueError(f"regions was given axis={axis}, but the result has {rank} axes")
    return axis % rank
