"""How an operand, an output or a tiling describes itself to a kernel: as one field of its parameters."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import round_up


class Rows(int):
    """An open M: the most rows that a launch may be given. Each call patches in its own number of rows.

    A field that holds this value says where, in `rows_at`. Arithmetic on it gives a plain number, such as a count of
    tiles, which is not patched. So such a number must also be right for a slightly smaller M.
    """


def rows_among(*values: int) -> tuple[int, ...]:
    """Takes the values as consecutive 64-bit words, and returns the byte offsets of those that are an open M."""
    return tuple([8 * index for index, value in enumerate(values) if type(value) is Rows])


@dataclass(frozen=True)
class Slot:
    """A place in the parameters that receives an argument's address, or its value if `scalar` is set."""

    argument: int
    shift: int = 0
    """The bytes that are added to the argument's address."""
    scalar: DType | None = None
    recipe: bytes = b""
    """If given, the back end's `prepare` builds the slot's contents from this and the address."""
    offset: int = 0
    """Where the slot is, in bytes from the start of its field or of the parameters."""
    rows_at: tuple[int, ...] = ()
    """Where the recipe holds an open M."""

    def moved(self, distance: int) -> "Slot":
        return Slot(self.argument, self.shift, self.scalar, self.recipe, self.offset + distance, self.rows_at)


@dataclass(frozen=True)
class Field:
    """One member of the C++ `Params` struct, with its bytes."""

    name: str
    cpp_type: str
    data: bytes
    alignment: int = 8
    slots: tuple[Slot, ...] = ()
    """The places in it that each call fills in. Their offsets count from the field's first byte."""
    rows_at: tuple[int, ...] = ()
    """Where its bytes hold an open M; see `Rows`."""


def words(*values: int) -> bytes:
    """The values as consecutive 64-bit integers."""
    return struct.pack(f"={len(values)}q", *values)


def laid_out(fields: Sequence[Field]) -> tuple[bytes, tuple[Slot, ...], tuple[int, ...]]:
    """The fields' bytes end to end, with their slots and their `rows_at` counted from the start."""
    data = b""
    slots: list[Slot] = []
    rows_at: list[int] = []
    for field in fields:
        slots += [slot.moved(len(data)) for slot in field.slots]
        rows_at += [len(data) + offset for offset in field.rows_at]
        data += field.data.ljust(round_up(len(field.data), field.alignment), b"\0")
    return data, tuple(slots), tuple(rows_at)


def joined(name: str, cpp_type: str, members: Sequence[Field], tail: bytes = b"") -> Field:
    """A field of this C++ type that holds the members in order, and then the bytes of `tail`."""
    data, slots, rows_at = laid_out(members)
    return Field(name, cpp_type, data + tail, slots=slots, rows_at=rows_at)


def composite(name: str, template: str, members: Sequence[Field], *options: object, tail: bytes = b"") -> Field:
    """A `joined` field whose C++ type is `template<member types, options>`."""
    return joined(name, instance(template, *(member.cpp_type for member in members), *options), members, tail)


def instance(template: str, *arguments: object) -> str:
    """The C++ for a template with these arguments."""
    spelled = [str(each).lower() if isinstance(each, bool) else str(each) for each in arguments]
    return f"{template}<{', '.join(spelled)}>"
