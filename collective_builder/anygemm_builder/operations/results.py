"""The outputs of a fused call. Some are stored, and some are reductions, which have fewer axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygemm_builder.epilogue.reductions import Reducer
from anygemm_builder.model.dtypes import U8, DType
from anygemm_builder.model.errors import OutOfMemoryError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec, dense_strides
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.reductions import Reduction

Out = ArrayArgument | int
"""An output: the caller's array, or the position among the arguments of one that is yet to be allocated."""


def out_name(index: int, count: int) -> str:
    return f"out[{index}]" if count > 1 else "out"


def check_outputs(outs: Sequence[Out], shapes: Sequence[Shape]) -> None:
    for index, (out, shape) in enumerate(zip(outs, shapes, strict=True)):
        if math.prod(shape) >= 2**60:
            raise OutOfMemoryError(f"the result, of shape {shape}, is larger than any memory; compute it in blocks")
        if isinstance(out, ArrayArgument) and out.spec.shape != shape:
            raise ShapeError(
                f"{out_name(index, len(outs))} has shape {out.spec.shape}, but the result has shape {shape}"
            )


class Reduced(NamedTuple):
    """A reduction's arrays, with all the axes of the product."""

    rule: str
    dtype: DType
    destination: ArrayArgument
    positions: ArrayArgument
    """An array with no memory, whose strides mark the reduced axes; see `Reduction.positions`."""

    @staticmethod
    def of(reducer: Reducer, dtype: DType, result: ArrayArgument, shape: Shape) -> "Reduced":
        extents, strides = list(result.spec.shape), list(result.spec.byte_strides)
        for axis in reducer.axes:
            extents.insert(axis, 1)
            strides.insert(axis, 0)
        destination = replace(result, spec=TensorSpec(extents, result.spec.dtype, byte_strides=strides))
        # An empty axis must keep a stride, which tells that it is reduced.
        counted = [(extent or 2) if axis in reducer.axes else 1 for axis, extent in enumerate(shape)]
        positions = TensorSpec(counted, U8, byte_strides=dense_strides(counted, 1))
        return Reduced(reducer.rule, dtype, destination, ArrayArgument(WORKSPACE, positions))

    def seen(self, as_matrix: Callable[[ArrayArgument], Matrix]) -> Reduction:
        """The reduction as a kernel sees it, given a function that turns an array into matrices."""
        is_long = self.positions.spec.nbytes >= 2**31 - 2**20
        return Reduction(self.rule, self.dtype, as_matrix(self.destination), as_matrix(self.positions), is_long)


class Results(NamedTuple):
    arrays: list[ArrayArgument]
    """In the order in which the epilogue returns them."""
    stored: list[ArrayArgument]
    reduced: list[Reduced]

    @property
    def specs(self) -> list[TensorSpec]:
        return [each.spec for each in self.arrays]
