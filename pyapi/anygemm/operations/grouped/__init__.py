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

    It has two forms. In the stacked form, `offsets` cuts the rows of one `a` into groups, and each group is multiplied
    by its own matrix of `b`. In the list form, `a` and `b` are lists with a matrix for each group. So are `gather`,
    `scatter`, `bias`, `out` and the epilogue's inputs, though for the last three, one array may serve every group.

    Args:
        a, b: Two lists of matrices of any sizes. Or, with `offsets`, a (T, K) array and a (G, K, N) array.
            `b` may be `Quantized`. It may be a `Pair`, and then so may `bias`.
        offsets: For each of the G groups, the row of the product where it ends.
        gather: The row of `a` for each row of the product. -1 skips a row.
        scatter: The row of `out` for each row of the product, or a tuple (rows, cols) as for `numpy.ix_`.
            -1 skips a row.
        accumulate: Whether to add to `out`, so that several results may land on one element.
        deterministic: Whether those additions must give the same bits on every run.
        bias: An (N,) array for all groups, or a (G, N) array with a row for each.
        epilogue, epilogue_inputs: As for `gemm`, on the product before it is scattered. `epilogue.group` is an
            element's group, and `epilogue.per_group(x)` marks an input with an entry for each.
        out, out_dtype, backend, device, stream, config, precision, batch_invariant: As for `gemm`.

    Returns:
        `out`; or else a new (T, N) array, or a list of new arrays.

    Example:
        >>> tokens = np.ones((3, 2), np.float32)
        >>> experts = np.float32([[[1, 0], [0, 1]], [[5, 0], [0, 5]]])
        >>> ag.grouped_gemm(tokens, experts, offsets=np.int32([2, 3]))  # rows 0 and 1 go to the first expert
        array([[1., 1.],
               [1., 1.],
               [5., 5.]], dtype=float32)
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
