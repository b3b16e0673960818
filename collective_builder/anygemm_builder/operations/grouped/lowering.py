"""The launches of a grouped product.

Most take one. Where the order of writing matters, the products go to the workspace in waves, and after each wave
`passes/place.hpp` takes them to their destinations.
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
from .tensors import Scatter, Writing
from .tilings import Integers, RaggedTiling, cut_into_tiles

_WHOLE = 2**31 - 1
"""A tile side that covers everything."""
_STRIP_BYTES = 96
"""The work-group memory that `PlaceMainloop` needs for each team of eight work-items."""
_OWNERS = 6
"""The work-groups of `PlaceMainloop` on a GPU's compute unit. Each looks at every row, so all must run at once."""
_GROUP, _ROW, _COL, _ROWS, _COLS, _K = range(6)
"""The columns of a list of tiles, as in `ListedTile`."""


def _wave_elements(problem: GroupedProblem, target: Target) -> int:
    """The size of a wave. On a CPU it stays in the caches. If an output overlaps an input, there is only one wave."""
    size = 4 * target.cache_bytes * target.compute_units if target.kind == "cpu" else target.workspace_bytes // 4
    return 2**62 if problem.aliased else max(1, size // sum(each.dtype.size for each in problem.outputs))


def _in_two_steps(problem: GroupedProblem, lowering: Lowering) -> bool:
    return problem.aliased or lowering.config.accumulation == ORDERED


def _multiply_into(products: list[Matrix], problem: GroupedProblem, lowering: Lowering) -> None:
    sink = problem.sink if problem.sink.reductions else Scatter()  # reductions are never scattered
    lowering.multiply(replace(problem.storing_to(products), sink=sink))


def _place(products: list[Matrix], problem: GroupedProblem, lowering: Lowering) -> None:
    """Adds a pass for each output, which takes its products from the workspace to their destinations."""
    target, given, problem = lowering.target, problem.placement, problem.unpaired()
    placement = Scatter(picks=given.picks, rows=given.rows, cols=given.cols, writing=given.writing)
    placement = replace(placement, writing=Writing.OWNED_ADD) if placement.atomic else placement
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
    total, pitch, tile_rows = problem.a.rows, round_up(problem.n, PADDING), lowering.config.tile[0]
    height = min(total, round_up(max(1, _wave_elements(problem, lowering.target) // pitch), tile_rows))
    rooms = {i: lowering.workspace.reserve(height * pitch * x.dtype.size) for i, x in enumerate(problem.stored)}
    for first in range(0, total, height):
        wave = replace(problem, first_row=first, end_row=min(total, first + height))
        products = [
            Matrix(WORKSPACE, x.dtype, total, problem.n, pitch, 1, (0,), offset=rooms[i] - first * pitch * x.dtype.size)
            for i, x in enumerate(problem.stored)
        ]
        _multiply_into(products, wave, lowering)
        _place(products, wave, lowering)


def _balanced(tiles: Integers, tile_rows: int) -> Integers:
    """Sorts the tiles with the longest K first, so that work-groups which take turns get equal shares.

    A group's tiles stay together, in bands that are walked a column at a time, to share its operands in the cache.
    """
    return tiles[np.lexsort((tiles[:, _COL], tiles[:, _ROW] // (8 * tile_rows), tiles[:, _GROUP], -tiles[:, _K]))]


def _runs(keys: Integers) -> Iterator[slice]:
    """The stretches in which the key stays the same."""
    edges = [0, *(np.flatnonzero(np.diff(keys)) + 1).tolist(), len(keys)]
    return (slice(*pair) for pair in pairwise(edges))


def lower_listed(problem: Listing, lowering: Lowering) -> None:
    def limited_to(tiles: Integers) -> Listing:
        return problem.limited_to(tiles, lowering.workspace)

    tile_rows, tile_cols, _ = lowering.config.tile
    tiles = cut_into_tiles(problem.sizes, tile_rows, tile_cols)
    if not _in_two_steps(problem, lowering):
        lowering.multiply(limited_to(_balanced(tiles, tile_rows)))
        return

    # The products are laid end to end, and a wave takes the bands of rows that start in one stretch of that.
    starts, pitches = problem.laid_end_to_end()
    tops = starts[tiles[:, _GROUP]] + tiles[:, _ROW] * pitches[tiles[:, _GROUP]]
    bottoms = tops + tiles[:, _ROWS] * pitches[tiles[:, _GROUP]]
    waves = list(_runs(tops // _wave_elements(problem, lowering.target)))
    room = max(int(bottoms[wave][-1] - tops[wave][0]) for wave in waves)

    wholes = []
    for dtype in (each.dtype for each in problem.stored):
        matrix = problem.listed_products(dtype, lowering.workspace)
        wholes.append((matrix, lowering.workspace.reserve(room * dtype.size)))

    for wave in waves:
        top = int(tops[wave][0])
        products: list[Matrix] = [replace(x, base=Slot(WORKSPACE, offset - top * x.dtype.size)) for x, offset in wholes]
        _multiply_into(products, limited_to(_balanced(tiles[wave], tile_rows)), lowering)
        # One tile for all of each group's rows in the wave.
        groups, firsts = np.unique(tiles[wave, _GROUP], return_index=True)
        bands = tiles[wave][firsts]
        bands[:, _ROWS] = np.maximum.reduceat(tiles[wave, _ROW] + tiles[wave, _ROWS], firsts) - bands[:, _ROW]
        bands[:, _COLS] = problem.sizes[1][groups]
        # In arrays that overlap, one element may have several owners, so each group waits for the one before.
        for part in _runs(bands[:, _GROUP]) if problem.tangled else [slice(None)]:
            _place(products, limited_to(bands[part]), lowering)
