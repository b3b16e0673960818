"""The stencil atom that filters one plane of the input at a time; see `stencil/planes.hpp`."""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from anygemm_builder.codegen.passes import group_size
from anygemm_builder.mainloops.atoms import Atom
from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.problem.fields import Field, words

from .blocks import Blocks, Cost
from .planner import Parts, TileAndBlock
from .views import PLANES, three_axes

_MOST_HELD = 48
"""The most words of the patch that one work-item holds in registers."""
_PRIVATE_BYTES = 2**20


class Patch(NamedTuple):
    """What one tile reads of a plane for one chunk of taps."""

    taps: tuple[int, int]
    height: int
    width: int

    def shared_bytes(self, accumulator: DType) -> int:
        return (self.height * self.width + math.prod(self.taps)) * accumulator.size + 48


class Planes(Blocks):
    name = PLANES
    atom = Atom(PLANES, "stencil::Planes<Config>", header="stencil/planes.hpp")

    def shapes(self) -> Iterator[TileAndBlock]:
        lanes = self.lanes
        if self.simd:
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
            items = group_size(wanted, self.target)
            across = min(across, items)
            yield (items // across * block[0], across * block[1] * lanes), (block[0], block[1] * lanes)

    def refuses(self, config: Choice) -> Refusal | None:
        (rows, cols, _), block = config.tile, config.block
        if block[1] % self.lanes or math.prod(block) > 16 * self.lanes:
            return Refusal(f"a block must be at most 16 whole runs of {self.lanes} columns")
        if not self._patch(config):
            return Refusal(f"the input that a {rows}x{cols} tile reads does not fit on {self.target.name}")
        return None

    def run(self, config: Choice) -> int:
        return self.lanes

    def shared_bytes(self, config: Choice) -> int:
        return cast(Patch, self._patch(config)).shared_bytes(self.view.accumulator)

    def _patch(self, config: Choice) -> Patch | None:
        """The patch for the largest chunk of taps that fits, or None if not even one tap does."""
        (_, down, along), (rows, cols, most) = three_axes(self.view.geometry), config.tile
        while most:
            taps_x = ceil_div(along.taps, ceil_div(along.taps, most))
            taps_y = ceil_div(down.taps, ceil_div(down.taps, most // taps_x))
            height = (rows - 1) * down.stride + (taps_y - 1) * down.dilation + 1
            width = (cols + round_up((taps_x - 1) * along.dilation // along.stride, self.lanes)) * along.stride
            if self._fits(patch := Patch((taps_y, taps_x), height, width), config):
                return patch
            most //= 2
        return None

    def _fits(self, patch: Patch, config: Choice) -> bool:
        (rows, cols, _), accumulator = config.tile, self.view.accumulator
        if self.simd:
            return patch.shared_bytes(accumulator) + rows * cols * accumulator.size <= _PRIVATE_BYTES
        held = ceil_div(patch.height, rows // config.block[0]) * ceil_div(patch.width, cols // config.block[1])
        words_held = held * max(1, self.view.a.dtype.size // 4)
        # The unrolled taps keep about two words of the patch in registers for each sum.
        in_registers = words_held + 3 * math.prod(config.block) * accumulator.size // 4 <= self.target.registers
        return words_held <= _MOST_HELD and in_registers and patch.shared_bytes(accumulator) <= self.target.shared_bytes

    def cost(self, config: Choice) -> Cost:
        view, patch = self.view, cast(Patch, self._patch(config))
        step = abs(view.geometry.x.space[-1])
        if self.simd:
            fill = 2 * self.lanes if step > 1 or view.geometry.axes[-1].stride > 1 else 3
            reads = 0.5 + 0.7 * patch.taps[0] ** -0.5
        else:
            fill, reads = 5, 1.1 + 1 / config.block[0]
        filled = patch.height * patch.width / math.prod(config.tile[:2])
        instructions = view.k * reads + ceil_div(view.k, math.prod(patch.taps)) * (filled * fill + 2)
        # Each plane of interleaved channels drags the others' bytes along.
        return Cost(instructions, min(max(1, step), 64 // view.a.dtype.size))

    def parts(self, config: Choice) -> Parts:
        geometry, patch = self.view.geometry, cast(Patch, self._patch(config))
        x, w, (depth, down, along) = geometry.x, geometry.w, three_axes(geometry)
        x_pitches, w_pitches = ((0, 0, *each.space)[-3:] for each in (x, w))
        constants = {
            "kLanes": self.lanes,
            "kInterleaved": self.view.interleaved,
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
        fields = [planes.field("x"), self.view.weights.field("w"), Field("layers", "stencil::Layers", layers)]
        if geometry.border:
            fields.append(geometry.border.field(self.view.accumulator))
        return Parts(self.atom.cpp_type, [self.atom.header], constants, fields)
