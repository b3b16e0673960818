"""The record that a traced operation leaves, and a walk over such records."""

from typing import Any


class Recorded:
    """An operation and its arguments. `detail` holds what is not traced, such as a constant's value or a type."""

    __slots__ = ("args", "detail", "op")
    op: str
    args: tuple["Recorded", ...]
    detail: Any


def in_order(outputs: tuple[Recorded, ...]) -> list[Recorded]:
    """Lists every operation that the outputs depend on, each once and after its own arguments."""
    ordered: dict[int, Recorded] = {}
    pending = [(output, False) for output in reversed(outputs)]
    while pending:
        operation, arguments_done = pending.pop()
        if arguments_done:
            ordered.setdefault(id(operation), operation)
        elif id(operation) not in ordered:
            pending.append((operation, True))
            pending.extend((arg, False) for arg in reversed(operation.args))
    return list(ordered.values())
