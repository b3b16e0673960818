"""`segment_products`, which gives the gradient of the weights of a stacked `grouped_gemm`. It is not public."""

from collections.abc import Sequence
from typing import Any

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation
from anygemm.planning.request import Described, Parsed, Posed, Request, operand
from anygemm_builder.model.config import Config
from anygemm_builder.operations.segments import segments_problem

from .fused import FusedOperation, fusion_of, parsed


@public_operation
def segment_products(
    a: Any,
    b: Any,
    *,
    offsets: Any,
    out: Any = None,
    out_dtype: Any = None,
    device: DeviceLike = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Parsed:
    """Computes `a[rows].T @ b[rows]` for the rows of each group, as a (G, M, N) array. An empty group gives zeros.

    `offsets` has the row where each group ends. `out` must not overlap an input.
    """
    fusion, settings = (None, None, out, out_dtype), ("auto", device, config, precision)
    return parsed(_SEGMENTS, (a, b, offsets), lambda: "(groups, M, N)", fusion, settings, None)


class _Segments(FusedOperation):
    names = ("a", "b", "offsets")

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        a, b, offsets = map(operand, self.names, described)
        return Posed(*segments_problem(a, b, offsets, *fusion_of(request, described, None), request.precision))


_SEGMENTS = _Segments()
