"""How an operand, an output or a tiling describes itself to a kernel: as one field of its parameters."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import round_up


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
    """One member of the C++ `Params` struct, with its bytes."""

    name: str
    cpp_type: str
    data: bytes
    alignment: int = 8
    slots: tuple[Slot, ...] = ()
    """Their offsets count from the field's first byte."""


def words(*values: int) -> bytes:
    """The values as consecutive 64-bit integers."""
    return struct.pack(f"={len(values)}q", *values)


def laid_out(fields: Sequence[Field]) -> tuple[bytes, tuple[Slot, ...]]:
    """The fields' bytes end to end, and their slots with offsets counted from the start."""
    data = bytearray()
    slots: list[Slot] = []
    for field in fields:
        slots += (replace(slot, offset=len(data) + slot.offset) for slot in field.slots)
        data += field.data.ljust(round_up(len(field.data), field.alignment), b"\0")
    return bytes(data), tuple(slots)


def composite(name: str, template: str, members: Sequence[Field], *options: object, tail: bytes = b"") -> Field:
    """A field that holds the members in order, and then `tail`. Its type is `template<member types, options>`."""
    data, slots = laid_out(members)
    return Field(name, instance(template, *(member.cpp_type for member in members), *options), data + tail, slots=slots)


def instance(template: str, *arguments: object) -> str:
    """The C++ for a template with these arguments."""
    spelled = [str(each).lower() if isinstance(each, bool) else str(each) for each in arguments]
    return f"{template}<{', '.join(spelled)}>"
