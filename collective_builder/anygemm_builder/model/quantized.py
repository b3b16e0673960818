"""What a quantised matrix is made of, and where each part of it lies in its one block of memory.

Each matrix of a stack has these sections, in order. `quantized/tensor.hpp` reads them.

    header    a table of 16 f32, then the global scale
    codes     32-bit words. Rows are padded to 32 codes, and their number to a multiple of 16.
    scales    one for each row and each block along it; then the zeros and the offsets, if there are any
    places    for reordered columns only: where each is stored; then the column that each place holds

A GPU has each row's words together, and then each block's factors for all the rows. A CPU has panels of 16 rows, which
take turns word by word, and block by block.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from .dtypes import BF16, E4M3, E5M2, E8M0, F32, FP8, I8, U8, DType, as_dtype
from .shapes import Shape, ceil_div, round_up
from .target import Target
from .tensors import ArrayArgument, TensorSpec

PANEL = 16
WHOLE = 2**30
"""The side of a block that takes in a whole row, or a whole column. Every extent is less than this."""
HEADER_BYTES = 128


class Element(NamedTuple):
    """A kind of code."""

    name: str
    bits: int
    cpp: str
    """Its `Code` in `quantized/encoding.hpp`."""
    largest: float = 0
    """The largest magnitude that `quantize` gives a code."""
    table: tuple[float, ...] = ()
    dtype: DType | None = None
    """The plain type that has the same bits, if there is one."""

    @property
    def is_integer(self) -> bool:
        return "int" in self.name


_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NF4_VALUES = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip

INT4, UINT4 = Element("int4", 4, "kInt4", 7), Element("uint4", 4, "kUint4", 15)
INT8, UINT8 = Element("int8", 8, "kInt8", 127, dtype=I8), Element("uint8", 8, "kUint8", 255, dtype=U8)
FP8_E4M3, FP8_E5M2 = Element("e4m3fn", 8, "kE4m3", 448, dtype=E4M3), Element("e5m2", 8, "kE5m2", dtype=E5M2)
E2M1 = Element("e2m1", 4, "kTable", 6, (*_E2M1_VALUES, *(-each for each in _E2M1_VALUES)))
NF4 = Element("nf4", 4, "kTable", 1, _NF4_VALUES)
TABLE = Element("table", 4, "kTable")
"""Any 16 values. They are data, which only the header holds."""

ELEMENTS = {each.name: each for each in (INT4, UINT4, INT8, UINT8, FP8_E4M3, FP8_E5M2, E2M1, NF4)}


@dataclass(frozen=True)
class Encoding:
    """How codes become weights."""

    element: Element
    block: tuple[int, int]
    """The rows and the columns that share a scale."""
    scale: DType = F32
    zero: DType | None = None
    offset: DType | None = None
    has_global_scale: bool = False
    reordered: bool = False
    """Whether the columns are stored in another order than their own, so that each block's are together."""

    @property
    def planes(self) -> tuple[DType | None, ...]:
        """The types of the scales, the zeros and the offsets. None stands for those that it does not have."""
        return self.scale, self.zero, self.offset

    @property
    def has_scale_alone(self) -> bool:
        return not (self.zero or self.offset or self.has_global_scale or self.reordered)

    @property
    def bytes_a_weight(self) -> float:
        """The memory that one weight takes, with its share of the factors."""
        return self.element.bits / 8 + sum(each.size for each in self.planes if each) / self.block[1]

    def __str__(self) -> str:
        rows, cols = ("all" if side == WHOLE else side for side in self.block)
        blocks = "rows" if self.block == (1, WHOLE) else f"blocks of {cols if rows == 1 else f'{rows}x{cols}'}"
        extras = {"zeros": self.zero, "offsets": self.offset, "a global scale": self.has_global_scale}
        parts = [f"{self.scale} scales", *(name for name, given in extras.items() if given)]
        return f"{self.element.name} in {'reordered ' * self.reordered}{blocks} with {' and '.join(parts)}"


FORMATS = {
    "int8": Encoding(INT8, (1, WHOLE)),
    "int4": Encoding(INT4, (1, 128)),
    "nf4": Encoding(NF4, (1, 64)),
    "e4m3fn": Encoding(FP8_E4M3, (1, WHOLE)),
    "mxfp4": Encoding(E2M1, (1, 32), E8M0),
    "mxfp8": Encoding(FP8_E4M3, (1, 32), E8M0),
    "nvfp4": Encoding(E2M1, (1, 16), E4M3, has_global_scale=True),
}
"""What `quantize` can make, each with its default block."""


class Sections(NamedTuple):
    """Where each section starts in a matrix's bytes, and where the last ends."""

    codes: int
    scales: int
    zeros: int
    offsets: int
    places: int
    order: int
    end: int


@dataclass(frozen=True)
class Storage:
    """The layout of a quantised matrix, or of a stack of them."""

    encoding: Encoding
    shape: Shape
    in_panels: bool

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, PANEL)

    @property
    def padded_cols(self) -> int:
        return round_up(self.cols, 32)

    @property
    def words(self) -> int:
        """How many 32-bit words of codes one row has."""
        return self.padded_cols * self.encoding.element.bits // 32

    @property
    def blocks(self) -> int:
        """How many blocks one row has."""
        return ceil_div(self.cols, self.encoding.block[1])

    @cached_property
    def sections(self) -> Sections:
        planes = (self.padded_rows * self.blocks * each.size if each else 0 for each in self.encoding.planes)
        indices = 4 * self.cols * self.encoding.reordered
        sizes = HEADER_BYTES, 4 * self.padded_rows * self.words, *planes, indices, indices
        return Sections(*accumulate(round_up(size, 128) for size in sizes))

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-2]) * self.sections.end

    def for_target(self, target: Target) -> "Storage":
        """The layout that the target's kernels read fastest. It takes as many bytes."""
        return replace(self, in_panels=target.vector_bytes > 0)


@dataclass(frozen=True)
class QuantizedSpec:
    """A quantised array without its contents. It is the same on every device."""

    encoding: Encoding
    shape: Shape
    """The shape of what is stored."""
    turned: bool
    """Whether the caller has the transpose of what is stored."""

    @property
    def storage(self) -> Storage:
        return Storage(self.encoding, self.shape, in_panels=False)

    def to_plain(self) -> list[Any]:
        """The spec as a list of plain values, which is its form in a pickled plan."""
        element, block, *planes, has_global_scale, reordered = vars(self.encoding).values()
        names = [each and each.name for each in planes]
        return [element.name, block, names, has_global_scale, reordered, self.shape, self.turned]

    @staticmethod
    def from_plain(plain: list[Any]) -> "QuantizedSpec":
        element, block, names, has_global_scale, reordered, shape, turned = plain
        scale, zero, offset = (E8M0 if name == E8M0.name else name and as_dtype(name) for name in names)
        encoding = Encoding(
            ELEMENTS.get(element, TABLE), tuple(block), scale, zero, offset, has_global_scale, reordered
        )
        return QuantizedSpec(encoding, tuple(shape), turned)

    def __str__(self) -> str:
        return f"{'the transpose of ' * self.turned}{self.encoding}, of shape {self.shape}"


@dataclass(frozen=True, kw_only=True)
class QuantizedArgument(ArrayArgument):
    """A quantised array in a call. Its `spec` is that of its bytes, until `as_matrices` gives it its own shape."""

    storage: Storage
    turned: bool
    """Whether the caller has the transpose of what is stored."""

    def as_matrices(self, dtype: DType) -> "QuantizedArgument":
        """The argument as an array of `dtype`, with the shape that the caller sees.

        Its batch strides, counted in elements, are the bytes from one matrix to the next. The last two strides are 0.
        """
        *batch, rows, cols = self.storage.shape
        strides = [self.storage.sections.end * math.prod(batch[axis + 1 :]) * dtype.size for axis in range(len(batch))]
        shape = (*batch, cols, rows) if self.turned else self.storage.shape
        return replace(self, spec=TensorSpec(shape, dtype, byte_strides=(*strides, 0, 0)))


def type_beside(plain: DType) -> DType:
    """The type that weights are multiplied as: that of the plain operand if it is a float of 16 bits or more."""
    return plain if plain.is_inexact and plain not in FP8 else BF16


def as_multiplied(a: ArrayArgument, b: ArrayArgument) -> tuple[ArrayArgument, ArrayArgument]:
    """Gives each quantised operand its own shape, and the type that it is multiplied as.

    That is the other operand's type if that is a plain float of 16 bits or more, and otherwise bf16.
    """

    def beside(own: ArrayArgument, other: ArrayArgument) -> ArrayArgument:
        if not isinstance(own, QuantizedArgument):
            return own
        return own.as_matrices(BF16 if isinstance(other, QuantizedArgument) else type_beside(other.spec.dtype))

    return beside(a, b), beside(b, a)
