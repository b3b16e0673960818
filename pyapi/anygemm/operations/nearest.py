"""`nearest`: for each row of one matrix, the nearest row of another."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation, show_return_type
from anygemm.planning.request import (
    OPERANDS,
    Described,
    Objects,
    Operation,
    Parsed,
    Posed,
    Request,
    named_arguments,
    operand,
)
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.spelling import Names
from anygemm_builder.operations.nearest.problem import METRICS, MOST_NEIGHBOURS, nearest_problem

from .fused import outs_of

_ALIASES = {"l2": "euclidean", "squared_euclidean": "sqeuclidean", "dot": "inner_product", "ip": "inner_product"}
METRIC_NAMES = Names("metric", METRICS, _ALIASES)


class Neighbours(NamedTuple):
    """The result of `nearest`: a named tuple of two arrays of shape (M,), or (M, k) if `k` was given.

    Args:
        indices: The rows of `y` that are nearest, as int64. Where valid candidates run out, it holds -1.
        distances: The distances to those rows, in f32 or f64. Where an index is -1, it holds NaN.

    Example:
        >>> found = ag.nearest(np.float32([[0, 0], [9, 9]]), np.float32([[9, 8], [3, 4]]))
        >>> found.indices
        array([1, 0])
    """

    indices: Any
    distances: Any


Neighbours.__module__ = "anygemm"  # the name that pickles use


@public_operation
def nearest(
    x: Any,
    y: Any,
    *,
    k: int | None = None,
    metric: str = "euclidean",
    out: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Parsed:
    """For each row of `x`, finds the nearest row of `y`, or the `k` nearest. It stores no matrix of distances.

    Args:
        x, y: (M, K) and (N, K) arrays, with any strides. For many searches of one `y`, pass `pack(y)`.
        k: How many neighbours to find, from 1 to 1024. The results then have shape (M, k), with the best first.
        metric: "euclidean", "sqeuclidean", "cosine", or "inner_product", for which the largest is the nearest.
        out: A tuple of two arrays, for the indices and the distances. Either may be None.
        backend, device, stream, config, precision: As for `gemm`.

    Returns:
        `Neighbours`: int64 indices, and distances in f32 or f64. Where valid candidates run out, -1 and NaN.

    Example:
        >>> points, centres = np.float32([[0, 0], [9, 9]]), np.float32([[9, 8], [3, 4]])
        >>> ag.nearest(points, centres)
        Neighbours(indices=array([1, 0]), distances=array([5., 1.], dtype=float32))
    """
    operation = Nearest(METRIC_NAMES.read(metric), None if k is None else read_k(k))
    fields = (operation, None, (), (None, None), backend, device, config, precision)
    return fields, (x, y, *_pair(out)), stream


show_return_type(nearest, Neighbours)


def read_k(k: Any) -> int:
    """Checks the number of neighbours."""
    if isinstance(k, bool) or not isinstance(k, numbers.Integral):
        raise ArgumentTypeError(f"k must be a whole number from 1 to {MOST_NEIGHBOURS}, not {k!r}")
    if not 1 <= int(k) <= MOST_NEIGHBOURS:
        hint = "; for more, compute the distances with gemm, and sort them" if int(k) > 1 else ""
        raise ArgumentError(f"k is {k}, but must be from 1 to {MOST_NEIGHBOURS}{hint}")
    return int(k)


def _pair(out: Any) -> Sequence[object]:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ArgumentTypeError("out must be a tuple (indices, distances); either may be None")
    return out


@dataclass(frozen=True)
class Nearest(Operation):
    """The operation behind `nearest`."""

    metric: str
    k: int | None = None

    names = ("x", "y")
    result_type = Neighbours

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        x, y = map(operand, self.names, described)
        outs = outs_of(described, OPERANDS)
        return Posed(*nearest_problem(x, y, self.metric, outs, request.precision, aliased, self.k))

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        operands = named_arguments(self.names, planned, args, keywords)
        if "epilogue_inputs" in keywords:
            raise ArgumentTypeError("nearest has no epilogue to take epilogue_inputs")
        return (*operands, *_pair(keywords.get("out")))

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        return {"x": objects[0], "y": objects[1], "k": self.k, "metric": self.metric, "out": objects[OPERANDS:]}
