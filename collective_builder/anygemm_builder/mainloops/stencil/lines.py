"""What the stencil atoms that take whole lines of the result have in common; see `stencil/lines.hpp`.

In their configs, the first side of a tile and of a block counts lines, and the second filters.
"""

import math
import struct
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.mainloops.helpers import GPU_LAUNCH_SECONDS
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field, Slot, instance
from anygemm_builder.problem.tiling import MAX_GROUPS

from .planner import Parts, Planner
from .views import View, tap_stride, three_axes

WHOLE_LINES = "and one or two axes of space, along which the taps of w and the pixels of each result are evenly spaced"
"""What every such atom needs of a convolution."""

_UNIT_REGISTERS, _UNIT_ITEMS = 65536, 2048
"""What the work-groups on one compute unit share, on most GPUs."""
_MOST_PIECES = 64
_MOST_HELD = 32
"""The most registers that a work-item's loads of the patch have in flight."""


class Filter(NamedTuple):
    """The part of a kernel that sums over the patch, for one config."""

    items: int
    width: int
    """The pixels that it computes for each line, which may be more than there are."""
    pitch: int
    """The distance between neighbouring pixels of the patch, in elements."""
    run: int
    """The adjacent filters whose sums a work-item holds. It is 0 if they must be regrouped for the sink."""
    registers: int
    kept: int
    """Those of its registers that stay in use while a patch is copied."""
    shared_bytes: int
    instructions: float
    """For one tile, summed over its work-items."""
    traffic: float
    """The bytes that one tile reads from work-group memory, times the turns that their banks take."""
    weight_instructions: float
    """For loading one tile's weights."""


class Fill(NamedTuple):
    """How the work-items copy a tile's patch; see `stencil/patch.hpp`."""

    piece: int
    access: int
    copies_ahead: bool
    """Whether pieces go to work-group memory without passing through registers."""
    lines_together: int
    rounds: int
    pieces: int
    """How many pieces each work-item copies."""
    batch: int
    """How many of those are in flight together."""
    registers: int


class Shape(NamedTuple):
    """A whole kernel's sizes, for one config."""

    filter: Filter
    patch: tuple[int, int, int]
    """Its height, width and channels."""
    fill: Fill
    run: int
    sums_pitch: int
    shared_bytes: int
    resident: int
    """How many work-groups a compute unit runs at once."""


class Lines(Planner):
    stages = (1, 2)
    has_costly_weights = False
    """Whether a work-group should keep its weights for several images, even if it cannot copy ahead."""

    def __init__(self, view: View, target: Target) -> None:
        super().__init__(view, target)
        self.simd = False  # a CPU runs the GPUs' kernel, and only if the atom is named
        self.geometry = view.geometry
        _, self.down, self.along = three_axes(view.geometry)
        self._shapes: dict[tuple[object, ...], Shape] = {}

    @abstractmethod
    def filter(self, config: Choice) -> Filter: ...

    @abstractmethod
    def filter_parts(self, config: Choice) -> Parts:
        """The filter's own C++. Its `cpp_type` is what `Lines` takes."""

    def heights(self, rows: int) -> Iterator[int]:
        """Numbers of lines for a tile, in blocks of `rows`. They cut an image into nearly equal parts."""
        blocks = ceil_div(self.down.outputs, rows)
        evened = {ceil_div(blocks, ceil_div(blocks, ceil_div(most, rows))) for most in (1, 2, 4, 8, 16, 32)}
        return (each * rows for each in sorted(evened))

    def patch_width(self, width: int) -> int:
        return max((width - 1) * self.along.stride + self.along.reach, self.along.padding[0] + 1)

    def _copied_width(self, patch_width: int) -> int:
        return min(self.along.size, patch_width - self.along.padding[0])

    @cached_property
    def channel_stride(self) -> int:
        x = self.geometry.x
        return x.group if self.geometry.channels == 1 else x.channel

    def shape(self, config: Choice) -> Shape:
        key = config.tile, config.block, config.stages
        if key not in self._shapes:
            self._shapes[key] = self._shape(config)
        return self._shapes[key]

    def _fill(self, patch: tuple[int, int, int], own: Filter) -> Fill:
        geometry, x, (height, width, channels) = self.geometry, self.geometry.x, patch
        size, width = x.dtype.size, self._copied_width(width)
        piece = math.gcd(8, 16 // size, channels, geometry.groups * geometry.channels)
        aligned = x.matrix((1, 0), (2, self.channel_stride), x.outer, *x.space).access
        access = math.gcd(piece, aligned) if aligned else 0
        copies_ahead = ("cp_async" in self.target.features or self.target.kind == "cpu") and access * size >= 4
        if copies_ahead:
            piece = access = math.gcd(access, own.pitch)

        def rounds(lines: int) -> int:
            return ceil_div(lines * width * channels // piece, own.items)

        # Finding a place costs about as much as three copies. Planes are best read in stretches of several lines.
        fewest = 1 if access else min(height, ceil_div(24, width))
        together = min(range(fewest, height + 1), key=lambda lines: rounds(lines) * (ceil_div(height, lines) + 3))
        pieces = rounds(together) * ceil_div(height, together)
        held = 0 if copies_ahead else piece * size // 4 if access * size >= 4 else piece
        batch = ceil_div(pieces, ceil_div(pieces * held, _MOST_HELD)) if held else pieces
        return Fill(piece, access, copies_ahead, together, rounds(together), pieces, batch, batch * held)

    def _shape(self, config: Choice) -> Shape:
        view, geometry, own, (rows, cols, _) = self.view, self.geometry, self.filter(config), self.tile(config)
        height, width = (config.tile[0] - 1) * self.down.stride + self.down.reach, self.patch_width(own.width)
        patch = height, width, cols // geometry.filters * geometry.channels
        fill = self._fill(patch, own)

        regroups = not own.run or not view.outputs[0].row_major
        run = math.gcd(8, cols) if regroups else own.run
        # An odd number of 16-byte pieces puts neighbouring rows in different banks.
        sums_pitch = round_up(cols, 8) + 4 if regroups else 0
        patch_bytes = round_up(height * width * own.pitch * view.a.dtype.size, 16)
        shared_bytes = config.stages * patch_bytes + own.shared_bytes + rows * sums_pitch * view.accumulator.size + 48

        registers = max(own.registers, own.kept + fill.registers + 28) + 4 * fill.rounds + 8 * (view.epilogue_work > 8)
        # Registers are shared out to each quarter of a compute unit, 32 work-items at a time.
        by_registers = _UNIT_REGISTERS // (128 * round_up(registers, 8)) * 128 // round_up(own.items, 32)
        resident = min(self.target.shared_bytes // (shared_bytes + 1024), by_registers, _UNIT_ITEMS // own.items, 16)
        return Shape(own, patch, fill, run, sums_pitch, shared_bytes, max(1, resident))

    def tile(self, config: Choice) -> tuple[int, int, int]:
        return config.tile[0] * self.along.outputs, config.tile[1], config.tile[2]

    def items(self, config: Choice) -> int:
        return self.shape(config).filter.items

    def run(self, config: Choice) -> int:
        return self.shape(config).run

    def refuses(self, config: Choice) -> Refusal | None:
        shape = self.shape(config)
        available = min(self.target.registers, _UNIT_REGISTERS // round_up(shape.filter.items, 128))
        if shape.filter.registers > available:
            return Refusal(f"needs about {shape.filter.registers} registers in a work-item; {available} are available")
        if config.stages > 1 and not shape.fill.copies_ahead:
            return Refusal("two stages need a target that copies ahead, and adjacent channels in aligned words")
        if shape.fill.pieces > _MOST_PIECES:
            return Refusal(f"each work-item would copy {shape.fill.pieces} pieces of x; the limit is {_MOST_PIECES}")
        return None

    def shared_bytes(self, config: Choice) -> int:
        return self.shape(config).shared_bytes

    def _tiles_in_an_image(self, config: Choice) -> int:
        return ceil_div(self.down.outputs, config.tile[0]) * ceil_div(self.view.n, config.tile[1])

    def _images_in_turn(self, config: Choice) -> int:
        """For how many images a work-group takes the same tile, and so loads its weights only once."""
        if config.stages == 1 and not self.has_costly_weights:
            return 1
        at_once = self.shape(config).resident * self.target.compute_units // self._tiles_in_an_image(config)
        return ceil_div(self.geometry.images, at_once) if at_once else 1

    def work(self, config: Choice) -> tuple[float, float, float]:
        """For one tile: its instructions, its bytes to and from work-group memory, and its bytes of input."""
        shape, view, (rows, cols, _) = self.shape(config), self.view, self.tile(config)
        own, size, patch = shape.filter, view.a.dtype.size, math.prod(shape.patch)
        loads = shape.fill.piece // shape.fill.access if shape.fill.access else 3 * shape.fill.piece
        fill = own.items * (20 * shape.fill.rounds + shape.fill.pieces * (6 + loads))
        stores = 1 if view.outputs[0].row_major else 3 * shape.run
        drain = rows * cols * (view.epilogue_work + (10 + 8 * bool(shape.sums_pitch) + stores) / shape.run)
        weights = own.weight_instructions / self._images_in_turn(config)
        regrouped = 2 * rows * cols * view.accumulator.size * bool(shape.sums_pitch)
        traffic = own.traffic + 2 * patch * size + regrouped + rows * cols * view.element_bytes
        inside = min(shape.patch[0], self.down.size) * self.along.size * shape.patch[2]
        return 100 * own.items + fill + weights + own.instructions + drain, traffic, inside * size

    def seconds(self, config: Choice) -> float:
        shape, view, target = self.shape(config), self.view, self.target
        instructions, traffic, fetched = self.work(config)
        tiles = self.geometry.images * self._tiles_in_an_image(config)
        each = ceil_div(tiles, target.compute_units)
        busy = each * max(instructions / 110, traffic / 110, fetched / 24)
        alone = 1200 * ceil_div(shape.fill.pieces, shape.fill.batch) + 2 * instructions / shape.filter.items
        waiting = alone * max(1, each / shape.resident)
        memory: float = self.geometry.input_bytes + view.count * view.m * view.n * view.element_bytes
        sector = (
            min(shape.patch[2], view.n) * view.a.dtype.size if shape.fill.access and config.tile[1] < view.n else 128
        )
        memory *= (round_up(sector, 32) + 8) / (sector + 8) * target.clock_hz / (0.9 * target.bandwidth)
        return GPU_LAUNCH_SECONDS + math.cbrt(busy**3 + waiting**3 + memory**3) / target.clock_hz

    def parts(self, config: Choice) -> Parts:
        shape, own, geometry, view = self.shape(config), self.filter_parts(config), self.geometry, self.view
        constants: dict[str, int | DType] = {
            "Input": geometry.x.dtype,
            "kTileM": self.tile(config)[0],
            "kOutputWidth": self.along.outputs,
            "kChannels": geometry.channels,
            "kFilters": geometry.filters,
        }
        for name, axis in (("Y", self.down), ("X", self.along)):
            constants |= {f"kTaps{name}": axis.taps, f"kStride{name}": axis.stride, f"kDilation{name}": axis.dilation}
        constants |= dict(zip(("kPatchHeight", "kPatchWidth", "kPatchChannels"), shape.patch, strict=True))
        constants |= {
            "kPatchPitch": shape.filter.pitch,
            "kPatchLeft": self.along.padding[0],
            "kCopiedWidth": self._copied_width(shape.patch[1]),
            "kPiece": shape.fill.piece,
            "kAccess": shape.fill.access,
            "kCopiesAhead": shape.fill.copies_ahead,
            "kLinesTogether": shape.fill.lines_together,
            "kBatch": shape.fill.batch,
            "kStages": config.stages,
            "kRun": shape.run,
            "kWholeRuns": view.n % shape.run == 0,
            "kSumsPitch": shape.sums_pitch,
            "kRowMajor": view.outputs[0].row_major,
            "kGroupsPerUnit": shape.resident,
        }
        groups = self._tiles_in_an_image(config) * ceil_div(geometry.images, self._images_in_turn(config))
        return own._replace(
            constants=constants | dict(own.constants),
            fields=self._fields(),
            cpp_type=instance("stencil::Lines", "Config", own.cpp_type),
            max_groups=min(groups, MAX_GROUPS),
        )

    def _fields(self) -> list[Field]:
        geometry, x, w, down, along = self.geometry, self.geometry.x, self.geometry.w, self.down, self.along
        extents = down.size, along.size, geometry.groups * geometry.channels
        steps = (*(0, *x.space)[-2:], self.channel_stride)
        strides = [step if extent > 1 else 0 for step, extent in zip(steps, extents, strict=True)]
        images = struct.pack("=2q6i", 0, x.outer, *strides, down.size, extents[2], down.padding[0])
        filter_stride = w.group if geometry.filters == 1 else w.outer
        channel_stride = w.channel if geometry.channels > 1 else 0
        filters = struct.pack("=q4i", 0, filter_stride, tap_stride(geometry), channel_stride, self.view.n)
        return [
            Field("x", instance("stencil::Images", x.dtype.cpp), images, slots=(Slot(x.argument, x.offset),)),
            Field("w", instance("stencil::Filters", w.dtype.cpp), filters, slots=(Slot(w.argument, w.offset),)),
        ]
