"""Helper passes. Each is the portable map kernel with an epilogue: a copy, a repack, or the sum of a split K."""

import math
from dataclasses import replace

from .dtypes import DType, widened
from .emitter import KernelParts, Launch, emit
from .graph import Graph
from .params import Field, ceil_div, round_up, tensor_field, words
from .problem import Problem
from .target import Target
from .tensors import WORKSPACE, Matrix
from .tiling import Tiling


class Workspace:
    """Hands out matrices in a call's scratch memory."""

    def __init__(self) -> None:
        self.size = 0

    def matrix(self, like: Matrix, dtype: DType, batch: tuple[int, ...], row_major: bool, slices: int = 1) -> Matrix:
        """Room for `like`, with every line aligned to 128 bytes if it is long. Broadcast batch axes stay so."""
        lines = like.lines(row_major)
        pitch = round_up(lines.cols, max(16, 128 // dtype.size) if lines.cols > 64 else 16)
        elements = lines.rows * pitch
        strides = []
        for extent, stride in zip(reversed(batch), reversed(like.batch_strides), strict=True):
            strides.append(elements if stride else 0)
            elements *= extent if stride else 1
        result = Matrix(
            WORKSPACE, dtype, lines.rows, lines.cols, pitch, 1, tuple(reversed(strides)),
            offset=self.size, slice_stride=elements if slices > 1 else 0,
        )  # fmt: skip
        self.size += round_up(elements * slices * dtype.size, 256)
        return result.lines(row_major)


def pass_seconds(bytes_moved: int, target: Target) -> float:
    launch = 8e-6 if target.kind == "cpu" else 2e-6
    return launch + bytes_moved / (0.8 * target.bandwidth)


def copy_pass(purpose: str, source: Matrix, destination: Matrix, batch: tuple[int, ...], target: Target) -> Launch:
    batch = tuple(extent if stride else 1 for extent, stride in zip(batch, destination.batch_strides, strict=True))
    source, destination = (matrix.lines(destination.row_major) for matrix in (source, destination))
    graph = Graph.converting(source.dtype, destination.dtype)
    problem = Problem(source, source, batch, source.dtype, graph, inputs=(), outputs=(destination,))
    return _map_pass(purpose, problem, source, None, target)


def sum_pass(purpose: str, problem: Problem, partials: Matrix, slices: int, target: Target) -> Launch:
    """Adds up `slices` partial products, which may be none, and applies the problem's epilogue."""
    return _map_pass(purpose, problem, replace(partials, dtype=problem.accumulator), slices, target)


def _map_pass(purpose: str, problem: Problem, source: Matrix, slices: int | None, target: Target) -> Launch:
    out = problem.outputs[0]
    down_first = not source.row_major
    if simd := target.vector_bytes > 0:
        items, down, lanes = 1, 1, max(2, target.vector_bytes // widened(source.dtype).size)
        cols = min(round_up(out.cols, lanes), 64 if down_first else 4096)
        tile = (ceil_div(16384, cols), cols)
    else:
        items = min(256, 2 ** int(math.log2(target.max_work_items)))
        lanes = max(1, 16 // (out.dtype if slices is None else source.dtype).size)
        down = min(32, items) if down_first else max(1, items // 32)
        crowded = out.rows * out.cols * problem.count >= 32 * target.compute_units * items * lanes
        tile = (down * (4 if crowded else 1), items // down * lanes)
    run = 1 if simd else lanes
    parts = KernelParts(
        headers=["map.hpp"],
        constants={"kLanes": lanes, "kItemsDown": down, "kDownFirst": down_first, "kSum": slices is not None},
        fields=[
            tensor_field("source", source, min(run, max(1, 16 // source.dtype.size))),
            Field("source_slices", "i64", words(slices or 0)),
        ],
        mainloop="MapMainloop<Config>",
        tiling=Tiling((out.rows, out.cols, 1), problem.batch, (*tile, 1)),
        items=items,
        run=run,
        simd=simd,
    )
    return emit(purpose, problem, parts)
