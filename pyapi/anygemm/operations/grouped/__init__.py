"""`grouped_gemm`. Its stacked form is dispatched as the other operations are; `listed` runs the list form."""

from collections.abc import Mapping
from typing import Any

from anygemm.arrays.placement import DeviceLike
from anygemm.operations.fused import Epilogue
from anygemm.planning.dispatch import dispatch
from anygemm.planning.request import Request
from anygemm_builder.model.config import Config

from . import listed
from .operation import parse, takes_lists

__all__ = ["grouped_gemm", "parse", "takes_lists"]


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    gather: Any = None,
    scatter: Any = None,
    accumulate: bool = False,
    deterministic: bool = False,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Any:
    """Computes `out[scatter] = epilogue(a[gather] @ b + bias)` for many products in one kernel.

    Args:
        a, b: Two lists of matrices of any sizes. Or, with `offsets`, one (T, K) and one (G, K, N) array.
        offsets: For each of the G groups, the row of the product where it ends.
        gather: The row of `a` for each row of the product.
        scatter: The row of `out` for each row of the product, or a tuple (rows, cols) as for `numpy.ix_`.
            In both, -1 skips a row.
        accumulate: Whether to add to `out`, so that several results may land on one element.
        deterministic: Whether those additions must give the same bits on every run.
        bias: (N,), or (G, N) for one a group.
        epilogue, epilogue_inputs: As for `gemm`, on the product before it is scattered. `epilogue.group` is an
            element's group, and `epilogue.per_group(x)` marks an input with an entry for each.
        out, out_dtype, backend, device, stream, config, precision: As for `gemm`.

    With lists, `gather`, `scatter`, `bias`, `out` and epilogue inputs are lists too, with an entry for each group.
    For the last three, one array may stand for all.

    Returns:
        `out`; or else a new (T, N) array, or a list of new arrays.
    """
    fields, objects, stream = parse(locals())
    request = Request(*fields)
    return listed.call(request, objects, stream) if takes_lists(request) else dispatch(fields, objects, stream)
