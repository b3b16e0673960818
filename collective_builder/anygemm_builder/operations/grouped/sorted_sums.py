"""How a GPU adds a wave of products to `out` in order: it sorts their rows by destination, then sums many at once.

`passes/row_index.hpp` describes the index that the passes share.
"""

import math
import struct
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from anygemm_builder.codegen.emitter import KernelParts, emit
from anygemm_builder.codegen.passes import group_size
from anygemm_builder.codegen.schedule import Launch
from anygemm_builder.model.shapes import ceil_div, power_of_two_from, power_of_two_up_to, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field, Slot, composite, instance, words
from anygemm_builder.problem.matrix import TABLES, WORKSPACE, Matrix
from anygemm_builder.problem.tiling import Cut, Tiling, divisor
from anygemm_builder.problem.workspace import Workspace

from .problem import PADDING, GroupedProblem, Listing, Stacked
from .tensors import Scatter
from .tilings import COLS, GROUP, ROW, ROWS, Integers

_DEPTH = 8
"""The rows that a work-item of the adding pass loads at once."""
_WAYS = (4, 8, 20)
"""How many runs one pass may merge. Each number is a kernel of its own."""
_MOST_ROWS = 2**30
"""The most rows in a wave, so that entries can be counted in 32 bits."""


def is_sorted_first(problem: GroupedProblem, target: Target) -> bool:
    """Whether these passes place a problem's products. `passes/place.hpp` takes all the others."""
    if target.vector_bytes or target.max_work_items < _DEPTH or problem.tangled:
        return False
    rows = problem.sizes[0].sum() if isinstance(problem, Listing) else problem.a.rows
    is_huge = problem.aliased and rows > _MOST_ROWS  # as there is then only one wave
    return problem.placement.atomic and not problem.placement.cols and not is_huge


def _fitting(items: int, bytes_each: int, target: Target) -> int:
    """The work-items of a group: `items`, or fewer if the target or its work-group memory allows no more."""
    return min(group_size(items, target), power_of_two_up_to(target.shared_bytes // bytes_each))


def _in_turns(rows: int, cols: int, tile: tuple[int, int]) -> Tiling:
    return Tiling((rows, cols, 1), (1,), Cut((*tile, 1)))


def _merges(count: int, length: int, target: Target) -> list[int]:
    """The ways of each pass that merges runs of `length` entries. More ways need fewer launches, but more searches."""
    steps_a_second = 12 * target.compute_units * target.clock_hz

    def seconds(passes: list[int]) -> float:
        return sum(3e-6 + count * (ways - 1) * count.bit_length() / steps_a_second for ways in passes)

    def with_most(ways: int) -> list[int]:
        passes, runs = [], ceil_div(count, length)
        while runs > 1:
            passes.append(min(each for each in _WAYS if each >= min(ways, runs)))
            runs = ceil_div(runs, passes[-1])
        return passes

    return min(map(with_most, _WAYS), key=seconds)


@dataclass(frozen=True)
class Wave:
    """The rows to add, as the C++ `StackedRows` or `ListedRows`."""

    rows: Field
    count: int


class SortedSums:
    """Writes the launches for each wave of one problem. The waves take turns at the room for the index."""

    source_bytes: ClassVar[int]
    """The size of the C++ `Source`."""

    def __init__(self, target: Target, workspace: Workspace, width: int, keying: Field, key_bits: int) -> None:
        """`width` is the most columns that an entry of the index stands for."""
        self.target, self.workspace = target, workspace
        self.width, self.keying, self.key_bits = width, keying, key_bits
        self.key_bytes = 4 if key_bits <= 32 else 8
        self.key_type = f"u{8 * self.key_bytes}"
        self._rooms: list[tuple[Slot, Slot]] = []

    @property
    def entry_bytes(self) -> int:
        """The workspace that an entry takes. A merge reads one copy of the index, and writes another."""
        return 2 * (self.key_bytes + self.source_bytes)

    def reserve(self, entries: int) -> None:
        """Sets room aside for the largest wave."""
        entries, reserve = round_up(entries, _DEPTH), self.workspace.reserve
        for _ in range(2):
            keys, sources = reserve(entries * self.key_bytes), reserve(entries * self.source_bytes)
            self._rooms.append((Slot(WORKSPACE, keys), Slot(WORKSPACE, sources, offset=8)))

    def launches(self, wave: Wave, products: Matrix, out: Matrix, placement: Scatter) -> list[Launch]:
        count, lanes = round_up(wave.count, _DEPTH), 16 // out.dtype.size
        index_type = instance("RowIndex", self.key_type, f"{wave.rows.cpp_type}::Source")

        def index(name: str, turn: int) -> Field:
            return Field(name, index_type, words(0, 0, count), slots=self._rooms[turn % 2])

        fields = [wave.rows, self.keying, placement.output_field("out0", out, lanes)]
        sort = self._sort(count, [*fields, index("index", 0)])
        passes, length, turn = [("sort the rows by destination", sort)], sort.tiling.cut.tile[0], 0
        for turn, ways in enumerate(_merges(count, length, self.target), 1):
            merge = self._merge(count, length, ways, [index("runs", turn - 1), index("index", turn)])
            passes.append(("merge the sorted rows", merge))
            length *= ways
        add = self._add(count, lanes, [*fields, index("index", turn), products.field("source", lanes)])
        return [emit(purpose, None, parts) for purpose, parts in (*passes, ("add the products in order", add))]

    def _sort(self, count: int, fields: list[Field]) -> KernelParts:
        each = 7  # odd, so that neighbouring work-items read different banks
        bytes_each = each * (self.key_bytes + 2) + 40
        items = _fitting(512, bytes_each, self.target)
        return KernelParts(
            headers=["passes/sort_rows.hpp"],
            constants={"kEach": each},
            fields=[*fields, Field("key_bits", "i64", words(self.key_bits))],
            mainloop=instance("SortMainloop", "Config", self.key_type),
            tiling=_in_turns(count, 1, (items * each, 1)),
            items=items,
            shared_bytes=items * bytes_each + 16,
        )

    def _merge(self, count: int, length: int, ways: int, fields: list[Field]) -> KernelParts:
        items, longest_step = group_size(256, self.target), power_of_two_up_to(length)
        return KernelParts(
            headers=["passes/sort_rows.hpp"],
            constants={"kWays": ways},
            fields=[
                *fields,
                Field("length", "Divisor", divisor(length)),
                Field("longest_step", "i64", words(longest_step)),
            ],
            mainloop=instance("MergeMainloop", "Config", self.key_type),
            tiling=_in_turns(count, 1, (items, 1)),
            items=items,
        )

    def _add(self, count: int, lanes: int, fields: list[Field]) -> KernelParts:
        depth = _DEPTH if self.target.registers >= 128 else _DEPTH // 2
        bytes_each = 16 * depth + 16
        items = _fitting(256, bytes_each + 1, self.target)
        # A wide team reads whole cache lines, but a narrow one leaves more teams to load for a crowded destination.
        team = min(8, power_of_two_from(ceil_div(self.width, lanes)))
        # A span ends before its round does, so that its last sum usually ends in that round too.
        teams = items // team
        span = depth * (teams - teams // 8)
        return KernelParts(
            headers=["passes/add_rows.hpp"],
            constants={"kTeam": team, "kDepth": depth, "kGroupsPerUnit": 2},
            fields=fields,
            mainloop="AddMainloop<Config, Params>",
            tiling=_in_turns(count, self.width, (span, team * lanes)),
            items=items,
            shared_bytes=items * bytes_each + 32 * team,
        )


def _by_row(rows: int, pieces: int, width: int) -> tuple[Field, int]:
    """A C++ `KeysByRow`, and the bits that tell its keys from each other and from `kNowhere`."""
    piece_bits, width_bits = (pieces - 1).bit_length(), min(31, (width - 1).bit_length())
    key_bits = ((rows << piece_bits) + 1).bit_length()
    return Field("keying", "KeysByRow", struct.pack("=2i", piece_bits, width_bits)), key_bits


class StackedSums(SortedSums):
    source_bytes = 4

    def __init__(self, problem: Stacked, target: Target, workspace: Workspace) -> None:
        super().__init__(target, workspace, problem.n, *_by_row(problem.stored[0].rows, 1, problem.n))

    def wave(self, problem: Stacked) -> Wave:
        count = problem.end_row - problem.first_row
        tail = words(problem.batch[0], problem.first_row, count, problem.n)
        return Wave(composite("rows", "StackedRows", [problem.ends.field("")], tail=tail), count)


class ListedSums(SortedSums):
    """The sorted sums of the list form.

    Every entry gets as many work-items as the widest needs, so rows that are far wider than most are cut into pieces.
    """

    source_bytes = 16

    def __init__(self, problem: Listing, target: Target, workspace: Workspace) -> None:
        m, n, _ = problem.sizes
        widest, usual = int(n[m > 0].max()), np.average(n, weights=m * (n > 0))
        self.piece = max(PADDING, power_of_two_from(math.ceil(2 * usual)))
        if problem.shared_rows is None:
            keying = Field("keying", "KeysByAddress", words(0)), 64
        else:
            keying = _by_row(problem.shared_rows, ceil_div(widest, self.piece), self.piece)
        super().__init__(target, workspace, min(widest, self.piece), *keying)

    def pieces(self, cols: Integers) -> Integers:
        """How many entries a row of so many columns has."""
        return -(-cols // self.piece)

    def wave(self, bands: Integers) -> Wave:
        """The rows of one wave. `bands` has one tile for all of each group's rows in it."""
        pieces = self.pieces(bands[:, COLS])
        blocks = np.repeat(bands, pieces, axis=0)
        col = (np.arange(len(blocks)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * self.piece
        tops = np.stack([blocks[:, GROUP], blocks[:, ROW], col, np.minimum(blocks[:, COLS] - col, self.piece)], 1)
        ends = np.cumsum(blocks[:, ROWS])
        offsets = [self.workspace.table(each.astype(np.int32).tobytes()) for each in (tops, ends - blocks[:, ROWS])]
        slots = Slot(TABLES, offsets[0]), Slot(TABLES, offsets[1], offset=8)
        return Wave(Field("rows", "ListedRows", words(0, 0, len(blocks), ends[-1]), slots=slots), int(ends[-1]))
