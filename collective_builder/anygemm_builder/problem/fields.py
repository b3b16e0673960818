"""A kernel's parameters. One list of fields gives the C++ struct, its bytes, and the slots that a call patches."""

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
    name: str
    cpp_type: str
    data: bytes
    alignment: int = 8
    slots: tuple[Slot, ...] = ()
    """Their offsets count from the field's first byte."""


def words(*values: int) -> bytes:
    return struct.pack(f"={len(values)}q", *values)


def laid_out(fields: Sequence[Field]) -> tuple[bytes, tuple[Slot, ...]]:
    data = bytearray()
    slots: list[Slot] = []
    for field in fields:
        slots += (replace(slot, offset=len(data) + slot.offset) for slot in field.slots)
        data += field.data.ljust(round_up(len(field.data), field.alignment), b"\0")
    return bytes(data), tuple(slots)


def composite(name: str, template: str, members: Sequence[Field], *options: object, tail: bytes = b"") -> Field:
    """A `template<the members' types, options>` that holds those members in order, and then `tail`."""
    arguments = [member.cpp_type for member in members]
    arguments += (str(each).lower() if isinstance(each, bool) else str(each) for each in options)
    data, slots = laid_out(members)
    return Field(name, f"{template}<{', '.join(arguments)}>", data + tail, slots=slots)
