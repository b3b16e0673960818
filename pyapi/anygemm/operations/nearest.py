"""`nearest`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import dispatch
from anygemm.planning.request import (
    OPERANDS,
    Described,
    Given,
    Operation,
    Parsed,
    Request,
    fields_of,
    named_arguments,
    operand,
)
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.nearest.problem import METRICS, nearest_problem
from anygemm_builder.problem.problem import Problem


class Neighbours(NamedTuple):
    indices: Any
    distances: Any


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
) -> Neighbours:
    """For each row of `x`, finds the nearest row of `y`. The matrix of all distances is never stored.

    Args:
        x, y: (M, K) and (N, K) arrays, with any strides.
        metric: "euclidean", "sqeuclidean", "cosine", or "inner_product" for the largest.
        out: A tuple of two arrays of length M, for the indices and the distances. Either may be None.
        backend, device, stream, config, precision: As for `gemm`.

    Returns:
        int64 indices, and distances in f32 or f64. A row with no valid candidate gives -1 and NaN.
    """
    found: Neighbours = dispatch(*parse(locals()))
    return found


def _pair(out: Any) -> Sequence[object]:
    if out is None:
        return None, None
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ArgumentTypeError("out must be a tuple (indices, distances); either may be None")
    return out


def parse(given: Given) -> Parsed:
    if not isinstance(metric := given["metric"], str) or metric not in METRICS:
        raise ArgumentError(f"there is no metric {metric!r}; there are {', '.join(map(repr, METRICS))}")
    fields = fields_of(Nearest(metric), given, out_dtypes=(None, None))
    return fields, (given["x"], given["y"], *_pair(given["out"])), given["stream"]


@dataclass(frozen=True)
class Nearest(Operation):
    metric: str

    names = ("x", "y")
    result_type = Neighbours

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        x, y = map(operand, self.names, described)
        outs = [out if isinstance(out, ArrayArgument) else at for at, out in enumerate(described) if at >= OPERANDS]
        return nearest_problem(x, y, self.metric, outs, request.precision, aliased)

    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        operands = named_arguments(self.names, planned, args, keywords)
        if "epilogue_inputs" in keywords:
            raise ArgumentTypeError("nearest has no epilogue to take epilogue_inputs")
        return (*operands, *_pair(keywords.get("out")))
