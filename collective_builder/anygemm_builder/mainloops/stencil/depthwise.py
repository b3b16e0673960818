"""The stencil atom for depthwise filters on a GPU; see `stencil/depthwise.hpp`."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from anygemm_builder.codegen.passes import group_size
from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.model.shapes import ceil_div, round_up

from .lines import WHOLE_LINES, Filter, Lines
from .planner import Parts, TileAndBlock
from .views import DEPTHWISE

_MOST_UNROLLED = 4096
"""The most multiply-adds in a block's straight code."""


@lru_cache(maxsize=4096)
def _bank_turns(run: int, deep: int, across: int, block_step: int, line_step: int) -> int:
    """In how many turns work-group memory serves 128 bytes of neighbouring work-items' reads. Sizes are in bytes."""
    places = (
        item % deep * run + item // deep % across * block_step + item // deep // across * line_step
        for item in range(128 // max(4, run))
    )
    return max(Counter(word % 32 for word in {place // 4 for place in places}).values())


class Depthwise(Lines):
    name = DEPTHWISE
    needs = f"one filter for each of several channels, in elements of up to 4 bytes; {WHOLE_LINES}"

    def shapes(self) -> Iterator[TileAndBlock]:
        channels = round_up(self.view.n, 8)
        widths = {round_up(ceil_div(channels, ceil_div(channels, most)), 8) for most in (8, 16, 32, 64, 128)}
        widths |= {each for each in range(16, 129, 8) if channels % each == 0}
        for block in ((1, 4), (2, 4), (1, 2), (2, 2), (4, 2)):
            yield from (((lines, cols), block) for lines in self.heights(block[0]) for cols in sorted(widths))

    def _block_width(self, config: Choice) -> int:
        """The pixels of a line in a block. The longer the filter, the more a wide block saves."""
        most = 14 if self.along.taps > 9 and config.block[0] * config.block[1] <= 4 else 8
        return ceil_div(self.along.outputs, ceil_div(self.along.outputs, most))

    def _unrolled_lines(self, config: Choice) -> int:
        return self.down.taps if self.geometry.taps <= config.tile[2] else 1

    def refuses(self, config: Choice) -> Refusal | None:
        rows, lanes = config.block
        if lanes not in (1, 2, 4, 8) or lanes * self.view.a.dtype.size > 16 or config.tile[1] % 8:
            return Refusal("a block has 1, 2, 4 or 8 channels in at most 16 bytes, and a tile a multiple of 8")
        if rows * lanes * self._block_width(config) * self._unrolled_lines(config) * self.along.taps > _MOST_UNROLLED:
            return Refusal(f"a block may unroll at most {_MOST_UNROLLED} multiply-adds")
        return super().refuses(config)

    def filter(self, config: Choice) -> Filter:
        (lines, channels, _), (rows, lanes), down, along = config.tile, config.block, self.down, self.along
        cols, unrolled, size = self._block_width(config), self._unrolled_lines(config), self.view.a.dtype.size
        deep, across, taps = channels // lanes, ceil_div(along.outputs, cols), self.geometry.taps
        blocks = deep * across * (lines // rows)
        most = group_size(256, self.target)
        rounds = ceil_div(blocks, most)
        items = min(most, round_up(ceil_div(blocks, rounds), 32))

        def turns(pitch: int) -> int:
            steps = cols * along.stride, rows * down.stride * self.patch_width(across * cols)
            return _bank_turns(lanes * size, deep, across, *(each * pitch * size for each in steps))

        # Planes of the input are copied a pixel to a work-item, for which the pitch must be odd in 16-byte pieces.
        piece = 16 // size
        odd = (ceil_div(channels, piece) | 1) * piece
        pitch = min((channels, odd), key=turns) if self.channel_stride == 1 else odd

        def distinct(outputs: int, taps: int, stride: int, dilation: int) -> int:
            return min(outputs * taps, (outputs - 1) * stride + (taps - 1) * dilation + 1)

        reads_in_a_line = distinct(cols, along.taps, along.stride, along.dilation)
        reads = reads_in_a_line * distinct(rows, unrolled, down.stride, down.dilation) * down.taps // unrolled
        held_weights = along.taps * min(ceil_div(rows, down.stride), unrolled) if rows > 1 < unrolled else 1
        held = (
            rows * cols + min(reads_in_a_line, cols * along.stride + 4) * (1 if unrolled > 1 else rows) + held_weights
        )
        each = rows * cols * taps * lanes + reads * (1 + lanes * (size < 4)) + taps + 30
        weight_bytes = lanes * self.view.accumulator.size
        return Filter(
            items=items,
            width=across * cols,
            pitch=pitch,
            run=lanes,
            registers=held * lanes + 28,
            kept=0,
            shared_bytes=taps * (deep + 1) * weight_bytes,
            instructions=round_up(blocks, 32) * each,
            traffic=round_up(blocks, 32) * (reads * max(4, lanes * size) * turns(pitch) + taps * weight_bytes),
            weight_instructions=14 * round_up(taps * channels, items),
        )

    def filter_parts(self, config: Choice) -> Parts:
        constants = {"kBlockWidth": self._block_width(config), "kUnrolledLines": self._unrolled_lines(config)}
        return Parts("stencil::Depthwise<Config>", ["stencil/depthwise.hpp"], constants)
