"""How the CPU shape of `universal` cuts a result into tiles. Their sides are run-time values, up to a capacity."""

import math
from collections.abc import Iterable

from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

Sides = tuple[int, int]

_SUMS_BYTES = 9 * 2**18
"""The most that a tile's accumulators take."""


def strip_width(block: Sides, column_bytes: int, target: Target) -> int:
    """The columns of a slab of B that stay in the second-level cache, with room beside them for the next slab."""
    return max(1, round(target.cache_bytes * 3 / 8 / column_bytes / block[1])) * block[1]


def oblong_capacity(block: Sides, problem: Problem, widening: int = 1) -> Sides:
    """The square that `_SUMS_BYTES` allows, made `widening` times lower and as many times wider."""
    side = math.isqrt(_SUMS_BYTES // problem.accumulator.size)
    return round_up(side // widening, block[0]), round_up(side * widening, block[1])


def strip_capacity(block: Sides, strip: int, problem: Problem) -> Sides:
    """A tile that is one strip wide and as tall as fits, so that B is packed once for many rows."""
    cols = min(strip, oblong_capacity(block, problem)[1])
    return round_up(min(2048, _SUMS_BYTES // problem.accumulator.size // cols), block[0]), cols


def even_tiles(problem: Problem, block: Sides, capacity: Sides, cores: int) -> Iterable[Sides]:
    """Tiles that cut the result into equal parts, in a number that keeps all the cores busy."""
    if problem.is_ragged:  # no size is even for all groups, so these just halve the longer side in turn
        tiles = [capacity]
        for _ in range(5):
            rows, cols = tiles[-1]
            rows, cols = (rows // 2, cols) if rows > cols else (rows, cols // 2)
            tiles.append((round_up(max(1, rows), block[0]), round_up(max(1, cols), block[1])))
        return tiles
    down, across = ceil_div(problem.m, capacity[0]), ceil_div(problem.n, capacity[1])
    share = max(1, cores // problem.count)
    rounds = ceil_div(down * across, share)
    grids = {(down, across)}
    for count in (rounds * share, (rounds + 1) * share):
        square = round(math.sqrt(count * problem.m / problem.n))
        for rows in {down, down + 1, square - 1, square, square + 1, 1 << square.bit_length(), count // across}:
            if rows >= down:
                grids.add((rows, max(across, count // rows)))
    return {
        (round_up(ceil_div(problem.m, rows), block[0]), round_up(ceil_div(problem.n, cols), block[1]))
        for rows, cols in grids
    }


def square_tiles(problem: Problem, capacity: Sides, cores: int) -> Iterable[Sides]:
    """Tiles for one triangle of a symmetric result. Two of those on the diagonal are about one core's work."""
    fewest = ceil_div(problem.m, min(capacity) // 16 * 16)
    filling = math.isqrt(2 * max(1, cores // problem.count))
    counts = {max(fewest, each) for each in (fewest, fewest + 1, filling, filling + 1, 2 * filling)}
    return [(side, side) for side in {round_up(ceil_div(problem.m, count), 16) for count in counts}]
