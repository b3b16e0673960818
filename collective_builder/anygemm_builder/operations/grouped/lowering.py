"""The launches of a grouped product.

Most take one. Where the order of writing matters, the products go to the workspace in waves. After each wave
the passes of `sorted_sums.py`, or else `passes/place.hpp`, take them to their destinations.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np

from anygemm_builder.codegen.emitter import KernelParts, emit
from anygemm_builder.codegen.passes import group_size
from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.dtypes import widened
from anygemm_builder.model.shapes import round_up
from anygemm_builder.model.target import Target
from anygemm_builder.operations.lowering import Lowering
from anygemm_builder.problem.fields import Slot
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.problem import Copy
from anygemm_builder.problem.tiling import Cut

from .problem import ORDERED, PADDING, GroupedProblem, Listing, Stacked
from .sorted_sums import ListedSums, SortedSums, StackedSums, Wave, is_sorted_first
from .tensors import Scatter, Writing
from .tilings import COL, COLS, GROUP, ROW, ROWS, Integers, K, RaggedTiling, cut_into_tiles

_WHOLE = 2**31 - 1
"""A tile side that covers everything."""
_STRIP_BYTES = 96
"""The work-group memory that `PlaceMainloop` needs for each team of eight work-items."""
_OWNERS = 6
"""The work-groups of `PlaceMainloop` on a GPU's compute unit. Each looks at every row, so all must run at once."""


def _wave_bytes(problem: GroupedProblem, target: Target) -> int:
    """The size of a wave. On a CPU it stays in the caches. If an output overlaps an input, there is only one wave."""
    size = 4 * target.cache_bytes * target.compute_units if target.kind == "cpu" else target.workspace_bytes // 4
    return 2**62 if problem.aliased else size


def _element_bytes(problem: GroupedProblem) -> int:
    return sum(each.dtype.size for each in problem.outputs)


def _in_two_steps(problem: GroupedProblem, lowering: Lowering) -> bool:
    """Whether the products go to the workspace first, and a second pass takes them to their destinations."""
    return problem.aliased or lowering.config.accumulation == ORDERED


def _multiply_into(products: list[Matrix], problem: GroupedProblem, lowering: Lowering) -> None:
    sink = problem.sink if problem.sink.reductions else Scatter()  # reductions are never scattered
    lowering.multiply(replace(problem.storing_to(products), sink=sink))


def _placement(problem: GroupedProblem) -> Scatter:
    """The sink of a pass that places products. It has no reductions, and each element has one owner."""
    given = problem.placement
    writing = Writing.OWNED_ADD if given.atomic else given.writing
    return Scatter(picks=given.picks, rows=given.rows, cols=given.cols, writing=writing)


def _add_sorted(
    products: list[Matrix], problem: GroupedProblem, sums: SortedSums, wave: Wave, lowering: Lowering
) -> None:
    for source, destination in zip(products, problem.stored, strict=True):
        lowering.launches += sums.launches(wave, source, destination, _placement(problem))


def _place(products: list[Matrix], problem: GroupedProblem, lowering: Lowering) -> None:
    """Adds a pass for each output, which takes its products from the workspace to their destinations."""
    target, placement, problem = lowering.target, _placement(problem), problem.unpaired()
    simd = target.vector_bytes > 0
    items, owners = (1, target.compute_units) if simd else (group_size(128, target), _OWNERS * target.compute_units)
    tiling = cast(RaggedTiling, problem.tiling(Cut((2**30, _WHOLE, 1))))
    for source, destination in zip(products, problem.stored, strict=True):
        dtype = source.dtype
        lanes = max(2, target.vector_bytes // widened(dtype).size) if simd else 16 // dtype.size
        run = 1 if simd else lanes
        parts = KernelParts(
            headers=["passes/place.hpp"],
            constants={"kLanes": lanes, "kGroupsPerUnit": _OWNERS},
            fields=[source.field("source", run)],
            mainloop="PlaceMainloop<Config>",
            tiling=replace(tiling, number=owners),
            items=items,
            shared_bytes=0 if simd else _STRIP_BYTES * max(1, items // 8),
            run=run,
            simd=simd,
        )
        copying = replace(
            problem, epilogue=Graph.converting(dtype, dtype), inputs=(), outputs=(destination,), sink=placement
        )
        lowering.launches.append(emit("place the products in order", copying, parts))


def _with_own_indices(problem: Stacked, lowering: Lowering) -> Stacked:
    """The problem on copies of its indices, which are still being read while `out` is written."""

    def own(indices: Matrix | None) -> Matrix | None:
        if indices is None:
            return None
        offset = lowering.workspace.reserve(indices.rows * indices.dtype.size)
        copy = Matrix(WORKSPACE, indices.dtype, indices.rows, indices.cols, 1, 1, (0,), offset=offset)
        source, destination = (replace(each, cols=1, col_stride=0).transposed() for each in (indices, copy))
        lowering.copy(Copy("copy indices that may overlap out", source, destination, (1,)))
        return copy

    given = problem.placement
    sink = replace(given, picks=own(given.picks), rows=own(given.rows), cols=own(given.cols))
    return replace(problem, ends=cast(Matrix, own(problem.ends)), sink=sink)


def lower_stacked(problem: Stacked, lowering: Lowering) -> None:
    problem = cast(Stacked, lowering.repack(problem))
    if not _in_two_steps(problem, lowering):
        lowering.multiply(problem)
        return
    if problem.aliased:
        problem = _with_own_indices(problem, lowering)
    single, target = problem.unpaired(), lowering.target  # the N of a Pair may count the columns of both halves
    total, pitch, tile_rows = problem.a.rows, round_up(single.n, PADDING), lowering.config.tile[0]
    sums = StackedSums(single, target, lowering.workspace) if is_sorted_first(problem, target) else None
    row_bytes = pitch * _element_bytes(problem) + (sums.entry_bytes if sums else 0)
    height = min(total, round_up(max(1, _wave_bytes(problem, target) // row_bytes), tile_rows))
    if sums:
        sums.reserve(height)
    rooms = {i: lowering.workspace.reserve(height * pitch * x.dtype.size) for i, x in enumerate(problem.stored)}
    for first in range(0, total, height):
        wave = replace(problem, first_row=first, end_row=min(total, first + height))
        products = [
            Matrix(WORKSPACE, x.dtype, total, single.n, pitch, 1, (0,), offset=rooms[i] - first * pitch * x.dtype.size)
            for i, x in enumerate(problem.stored)
        ]
        _multiply_into(products, wave, lowering)
        if sums:
            _add_sorted(products, wave, sums, sums.wave(wave.unpaired()), lowering)
        else:
            _place(products, wave, lowering)


def _balanced(tiles: Integers, tile_rows: int) -> Integers:
    """Sorts the tiles with the longest K first, so that work-groups which take turns get equal shares.

    A group's tiles stay together, in bands that are walked a column at a time, to share its operands in the cache.
    """
    return tiles[np.lexsort((tiles[:, COL], tiles[:, ROW] // (8 * tile_rows), tiles[:, GROUP], -tiles[:, K]))]


def _runs(keys: Integers) -> Iterator[slice]:
    """The stretches in which the key stays the same."""
    edges = [0, *(np.flatnonzero(np.diff(keys)) + 1).tolist(), len(keys)]
    return (slice(*pair) for pair in pairwise(edges))


def _waves(tiles: Integers, rows: Integers, row_bytes: Integers, wave_bytes: int) -> list[Integers]:
    """The tiles of each wave. The groups' rows are laid end to end, and a wave takes the next `wave_bytes` of them."""
    starts = np.cumsum(rows * row_bytes) - rows * row_bytes
    tops = starts[tiles[:, GROUP]] + tiles[:, ROW] * row_bytes[tiles[:, GROUP]]
    return [tiles[each] for each in _runs(tops // wave_bytes)]


def _bands(wave: Integers, problem: Listing) -> Integers:
    """One tile for all of each group's rows in a wave."""
    groups, firsts = np.unique(wave[:, GROUP], return_index=True)
    bands = wave[firsts]
    bands[:, ROWS] = np.maximum.reduceat(wave[:, ROW] + wave[:, ROWS], firsts) - bands[:, ROW]
    bands[:, COLS] = problem.sizes[1][groups]
    return bands


def lower_listed(problem: Listing, lowering: Lowering) -> None:
    def limited_to(tiles: Integers) -> Listing:
        return problem.limited_to(tiles, lowering.workspace)

    tile_rows, tile_cols, _ = lowering.config.tile
    tiles = cut_into_tiles(problem.sizes, tile_rows, tile_cols)
    if not _in_two_steps(problem, lowering):
        lowering.multiply(limited_to(_balanced(tiles, tile_rows)))
        return

    target = lowering.target
    sums = ListedSums(problem, target, lowering.workspace) if is_sorted_first(problem, target) else None
    starts, pitches = problem.laid_end_to_end()
    row_bytes = pitches * _element_bytes(problem) + (sums.pieces(problem.sizes[1]) * sums.entry_bytes if sums else 0)
    waves = _waves(tiles, problem.sizes[0], row_bytes, _wave_bytes(problem, target))
    bands = [_bands(wave, problem) for wave in waves]
    if sums:
        sums.reserve(max(int(each[:, ROWS] @ sums.pieces(each[:, COLS])) for each in bands))
    room = max(int(each[:, ROWS] @ pitches[each[:, GROUP]]) for each in bands)

    wholes = []
    for dtype in (each.dtype for each in problem.stored):
        matrix = problem.listed_products(dtype, lowering.workspace)
        wholes.append((matrix, lowering.workspace.reserve(room * dtype.size)))

    for wave, its_bands in zip(waves, bands, strict=True):
        top = int(starts[wave[0, GROUP]] + wave[0, ROW] * pitches[wave[0, GROUP]])
        products: list[Matrix] = [replace(x, base=Slot(WORKSPACE, offset - top * x.dtype.size)) for x, offset in wholes]
        _multiply_into(products, limited_to(_balanced(wave, tile_rows)), lowering)
        if sums:
            _add_sorted(products, problem, sums, sums.wave(its_bands), lowering)
            continue
        # In arrays that overlap, one element may have several owners, so each group waits for the one before.
        for part in _runs(its_bands[:, GROUP]) if problem.tangled else [slice(None)]:
            _place(products, limited_to(its_bands[part]), lowering)
