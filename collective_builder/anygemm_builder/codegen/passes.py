"""Helper passes. Each is the portable map kernel with an epilogue: a copy, a repack, or the sum of a split K."""

from dataclasses import dataclass, replace

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.dtypes import U8, DType, widened
from anygemm_builder.model.shapes import ceil_div, power_of_two_from, power_of_two_up_to, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.quantized import Codes
from anygemm_builder.problem.tiling import Cut
from anygemm_builder.problem.workspace import Workspace

from .emitter import KernelParts, emit
from .schedule import Launch, Schedule


def pass_seconds(bytes_moved: int, target: Target) -> float:
    """The estimated time of a helper pass."""
    launch = 2e-6 if target.kind == "cpu" else 3e-6
    return launch + bytes_moved / (0.85 * target.bandwidth)


def group_size(wanted: int, target: Target) -> int:
    """The work-items of a group: `wanted`, or the largest power of two that the target allows."""
    return min(wanted, power_of_two_up_to(target.max_work_items))


def copy_pass(copy: Copy, target: Target) -> Launch:
    """The launch that carries out a copy. A batch axis that the destination broadcasts is copied only once."""
    purpose, source, destination, batch = copy
    batch = tuple(extent if stride else 1 for extent, stride in zip(batch, destination.batch_strides, strict=True))
    source, destination = (matrix.lines(destination.row_major) for matrix in (source, destination))
    graph = Graph.converting(source.dtype, destination.dtype)
    a, b = Operand(source), Operand(destination.transposed())  # nothing is multiplied; they give only M and N
    problem = Problem(a, b, batch, source.dtype, graph, inputs=(), outputs=(destination,))
    return emit(purpose, problem, _map_parts(problem, source, None, target))


def sum_parts(problem: Problem, partials: Matrix, slices: int, target: Target) -> KernelParts:
    """The kernel that adds up `slices` partial products, which may be none, and applies the problem's epilogue."""
    return _map_parts(problem, replace(partials, dtype=problem.accumulator), slices, target)


@dataclass(frozen=True)
class _MapShape:
    """How the map kernel shares a tile between its work-items."""

    items: int
    down: int
    """How many of the work-items lie along a column."""
    lanes: int
    """The elements of one row that a work-item takes at a time, in runs of `run` adjacent ones."""
    run: int
    tile: tuple[int, int]


def _cpu_shape(source: Matrix, width: int, target: Target) -> _MapShape:
    lanes = max(2, target.vector_bytes // widened(source.dtype).size)
    cols = min(round_up(width, lanes), 4096 if source.row_major else 64)
    return _MapShape(1, 1, lanes, lanes, (ceil_div(16384, cols), cols))


def _goes_down_first(problem: Problem, source: Matrix) -> bool:
    """Whether neighbouring work-items take neighbouring rows, as the source or the result is stored by columns."""
    return not source.row_major or not (problem.outputs[0].row_major or problem.sink.reduces_rows)


def _gpu_shape(problem: Problem, source: Matrix, sums: bool, target: Target) -> _MapShape:
    """The shape of the map kernel on a GPU.

    With `sums`, a work-item takes few elements, because it needs its registers for their slices or for its sink.
    """
    items = group_size(128 if sums else 256, target)
    run = lanes = max(1, 16 // (source.dtype if sums else problem.outputs[0].dtype).size)
    down = min(16, items) if _goes_down_first(problem, source) else max(1, items // 32)
    if source.row_major and not sums:
        # Where the source is read an element at a time, short runs keep neighbouring work-items in one cache line.
        lanes = min(16, 2 * lanes)
        if source.access * source.dtype.size < 16 and not isinstance(source, Codes):
            run = max(1, run // 4)
    width = power_of_two_from(problem.n)
    if width < items // down * lanes and not sums:  # short rows would leave most work-items idle
        lanes = run = min(width, max(1, 16 // problem.outputs[0].dtype.size))
        down = max(down, items // (width // lanes))
    crowded = problem.m * source.cols * problem.count >= 32 * target.compute_units * items * lanes
    return _MapShape(items, down, lanes, run, (down * (4 if crowded else 1), items // down * lanes))


def _reducing_shape(problem: Problem, target: Target) -> _MapShape | None:
    """The shape for an epilogue that reduces its own inputs, as a backward pass does.

    It is None if the sink would need too much work-group memory.
    """
    items, lanes = group_size(256, target), max(1, 16 // max(2, problem.a.dtype.size))
    down = max(1, items // 32)
    tile = 4 * down, items // down * lanes
    fits = problem.sink_bytes(tile[0], items // down, tile[1]) <= target.shared_bytes // 2
    return _MapShape(items, down, lanes, lanes, tile) if fits else None


def _map_parts(problem: Problem, source: Matrix, slices: int | None, target: Target) -> KernelParts:
    """The map kernel. It copies `source` if `slices` is None, and otherwise adds up so many slices of it."""
    simd, sums = target.vector_bytes > 0, slices is not None
    is_narrow = sums and (slices != 0 or problem.sink.reduces_rows)
    shape = _cpu_shape(source, problem.n, target) if simd else _gpu_shape(problem, source, is_narrow, target)
    if is_narrow and not (simd or slices):
        shape = _reducing_shape(problem, target) or shape
    if slices == 0 and problem.is_ragged and not (simd or problem.tile_bytes):  # finding a group's tile is slow
        shape = replace(shape, tile=(shape.tile[0], min(round_up(problem.n, shape.tile[1]), 8 * shape.tile[1])))
    access = 1 if simd else shape.run
    tiling = problem.tiling(Cut((*shape.tile, 1)))
    owners = shape.lanes if simd else shape.items // shape.down
    for_sink: dict[str, int | DType] = {}
    shared_bytes = 0
    if problem.sink.reduces_rows:
        for_sink = {"kTileM": shape.tile[0], "kTileN": shape.tile[1], "kOwners": owners, "kOwnedWidth": shape.tile[1]}
        shared_bytes = 0 if simd else problem.sink_bytes(shape.tile[0], owners, shape.tile[1]) + 16
    return KernelParts(
        headers=["passes/map.hpp"],
        constants={
            "kLanes": shape.lanes,
            "kRun": shape.run,
            "kItemsDown": shape.down,
            "kDownFirst": _goes_down_first(problem, source),
            "kSum": sums,
            "kEmpty": slices == 0,
            **for_sink,
        },
        fields=[
            source.field("source", min(access, max(1, 16 // source.dtype.size))),
            Field("source_slices", "i64", words(slices or 0)),
        ],
        mainloop="MapMainloop<Config>",
        tiling=tiling,
        items=shape.items,
        shared_bytes=shared_bytes,
        run=access,
        simd=simd,
        max_groups=tiling.most_groups(16 * target.compute_units),
    )


def cache_flush(target: Target) -> Schedule:
    """A copy within the workspace that leaves nothing else in the device's cache."""
    workspace, line = Workspace(), 4096
    shape = Matrix(WORKSPACE, U8, ceil_div(2 * target.cache_bytes, line), line, line, 1, (0,))
    source, destination = (workspace.matrix(shape, U8, (1,), row_major=True) for _ in range(2))
    return Schedule((copy_pass(Copy("flush the cache", source, destination, (1,)), target),), workspace.size)
