"""Two matrices that take the place of `b`. One kernel reads both, so they must be laid out alike."""

from dataclasses import replace
from typing import TypeVar

from anygemm_builder.model.dtypes import DType, promote
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.quantized import QuantizedArgument, as_multiplied
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.workspace import Workspace

P = TypeVar("P", bound=Problem)


def multiplied_pair(
    a: ArrayArgument, b: ArrayArgument, second: ArrayArgument | None
) -> tuple[ArrayArgument, ArrayArgument, ArrayArgument | None]:
    """The operands as they are multiplied. `second` is the other half of a pair, if `b` is the first."""
    if second is None:
        return *as_multiplied(a, b), None
    (_, second), (a, b) = as_multiplied(a, second), as_multiplied(a, b)
    if b.spec.shape != second.spec.shape:
        raise ShapeError(
            f"the two halves of a Pair must have one shape, but have {b.spec.shape} and {second.spec.shape}"
        )
    kinds = [
        f"{each.storage.encoding}{', transposed' * each.turned}" if isinstance(each, QuantizedArgument) else "plain"
        for each in (b, second)
    ]
    layouts = [(each.storage, each.turned) if isinstance(each, QuantizedArgument) else None for each in (b, second)]
    if layouts[0] != layouts[1]:
        raise ArgumentTypeError(
            f"the halves of a Pair must be quantised alike and for one device, but are {kinds[0]} and {kinds[1]}"
        )
    return a, b, second


def common_type(b: ArrayArgument, second: ArrayArgument | None) -> DType:
    return promote(b.spec.dtype, second.spec.dtype) if second else b.spec.dtype


def with_one_layout(problem: P) -> P:
    """Gives both halves of a pair one layout. If their types or strides differ, both are copied first."""
    first, second = problem.b.matrix, problem.b.second
    if second is None:
        return problem
    alignment = min(first.alignment, second.alignment)
    first, second = (replace(each, alignment=alignment) for each in (first, second))
    if replace(second, argument=first.argument) == first:
        return replace(problem, b=Operand(first, second=second))

    workspace, dtype = Workspace(), promote(first.dtype, second.dtype)
    like = replace(first, batch_strides=tuple(map(any, zip(first.batch_strides, second.batch_strides, strict=True))))
    rooms = [workspace.matrix(like, dtype, problem.batch, first.row_major) for _ in range(2)]
    copies = (
        Copy("give a Pair one layout", source, room, problem.batch)
        for source, room in zip((first, second), rooms, strict=True)
    )
    b = Operand(rooms[0], second=rooms[1])
    return replace(problem, b=b, reserved=workspace.size, preparation=tuple(copies))
