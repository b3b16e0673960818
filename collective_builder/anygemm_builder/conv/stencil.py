"""Candidates for the `stencil` mainloop, which convolves directly; see `conv/stencil.hpp`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

from ..config import Config
from ..dtypes import DType
from ..emitter import KernelParts
from ..mainloop import (
    GPU_LAUNCH_SECONDS,
    Choice,
    Mainloop,
    Refusal,
    blocks_divide_tile,
    one_of,
    options,
    overlapped,
    tile_constants,
    within_limits,
)
from ..params import Field, ceil_div, round_up, words
from ..passes import group_size
from ..problem import Problem
from ..target import Target
from ..tensors import Matrix
from ..tiling import MAX_GROUPS, Cut, Tiling
from .geometry import Windows
from .views import CHANNELS, PLANES, View, three_axes

_MOST_TAPS = 49
"""That are unrolled. A larger filter is taken in chunks."""
_MOST_HELD = 48
"""Elements of the patch in one work-item's registers."""
_PRIVATE_BYTES = 2**20
_FIXED = {
    "stages": 1,
    "split_k": 1,
    "cluster": (1, 1),
    "schedule": "tiled",
    "loaders": ("registers", "registers"),
    "store": "direct",
    "repack": (False, False),
    "producers": None,
}


def _lanes(accumulator: DType, target: Target) -> int:
    return max(1, (target.vector_bytes or 16) // accumulator.size)


def _items(config: Choice, target: Target) -> int:
    return 1 if target.vector_bytes else config.tile[0] // config.block[0] * (config.tile[1] // config.block[1])


class Patch(NamedTuple):
    """What one tile reads of a plane for one chunk of taps."""

    taps: tuple[int, int]
    height: int
    width: int

    def shared_bytes(self, accumulator: DType) -> int:
        return (self.height * self.width + math.prod(self.taps)) * accumulator.size + 48


def _patch(config: Choice, view: View, target: Target) -> Patch | None:
    """For the largest chunk that fits."""
    (_, down, along), (rows, cols, most), lanes = (
        three_axes(view.geometry),
        config.tile,
        _lanes(view.accumulator, target),
    )
    while most:
        taps_x = ceil_div(along.taps, ceil_div(along.taps, most))
        taps_y = ceil_div(down.taps, ceil_div(down.taps, most // taps_x))
        height = (rows - 1) * down.stride + (taps_y - 1) * down.dilation + 1
        width = (cols + round_up((taps_x - 1) * along.dilation // along.stride, lanes)) * along.stride
        patch = Patch((taps_y, taps_x), height, width)
        if target.vector_bytes:
            fits = patch.shared_bytes(view.accumulator) + rows * cols * view.accumulator.size <= _PRIVATE_BYTES
        else:
            held = ceil_div(height, rows // config.block[0]) * ceil_div(width, cols // config.block[1])
            fits = (
                held * view.a.dtype.size <= 4 * _MOST_HELD
                and held <= _MOST_HELD
                and patch.shared_bytes(view.accumulator) <= target.shared_bytes
            )
        if fits:
            return patch
        most //= 2
    return None


class Stencil(Mainloop):
    """A tile's third side is the most taps that are unrolled."""

    name = "stencil"
    atoms = (PLANES, CHANNELS)

    def __init__(self, views: Mapping[str, Problem]) -> None:
        self._views = views
        self.rules = (
            *(one_of(name, value) for name, value in _FIXED.items() if name != "loaders"),
            one_of("loaders", "registers"),
            blocks_divide_tile,
            self._fits_target,
        )

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        return None if self._views else Refusal("there is nothing to add up")

    def gains_from_repack(self, problem: Problem, operand: Matrix) -> bool:
        return False

    def view(self, config: Choice, problem: Problem) -> View:
        return cast(View, self._views[config.atom])

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if config.atom not in self._views:
            return Refusal("the channels atom needs one filter for each channel, and the channels of x adjacent")
        (rows, cols), lanes = config.block, _lanes(problem.accumulator, target)
        if rows * cols > 16 * lanes or config.tile[2] > 256:
            return Refusal(f"a block holds at most {16 * lanes} elements, and at most 256 taps are unrolled")
        if cols % lanes if config.atom == PLANES else cols & (cols - 1) or cols > 16:
            return Refusal(f"a block's columns must be whole runs of {lanes}, or for channels a power of two up to 16")
        if config.atom == PLANES and not _patch(config, self.view(config, problem), target):
            return Refusal(
                f"the input that a {config.tile[0]}x{config.tile[1]} tile reads does not fit on {target.name}"
            )
        return within_limits(_items(config, target), 0, target)

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        base = request.completed(**(_FIXED | request.given()))
        for atom in options(request.atom, self._views):
            shapes = (self._plane_shapes if atom == PLANES else self._channel_shapes)(problem, target)
            chosen = {(request.tile or (*tile, _MOST_TAPS), request.block or block): None for tile, block in shapes}
            yield from (base.completed(atom=atom, tile=tile, block=block) for tile, block in chosen)

    @staticmethod
    def _plane_shapes(problem: Problem, target: Target) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        lanes = _lanes(problem.accumulator, target)
        if target.vector_bytes:
            yield from (((32, 512), (4, 2 * lanes)), ((64, 64), (8, lanes)), ((1, 2048), (1, 8 * lanes)))
            return
        for wanted, across, block in (
            (256, 32, (4, 1)),
            (128, 32, (8, 1)),
            (256, 32, (2, 1)),
            (64, 8, (2, 1)),
            (64, 8, (1, 1)),
            (256, 256, (1, 4)),
            (256, 256, (1, 1)),
        ):
            items = group_size(wanted, target)
            across = min(across, items)
            yield (items // across * block[0], across * block[1] * lanes), (block[0], block[1] * lanes)

    @staticmethod
    def _channel_shapes(problem: Problem, target: Target) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        if target.vector_bytes:
            yield (256, 256), (4, _lanes(problem.accumulator, target))
            return
        lanes, items = min(8, 16 // problem.a.dtype.size), group_size(128, target)
        for across in (1, 4, 8, 32):
            yield (max(1, items // across) * 4, min(items, across) * lanes), (4, lanes)

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        view, lanes, simd = self.view(config, problem), _lanes(problem.accumulator, target), target.vector_bytes > 0
        geometry, unit = view.geometry, config.block if simd else config.tile[:2]
        outputs = view.count * round_up(view.m, unit[0]) * round_up(view.n, unit[1])
        stride = abs(geometry.x.space[-1]) if config.atom == PLANES else 1
        # Instructions for each element, or each vector.
        if config.atom == PLANES:
            patch, along = cast(Patch, _patch(config, view, target)), geometry.axes[-1]
            chunks = math.ceil(view.k / math.prod(patch.taps))
            filling = patch.height * patch.width / math.prod(config.tile[:2])
            scalar_fill = simd and (stride > 1 or along.stride > 1)
            reads = 0.5 + 0.7 * patch.taps[0] ** -0.5 if simd else 1.1 + 1 / config.block[0]
            work = view.k * reads + chunks * (filling * (2 * lanes if scalar_fill else 3 if simd else 5) + 2)
        else:
            work = view.k * (3 if simd else 2.5 + 16 / config.block[1]) * (lanes if simd and view.n < lanes else 1)
        work += problem.epilogue_work + 4 + (lanes if simd and not view.outputs[0].access else 0)
        tiles = view.count * ceil_div(view.m, config.tile[0]) * ceil_div(view.n, config.tile[1])
        busy = min(tiles, target.compute_units) * target.clock_hz * (lanes if simd else 100)
        # Each plane of interleaved channels drags the others' bytes along.
        waste = min(max(1, stride), 64 // view.a.dtype.size)
        if config.atom == CHANNELS:  # and a narrow tile uses only part of each line
            waste = max(1, min(view.n, 128 // view.a.dtype.size) // config.tile[1])
        memory = (geometry.input_bytes + view.count * view.m * view.n * view.element_bytes) * waste
        seconds = overlapped(
            (outputs * work + tiles * (200 * lanes if simd else 20000)) / busy, memory / (0.85 * target.bandwidth)
        )
        return seconds + (1e-5 if target.kind == "cpu" else GPU_LAUNCH_SECONDS) * (1 + len(view.preparation))

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        view, simd = cast(View, problem), target.vector_bytes > 0
        run = _lanes(view.accumulator, target) if config.atom == PLANES else config.block[1]
        constants, fields, shared_bytes = (_plane_parts if config.atom == PLANES else _channel_parts)(
            config, view, target
        )
        return KernelParts(
            headers=["conv/stencil.hpp"],
            constants=tile_constants(config, view) | constants,
            fields=fields,
            mainloop=f"stencil::{config.atom.title()}<Config>",
            tiling=Tiling((view.m, view.n, view.k), view.batch, Cut(config.tile)),
            items=_items(config, target),
            shared_bytes=0 if simd else shared_bytes,
            run=1 if simd else run,
            simd=simd,
            max_groups=64 * target.compute_units if simd else MAX_GROUPS,
        )


Parts = tuple[dict[str, int], list[Field], int]
"""Constants, parameters, and the bytes that a work-group shares."""


def _plane_parts(config: Choice, view: View, target: Target) -> Parts:
    geometry, patch = view.geometry, cast(Patch, _patch(config, view, target))
    x, w, (depth, down, along) = geometry.x, geometry.w, three_axes(geometry)
    x_pitches, w_pitches = ((0, 0, *each.space)[-3:] for each in (x, w))
    constants = {
        "kLanes": _lanes(view.accumulator, target),
        "kTapsY": patch.taps[0],
        "kTapsX": patch.taps[1],
        "kWholeFilter": patch.taps == (down.taps, along.taps),
        "kStrideY": down.stride,
        "kStrideX": along.stride,
        "kDilationY": down.dilation if patch.taps[0] > 1 else 1,
        "kDilationX": along.dilation if patch.taps[1] > 1 else 1,
    }
    layers = words(
        *(geometry.channels, x.channel, w.channel),
        *(depth.taps, depth.size, depth.stride, depth.dilation, depth.padding[0], x_pitches[0], w_pitches[0]),
        *(down.padding[0], along.padding[0], down.dilation, along.dilation),
    )
    planes = x.matrix((down.size, x_pitches[1]), (along.size, x_pitches[2]), x.outer, 0, x.group, 0)
    fields = [planes.field("x"), view.weights.field("w"), Field("layers", "stencil::Layers", layers)]
    return constants, fields, patch.shared_bytes(view.accumulator)


def _channel_parts(config: Choice, view: View, target: Target) -> Parts:
    x, lanes = view.geometry.x, config.block[1]
    widest = 1 if target.vector_bytes else min(lanes, 16 // x.dtype.size)
    access = x.matrix((1, 0), (view.n, 1), x.outer, *x.space).compiled_access(widest)
    windows = Windows.of(view.geometry, view.m, len(view.batch)).operand_field("x", True, 1)
    weights = view.weights.field("w", 1 if target.vector_bytes else min(lanes, 16 // view.weights.dtype.size))
    return {"kAccess": access, "kWholeRuns": view.n % lanes == 0}, [windows, weights], 0
