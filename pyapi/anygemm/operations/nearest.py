"""`nearest`: for each row of one matrix, the nearest row of another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation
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
from anygemm_builder.model.errors import ArgumentTypeError
from anygemm_builder.model.spelling import Names
from anygemm_builder.operations.nearest.problem import METRICS, nearest_problem

from .fused import outs_of

_ALIASES = {"l2": "euclidean", "squared_euclidean": "sqeuclidean", "dot": "inner_product", "ip": "inner_product"}
METRIC_NAMES = Names("metric", METRICS, _ALIASES)


class Neighbours(NamedTuple):
    indices: Any
    distances: Any


Neighbours.__module__ = "anygemm"  # the name that pickles use


@public_operation
def nearest(
    x: Any,
    y: Any,
    *,
    metric: str = "euclidean",
    out: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Parsed:
    """For each row of `x`, finds the nearest row of `y`. The matrix of all distances is never stored.

    Args:
        x, y: (M, K) and (N, K) arrays, with any strides.
        metric: "euclidean", "sqeuclidean", "cosine", or "inner_product" for the largest.
        out: A tuple of two arrays of length M, for the indices and the distances. Either may be None.
        backend, device, stream, config, precision: As for `gemm`.

    Returns:
        `Neighbours`: int64 indices, and distances in f32 or f64. A row with no valid candidate gives -1 and NaN.
    """
    fields = (Nearest(METRIC_NAMES.read(metric)), None, (), (None, None), backend, device, config, precision)
    return fields, (x, y, *_pair(out)), stream


def _pair(out: Any) -> Sequence[object]:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ArgumentTypeError("out must be a tuple (indices, distances); either may be None")
    return out


@dataclass(frozen=True)
class Nearest(Operation):
    metric: str

    names = ("x", "y")
    result_type = Neighbours

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        x, y = map(operand, self.names, described)
        return Posed(*nearest_problem(x, y, self.metric, outs_of(described, OPERANDS), request.precision, aliased))

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        operands = named_arguments(self.names, planned, args, keywords)
        if "epilogue_inputs" in keywords:
            raise ArgumentTypeError("nearest has no epilogue to take epilogue_inputs")
        return (*operands, *_pair(keywords.get("out")))

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        return {"x": objects[0], "y": objects[1], "metric": self.metric, "out": objects[OPERANDS:]}
