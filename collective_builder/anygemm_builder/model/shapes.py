"""Arithmetic on shapes: broadcasting as NumPy does, merging axes, and rounding extents."""

from collections.abc import Iterable
from itertools import zip_longest

from .errors import ShapeError

Shape = tuple[int, ...]
Strided = tuple[int, list[int]]
"""An axis that several arrays share: its extent, and each array's stride."""


def broadcast(first: Shape, second: Shape) -> Shape | None:
    """The shape that both broadcast to, or None if they do not."""
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def check_broadcasts(name: str, shape: Shape, result: Shape) -> None:
    if broadcast(shape, result) != result:
        one_for_each_row = shape == result[-2:-1]
        hint = "for one value a row, pass it as x[:, None]" if one_for_each_row else "axes are matched from the right"
        raise ShapeError(f"{name} has shape {shape}, which does not broadcast to the result's {result}; {hint}")


def merged(axes: Iterable[Strided]) -> list[Strided]:
    """Drops the axes of one element, and joins neighbours that every array steps through as if they were one."""
    result: list[Strided] = []
    for extent, strides in axes:
        if extent == 1:
            continue
        if result and result[-1][1] == [stride * extent for stride in strides]:
            extent *= result.pop()[0]
        result.append((extent, strides))
    return result


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two_up_to(limit: int) -> int:
    """The largest power of two that is at most `limit`, or 1 if there is none."""
    return 1 << (max(1, limit).bit_length() - 1)


def power_of_two_from(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(0, least - 1).bit_length()
