"""A batch of strided matrices, as a kernel sees an array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.tensors import MAX_ALIGNMENT, ArrayArgument

from .fields import Field, Slot, instance, rows_among, words

WORKSPACE = -1
"""The value of `Matrix.argument` or `Slot.argument` that means the call's scratch memory."""

TABLES = -2
"""The value that means the constant tables which a schedule brings with it."""

KEPT = -3
"""The value that means the memory in which a constant B keeps what has been derived from it."""


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in one argument, or in the workspace. Strides are in elements."""

    argument: int
    """The position of its array among the call's arguments; or `WORKSPACE`, `TABLES` or `KEPT`."""
    dtype: DType
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT
    offset: int = 0
    """The bytes from the argument's address to the first element."""
    slice_stride: int = 0
    """The distance between the partial sums of a split K."""

    header: ClassVar[str] = ""
    """What a kernel must include for its tensor, beside the usual headers."""
    irregularity: ClassVar[str | None] = None
    """Why address arithmetic on the strides would not find the elements. None for a plain matrix."""

    def transposed(self) -> "Matrix":
        return replace(self, rows=self.cols, cols=self.rows, row_stride=self.col_stride, col_stride=self.row_stride)

    @property
    def row_major(self) -> bool:
        """Whether walking along a row is the friendlier way through memory."""
        if not (self.row_stride and self.col_stride):
            return self.rows == 1 or (self.cols > 1 and not self.row_stride)
        return abs(self.col_stride) <= abs(self.row_stride)

    def lines(self, along_rows: bool) -> "Matrix":
        """This matrix, turned so that the lines that a kernel reads are its rows."""
        return self if along_rows else self.transposed()

    @property
    def access(self) -> int:
        """How many elements of any row one aligned access can move; 0 if they are not adjacent."""
        if self.col_stride != 1 and self.cols > 1:
            return 0
        size = self.dtype.size
        strides = (self.row_stride, self.slice_stride, *self.batch_strides)
        return max(1, math.gcd(self.alignment, *(stride * size for stride in strides)) // size)

    @property
    def line_alignment(self) -> int:
        """The power of two, up to 128 bytes, that divides the distance between its lines."""
        return math.gcd(128, max(abs(self.row_stride), abs(self.col_stride)) * self.dtype.size)

    def copies(self, batch: Sequence[int]) -> int:
        """How many distinct matrices the batch holds."""
        return math.prod(extent for extent, stride in zip(batch, self.batch_strides, strict=True) if stride)

    def footprint(self, batch: Sequence[int]) -> int:
        """The bytes of the elements of all the distinct matrices in the batch."""
        return self.copies(batch) * self.rows * self.cols * self.dtype.size

    def compiled_access(self, widest: int) -> int:
        """The access that a kernel is compiled for: `widest`, 1 or 0. Having only three keeps the kernels few."""
        return widest if self.access >= widest else min(self.access, 1)

    def field(self, name: str, widest: int = 1) -> Field:
        """A C++ tensor whose lines are the rows, accessed `widest` elements at a time if it is aligned for that."""
        values = 0, self.row_stride, self.col_stride, self.rows, self.cols, self.slice_stride, *self.batch_strides
        cpp_type = instance("Tensor", self.dtype.cpp, self.compiled_access(widest), len(self.batch_strides))
        return Field(
            name, cpp_type, words(*values), slots=(Slot(self.argument, self.offset),), rows_at=rows_among(*values)
        )


def matrix_of(array: ArrayArgument) -> Matrix:
    """An array of two axes, as a batch of one matrix."""
    (rows, cols), (row_stride, col_stride) = array.spec.shape, array.strides(2)
    layout = rows, cols, row_stride, col_stride, (0,)
    return Matrix(array.position, array.spec.dtype, *layout, array.alignment, array.offset)
