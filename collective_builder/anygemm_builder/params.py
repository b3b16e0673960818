"""A kernel's parameters. One list of fields gives the C++ struct, its bytes, and the slots that a call patches."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .dtypes import DType
from .problem import Scalar
from .tensors import Matrix


@dataclass(frozen=True)
class Slot:
    """A place in the parameters that receives an argument's address, or its value if `scalar` is set."""

    argument: int
    shift: int = 0
    scalar: DType | None = None
    recipe: bytes = b""
    """If given, the back end's `prepare` builds the slot's contents from this and the address."""
    offset: int = 0


@dataclass(frozen=True)
class Field:
    name: str
    cpp_type: str
    data: bytes
    alignment: int = 8
    slot: Slot | None = None
    """It starts at the field's first byte."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def words(*values: int) -> bytes:
    return struct.pack(f"={len(values)}q", *values)


def scalar_field(name: str, scalar: Scalar) -> Field:
    size = scalar.dtype.size
    return Field(name, scalar.dtype.cpp, bytes(size), size, Slot(scalar.argument, scalar=scalar.dtype))


def tensor_field(name: str, matrix: Matrix, widest: int) -> Field:
    """A `Tensor` whose lines are the matrix's rows, accessed `widest` elements at a time if it is aligned for that.

    Alignments in between are not told apart, so that there are fewer kernels to compile.
    """
    access = widest if matrix.access >= widest else min(matrix.access, 1)
    data = words(0, matrix.row_stride, matrix.col_stride, matrix.slice_stride, *matrix.batch_strides)
    cpp_type = f"Tensor<{matrix.dtype.cpp}, {access}, {len(matrix.batch_strides)}>"
    return Field(name, cpp_type, data, slot=Slot(matrix.argument, matrix.offset))


def operand_field(name: str, matrix: Matrix, along_k: bool, widest: int) -> Field:
    field = tensor_field(name, matrix.lines(along_k), widest)
    return replace(field, cpp_type=f"StridedOperand<{field.cpp_type}, {str(along_k).lower()}>")


class Params:
    """Fields laid out as a C++ compiler would."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = sorted(fields, key=lambda field: -field.alignment)
        data = bytearray()
        slots = []
        for field in self.fields:
            if field.slot:
                slots.append(replace(field.slot, offset=len(data)))
            data += field.data.ljust(round_up(len(field.data), field.alignment), b"\0")
        self.data = bytes(data.ljust(round_up(len(data), self.fields[0].alignment), b"\0"))
        self.slots = tuple(slots)

    def declaration(self) -> str:
        members = "".join(f"  {field.cpp_type} {field.name};\n" for field in self.fields)
        return f"struct Params {{\n{members}}};\nstatic_assert(sizeof(Params) == {len(self.data)});"
