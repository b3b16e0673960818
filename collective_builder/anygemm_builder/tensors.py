"""Arrays as the caller sees them (`TensorSpec`), and as a kernel does (`Matrix`)."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from .dtypes import DType, as_dtype
from .errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError
from .params import Field, Slot, composite, words

WORKSPACE = -1
"""In place of an argument's position: the call's scratch memory."""
TABLES = -2
"""The same for the tables that a schedule brings with it."""

MAX_ALIGNMENT = 16
"""No kernel gains from more, in bytes."""


def _integers(values: Iterable[int] | int, argument: str) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in (values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise ArgumentTypeError(f"{argument} must be a sequence of integers, not {values!r}") from None


def dense_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """An array without its contents. `byte_strides` defaults to row-major, and is 0 on an axis of one element."""

    shape: tuple[int, ...]
    dtype: DType
    byte_strides: tuple[int, ...]

    def __init__(self, shape: Iterable[int] | int, dtype: object, *, byte_strides: Iterable[int] | None = None) -> None:
        extents, element = _integers(shape, "shape"), as_dtype(dtype)
        if any(not 0 <= extent < 2**63 for extent in extents):
            raise ShapeError(f"shape {extents} has an extent outside 0 to 2**63 - 1")
        given = (
            dense_strides(extents, element.size) if byte_strides is None else _integers(byte_strides, "byte_strides")
        )
        if len(given) != len(extents):
            raise ShapeError(f"byte_strides {given} needs one entry for each axis of shape {extents}")
        strides = tuple(
            stride if extent > 1 and all(extents) else 0 for extent, stride in zip(extents, given, strict=True)
        )
        if any(stride % element.size for stride in strides):
            raise ArgumentError(
                f"byte_strides {given} must be multiples of {element}'s {element.size} bytes; "
                "were they counted in elements?"
            )
        if max(map(abs, strides), default=0) >= 2**63:
            raise OutOfMemoryError(
                f"an array of shape {extents} would span more than 2**63 bytes; compute it in blocks"
            )
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "dtype", element)
        object.__setattr__(self, "byte_strides", strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape} and byte strides {self.byte_strides}"


@dataclass(frozen=True)
class ArrayArgument:
    """An array in a call: where it is among the arguments, and how far its address is aligned."""

    position: int
    spec: TensorSpec
    alignment: int = MAX_ALIGNMENT

    def strides(self, rank: int) -> list[int]:
        """In elements, when it is broadcast to so many axes."""
        spec = self.spec
        return [0] * (rank - len(spec.shape)) + [stride // spec.dtype.size for stride in spec.byte_strides]


@dataclass(frozen=True)
class ScalarArgument:
    """A number in a call. Its value is given at launch, so a kernel knows only its Python type."""

    position: int
    kind: type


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
