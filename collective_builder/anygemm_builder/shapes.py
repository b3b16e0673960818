"""Broadcasting, as NumPy does it."""

from itertools import zip_longest

from .errors import ShapeError

Shape = tuple[int, ...]


def broadcast(first: Shape, second: Shape) -> Shape | None:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def check_broadcasts(name: str, shape: Shape, result: Shape) -> None:
    if broadcast(shape, result) != result:
        hint = (
            "for one value a row, pass it as x[:, None]"
            if shape == result[-2:-1]
            else "axes are matched from the right"
        )
        raise ShapeError(f"{name} has shape {shape}, which does not broadcast to the result's {result}; {hint}")
