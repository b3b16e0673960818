"""`grouped_gemm`: many products of different sizes, given as lists or as one stack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anygemm.arrays.placement import DeviceLike
from anygemm.operations.fused import Epilogue, flag, parsed
from anygemm.operations.pairs import halves
from anygemm.planning.dispatch import public_operation
from anygemm.planning.request import Parsed
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentTypeError

from .listed import GroupedLists, PairedLists
from .stacked import Grouped, PairedGrouped, rows_and_cols, unmarked


@public_operation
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
    batch_invariant: bool = False,
) -> Parsed:
    """Computes `out[scatter] = epilogue(a[gather] @ b + bias)` for many products in one kernel.

    Args:
        a, b: Two lists of matrices of any sizes. Or, with `offsets`, one (T, K) and one (G, K, N) array, which
            may be `Quantized`. `b` may be a `Pair`, and then `bias` too.
        offsets: For each of the G groups, the row of the product where it ends.
        gather: The row of `a` for each row of the product.
        scatter: The row of `out` for each row of the product, or a tuple (rows, cols) as for `numpy.ix_`.
            In both, -1 skips a row.
        accumulate: Whether to add to `out`, so that several results may land on one element.
        deterministic: Whether those additions must give the same bits on every run.
        bias: (N,), or (G, N) for one a group.
        epilogue, epilogue_inputs: As for `gemm`, on the product before it is scattered. `epilogue.group` is an
            element's group, and `epilogue.per_group(x)` marks an input with an entry for each.
        out, out_dtype, backend, device, stream, config, precision, batch_invariant: As for `gemm`.

    With lists, `gather`, `scatter`, `bias`, `out` and epilogue inputs are lists too, with an entry for each group.
    For the last three, one array may stand for all.

    Returns:
        `out`; or else a new (T, N) array, or a list of new arrays.
    """
    form: type[Grouped] = GroupedLists if offsets is None else Grouped
    (b, second), seconds = halves(b), []
    if second is not None:
        form = PairedLists if form.lists else PairedGrouped
        bias, second_bias = halves(bias)
        seconds = [second, second_bias]
    if form.lists and not (isinstance(a, list | tuple) and isinstance(b, list | tuple)):
        raise ArgumentTypeError(
            "without offsets, a and b must be lists of matrices; for one (T, K) and one (G, K, N) array, pass offsets, "
            "and for a batch of one size, use gemm"
        )
    operation = form(
        flag("accumulate", accumulate), flag("deterministic", deterministic), flag("batch_invariant", batch_invariant)
    )
    own = (a, b, offsets, gather, *rows_and_cols(scatter, form.lists), bias, *seconds)
    fusion, settings = (epilogue, epilogue_inputs, out, out_dtype), (backend, device, config, precision)
    fields, objects, stream = parsed(operation, own, lambda: "(rows, N)", fusion, settings, stream)
    objects, marked = unmarked(objects)
    return (replace(operation, per_group=marked), *fields[1:]), objects, stream
