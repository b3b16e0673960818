"""The stencil atom for depthwise filters over adjacent channels; see `stencil/channels.hpp`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from anygemm_builder.codegen.passes import group_size
from anygemm_builder.mainloops.atoms import Atom
from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.problem.windows import Windows

from .blocks import Blocks, Cost
from .planner import Parts, TileAndBlock
from .views import CHANNELS

_MOST_TAPS = 7
_MOST_WORDS = 128
"""The most registers that a work-item may spend on a block's sums and on what it has read."""


class Chunk(NamedTuple):
    """The taps along a line that a block takes together."""

    taps: int
    step: int
    """The distance between the first reads of neighbouring pixels. If it is less than `taps`, they share reads."""
    reads: int


class Channels(Blocks):
    name = CHANNELS
    needs = "one filter for each channel, and the channels of x adjacent"
    atom = Atom(CHANNELS, "stencil::Channels<Config>", header="stencil/channels.hpp")

    def shapes(self) -> Iterator[TileAndBlock]:
        # With AVX2, two vectors take a whole cache line, and four rows of them all the registers that can be spared.
        vectors = 2 if self.target.vector_bytes == 32 and self.view.n % (2 * self.lanes) == 0 else 1
        for rows in (8, 7, 4, 2, 1):
            if self.simd:
                if rows * vectors <= 8:
                    yield (32 * rows * vectors, 256), (rows, vectors * self.lanes)
                continue
            # Wider blocks save instructions, but lose more by leaving room for fewer work-items.
            items = group_size(128, self.target)
            for across in (32, 16, 8, 4, 1):
                yield (max(1, items // across) * rows, min(items, across) * self.lanes), (rows, self.lanes)

    def refuses(self, config: Choice) -> Refusal | None:
        rows, cols = config.block
        if rows > 16 or cols & (cols - 1) or cols > 16:
            return Refusal("a block has at most 16 rows, and its columns are a power of two up to 16")
        held = (rows * self.view.accumulator.size + self._chunk(config).reads * self.view.a.dtype.size) * cols
        if not self.simd and held > 4 * _MOST_WORDS:
            return Refusal(f"a {rows}x{cols} block and its input do not fit in a work-item's registers")
        return None

    def run(self, config: Choice) -> int:
        return config.block[1]

    def _chunk(self, config: Choice) -> Chunk:
        along = self.view.geometry.axes[-1]
        taps = ceil_div(along.taps, ceil_div(along.taps, min(_MOST_TAPS, config.tile[2])))
        step = min(taps, along.stride) if along.dilation == 1 else taps
        return Chunk(taps, step, (config.block[0] - 1) * step + taps)

    def cost(self, config: Choice) -> Cost:
        view, chunk, (rows, cols) = self.view, self._chunk(config), config.block
        along, size = view.geometry.axes[-1], view.a.dtype.size
        chunks = view.k // along.taps * ceil_div(along.taps, chunk.taps)
        runs = chunk.reads + chunk.taps
        if self.simd:
            each = rows * chunk.taps / 2 + runs * (self.lanes if view.n < self.lanes else 1.5) + 8
        else:
            each = rows * chunk.taps + runs * ((size < view.accumulator.size) + 8 / cols) + 40 / cols
        # A block that crosses the end of a line is computed once for each part.
        parts = 1 + (rows - math.gcd(rows, along.outputs)) / along.outputs
        # A narrow tile uses only part of each cache line.
        return Cost(parts * chunks * each / rows, max(1, min(view.n, 128 // size) // config.tile[1]))

    def parts(self, config: Choice) -> Parts:
        view, chunk, lanes = self.view, self._chunk(config), config.block[1]
        x = view.geometry.x
        x_run, w_run = (1 if self.simd else min(lanes, 16 // each.dtype.size) for each in (x, view.weights))
        constants = {
            "kAccess": x.matrix((1, 0), (view.n, 1), x.outer, *x.space).compiled_access(x_run),
            "kWholeRuns": view.n % lanes == 0,
            "kTaps": chunk.taps,
            "kStep": chunk.step,
            "kWholeChunks": view.geometry.axes[-1].taps % chunk.taps == 0,
        }
        windows = Windows.of(view.geometry, view.m, len(view.batch)).operand_field("x", True, 1)
        return Parts(self.atom.cpp_type, [self.atom.header], constants, [windows, view.weights.field("w", w_run)])
