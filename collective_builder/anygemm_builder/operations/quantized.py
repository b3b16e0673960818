"""Two ways in which a product of quantised operands is posed as a simpler one."""

from dataclasses import replace

from anygemm_builder.model.dtypes import E8M0, I8
from anygemm_builder.model.quantized import WHOLE, QuantizedArgument
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.problem.fields import Slot
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.quantized import Reordered
from anygemm_builder.problem.workspace import Workspace

_LONGEST_INT8_SUM = 2**17 - 1
"""So many products of two int8 cannot overflow an int32."""


def with_scales_apart(a: ArrayArgument, b: ArrayArgument) -> list[tuple[ArrayArgument, ArrayArgument]] | None:
    """The codes and the scales of `a` and of `b` as plain arrays, if the scales can wait for the epilogue.

    They can if each row of `a` and each column of `b` has one. Every device then uses its plain 8-bit atoms.
    """
    if not (isinstance(a, QuantizedArgument) and isinstance(b, QuantizedArgument)) or a.turned or not b.turned:
        return None
    for storage in (a.storage, b.storage):
        encoding = storage.encoding
        has_one_scale = encoding.has_scale_alone and encoding.block[1] == WHOLE and encoding.scale is not E8M0
        if storage.in_panels or not has_one_scale or not storage.cols:
            return None
    types = [each.storage.encoding.element.dtype for each in (a, b)]
    are_fp8 = all(each and each.is_inexact for each in types)
    are_int8 = types == [I8, I8] and a.storage.cols <= _LONGEST_INT8_SUM
    return [_apart(a), _apart(b)] if are_fp8 or are_int8 else None


def _apart(array: QuantizedArgument) -> tuple[ArrayArgument, ArrayArgument]:
    storage, encoding = array.storage, array.storage.encoding
    batch, batch_strides = storage.shape[:-2], array.strides(len(storage.shape))[:-2]

    def section(offset: int, dtype: object, cols: int, pitch: int) -> ArrayArgument:
        order = slice(None, None, -1 if array.turned else 1)
        shape, strides = [storage.rows, cols][order], [pitch, 1][order]
        spec = TensorSpec((*batch, *shape), dtype, byte_strides=(*batch_strides, *strides))
        return ArrayArgument(array.position, spec, offset=offset)

    codes = section(storage.sections.codes, encoding.element.dtype, storage.cols, storage.padded_cols)
    return codes, section(storage.sections.scales, encoding.scale, 1, encoding.scale.size)


def in_stored_order(problem: Problem) -> Problem:
    """If one operand is a single matrix with K reordered, a copy of the other is given that order too."""
    for name, other_name in (("b", "a"), ("a", "b")):
        codes, other = getattr(problem, name).codes, getattr(problem, other_name)
        if not (codes and codes.reordered and codes.row_major) or other.codes or any(codes.batch_strides):
            continue
        workspace = Workspace()
        source = Reordered(**vars(other.matrix), order=Slot(codes.argument, codes.storage.sections.order))
        copy = workspace.matrix(other.matrix, other.dtype, problem.batch, row_major=True)
        operands = {name: Operand(replace(codes, in_stored_order=True)), other_name: Operand(copy)}
        preparation = Copy("put K in the stored order", source, copy, problem.batch)
        return replace(problem, **operands, reserved=workspace.size, preparation=(preparation,))  # type: ignore[arg-type]
    return problem
