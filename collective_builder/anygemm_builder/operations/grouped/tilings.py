"""The Python halves of the two schedulers for grouped products."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import OutOfMemoryError
from anygemm_builder.problem.fields import Field, Slot, composite, words
from anygemm_builder.problem.matrix import TABLES, Matrix
from anygemm_builder.problem.tiling import Tiling, divisor

Integers = np.ndarray[Any, np.dtype[np.int64]]
GROUP, ROW, COL, ROWS, COLS, K = range(6)
"""The columns of a list of tiles, as in `ListedTile`."""
_MOST_TILES = 2**23
"""The most tiles in a call of the list form. Sorting more would take gigabytes."""


@dataclass(frozen=True)
class RaggedTiling(Tiling):
    """The tiling of groups that differ in size. Its `shape` is that of a typical group."""

    number: int
    """The clusters in one slice of K. An estimate will do, as any number of work-groups gets through them all."""

    @property
    def clusters(self) -> int:
        return self.number * self.slices

    def constants(self) -> dict[str, int | DType]:
        return super().constants() | {"kSplitsK": self.slices > 1}


class Stack(NamedTuple):
    """The rows that one launch computes, and the real extents of the product."""

    ends: Matrix
    first_row: int
    end_row: int
    n: int
    k: int
    with_vacant: bool


@dataclass(frozen=True)
class StackedTiling(RaggedTiling):
    stack: Stack

    scheduler = "StackedScheduler"
    header = "schedulers/stacked.hpp"
    persistent = True

    def field(self) -> Field:
        stack, cut = self.stack, self.cut
        tail = words(self.batch[0], stack.first_row, stack.end_row, stack.n, stack.k)
        tail += words(*cut.tile[:2], self.grid[1], min(cut.band, 64), stack.with_vacant)
        tail += divisor(cut.tile[0] * cut.cluster[0]) + self.cut_of_k(stack.k)
        return composite("stacking", "Stacking", [stack.ends.field("")], tail=tail)

    def constants(self) -> dict[str, int | DType]:
        rows, height = self.stack.end_row, self.cut.tile[0] * self.cut.cluster[0]
        wide = max(rows + height, (rows // height + 64) * self.grid[1] * self.slices) >= 2**31
        return super().constants() | {"kWideTileIndex": wide, "Offset": self.stack.ends.dtype}


@dataclass(frozen=True)
class ListedTiling(RaggedTiling):
    offset: int
    """Where the list of tiles is among the schedule's tables."""
    listed: int
    """How many tiles that list holds. A helper pass may set `number` to something else."""
    longest_k: int

    scheduler = "ListedScheduler"
    header = "schedulers/listed.hpp"
    ragged_k = True

    def field(self) -> Field:
        data = words(0, self.listed * self.slices) + self.cut_of_k(self.longest_k)
        return Field("listing", "Listing", data, slots=(Slot(TABLES, self.offset),))


def cut_into_tiles(sizes: Integers, rows: int, cols: int) -> Integers:
    """A row for each tile, in the order of group, row and column."""
    m, n, k = sizes
    across = -(-n // cols)
    counts = -(-m // rows) * across
    if (total := counts.sum(dtype=float)) > _MOST_TILES:
        raise OutOfMemoryError(
            f"the lists' products have {total:,.0f} tiles of {rows} x {cols}, but the limit is {_MOST_TILES:,}; "
            "make several calls, or use the stacked form"
        )
    group = np.repeat(np.arange(len(m)), counts)
    down, along = np.divmod(np.arange(len(group)) - (np.cumsum(counts) - counts)[group], across[group])
    row, col = down * rows, along * cols
    return np.stack([group, row, col, np.minimum(rows, m[group] - row), np.minimum(cols, n[group] - col), k[group]], 1)
