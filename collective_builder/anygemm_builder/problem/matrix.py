"""A batch of strided matrices, as a kernel sees an array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.tensors import MAX_ALIGNMENT

from .fields import Field, Slot, composite, words

WORKSPACE = -1
"""In place of an argument's position: the call's scratch memory."""

TABLES = -2
"""The same for the tables that a schedule brings with it."""


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in one argument, or in the workspace. Strides are in elements."""

    argument: int
    dtype: DType
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT
    offset: int = 0
    """In bytes, from the argument's address."""
    slice_stride: int = 0
    """Between the partial sums of a split K."""

    irregularity: ClassVar[str | None] = None
    """Set by a kind whose strides only describe it, and do not lead to its elements: why not."""
    indirect: ClassVar[bool] = False
    """Whether it is an operand whose rows are looked up, so that it is only ever read along them."""

    @property
    def run(self) -> int:
        """How many elements of a row lie at even steps."""
        return max(1, self.cols)

    @property
    def row_words(self) -> int:
        """The 32-bit words that a loader keeps for each row that it has looked up."""
        return 2 * self.indirect

    @property
    def atomic(self) -> bool:
        """Whether it is an output that is added to atomically."""
        return False

    def description(self) -> dict[str, Any]:
        """The fields of a plain matrix that looks like this one."""
        return {field.name: getattr(self, field.name) for field in fields(Matrix)}

    @property
    def stored(self) -> "Matrix":
        """What a repack copies."""
        return self

    def over(self, copy: "Matrix") -> "Matrix":
        """The same operand, read from a copy of what is `stored`."""
        return copy

    def transposed(self) -> "Matrix":
        return replace(self, rows=self.cols, cols=self.rows, row_stride=self.col_stride, col_stride=self.row_stride)

    @property
    def row_major(self) -> bool:
        """Whether walking along a row is the friendlier way through memory."""
        if self.indirect:
            return True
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

    def copies(self, batch: Sequence[int]) -> int:
        """How many distinct matrices the batch holds."""
        return math.prod(extent for extent, stride in zip(batch, self.batch_strides, strict=True) if stride)

    def footprint(self, batch: Sequence[int]) -> int:
        return self.copies(batch) * self.rows * self.cols * self.dtype.size

    def compiled_access(self, widest: int) -> int:
        """Alignments under `widest` are not told apart, so that there are fewer kernels to compile."""
        return widest if self.access >= widest else min(self.access, 1)

    def field(self, name: str, widest: int = 1) -> Field:
        """A C++ tensor whose lines are the rows, accessed `widest` elements at a time if it is aligned for that."""
        data = words(0, self.row_stride, self.col_stride, self.rows, self.cols, self.slice_stride, *self.batch_strides)
        cpp_type = f"Tensor<{self.dtype.cpp}, {self.compiled_access(widest)}, {len(self.batch_strides)}>"
        return Field(name, cpp_type, data, slots=(Slot(self.argument, self.offset),))

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        return composite(name, "StridedOperand", [self.lines(along_k).field(name, widest)], along_k)
