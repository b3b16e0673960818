"""The stencil atom for groups of a few channels, on a GPU's matrix instruction; see `stencil/groups.hpp`."""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

from anygemm_builder.mainloops.arrangement import places
from anygemm_builder.mainloops.atoms import Atom, Types
from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.mainloops.gpu_atoms import FORMS, instruction_of, matrix_atoms
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import instance

from .lines import WHOLE_LINES, Filter, Lines
from .planner import Parts, TileAndBlock
from .views import GROUPS, WIDEST_GROUP


def instruction_for(types: Types, target: Target) -> Atom | None:
    """The record of the target's matrix instruction for these 16-bit floats. A CPU gets the software form of one."""
    records = [each.software for each in FORMS] if target.kind == "cpu" else matrix_atoms(target.features)
    return next((each for each in records if types.a.size == 2 and types in (each.types or ())), None)


class Groups(Lines):
    name = GROUPS
    needs = f"several groups of an even number of channels, up to {WIDEST_GROUP}; {WHOLE_LINES}"
    has_costly_weights = True

    @cached_property
    def _record(self) -> Atom | None:
        view = self.view
        return instruction_for(Types(view.a.dtype, view.b.dtype, view.accumulator), self.target)

    @property
    def record(self) -> Atom:
        return cast(Atom, self._record)

    def shapes(self) -> Iterator[TileAndBlock]:
        groups, filters = self.geometry.groups, self.geometry.filters
        counts = sorted({min(groups, each) for each in (1, 2, 3, 4, 6, 8, 16)})
        for lines in self.heights(1):
            rows = ceil_div(lines, ceil_div(lines, 8))
            yield from (((round_up(lines, rows), count * filters), (rows, filters)) for count in counts)

    def refuses(self, config: Choice) -> Refusal | None:
        if not self._record:
            return Refusal("the groups atom needs a matrix instruction, and x and w both in f16 or both in bf16")
        if config.block[0] > 16 or config.block[1] != self.geometry.filters:
            return Refusal(f"a block has at most 16 lines, and the {self.geometry.filters} filters of one group")
        if self.geometry.taps > config.tile[2]:
            return Refusal(f"the groups atom unrolls all {self.geometry.taps} taps, which is more than the tile allows")
        return super().refuses(config)

    def _has_paired_weights(self) -> bool:
        """Whether each two channels of a filter are one aligned word."""
        w = self.geometry.w
        return w.matrix((1, 0), (2, w.channel), w.outer, w.group, *w.space).access >= 2

    def filter(self, config: Choice) -> Filter:
        geometry, record, down, along = self.geometry, self.record, self.down, self.along
        (lines, cols, _), rows, (m, n, k) = config.tile, config.block[0], record.shape
        groups, depth = cols // geometry.filters, along.taps * geometry.channels
        items, steps = groups * ceil_div(geometry.filters, m) * record.lanes, ceil_div(depth, k)
        a, b, sums = (2 ** len(record.layouts[name].element_steps) for name in ("a", "b", "sums"))

        # Eight pixels' reads fall in different banks if they are an odd number of 16-byte pieces apart.
        piece = 8 if along.stride % 2 else 4
        pitch = (ceil_div(groups * geometry.channels, piece) | 1) * piece

        blocks = items * (lines // rows) * ceil_div(along.outputs, n)
        reads = min(rows * down.taps, (rows - 1) * down.stride + down.reach) * ceil_div(depth * b, 2 * k)
        puts = rows * ceil_div(sums * min(m, round_up(geometry.filters, m // 2)), m)
        # An instruction keeps the matrix unit as busy as so many plain ones would keep theirs.
        multiplies = rows * down.taps * steps * max(1, 4 * m * n * k / (2 * (record.rate or 128)))
        weights = down.taps * steps * a // 2
        in_software = items * (a + b) * self.view.accumulator.size if self.target.kind == "cpu" else 0
        return Filter(
            items=items,
            width=round_up(along.outputs, n),
            pitch=pitch,
            run=0,
            registers=weights + max(rows * sums + 7 * steps + 16, 44),
            kept=weights,
            shared_bytes=round_up(in_software, 16),
            instructions=blocks * max(multiplies, reads + puts + rows * down.taps * steps + 20),
            traffic=blocks * 4 * (reads + puts / 2),
            weight_instructions=items * weights * (5 if self._has_paired_weights() else 10),
        )

    def filter_parts(self, config: Choice) -> Parts:
        record = self.record
        lines = ["static constexpr int kM = {}, kN = {}, kK = {};".format(*record.shape)]
        for name, layout in record.layouts.items():
            lanes, elements = places(layout.lane_steps), places(layout.element_steps)
            lines += [f"struct {name.title()} {{", f"  using Lanes = {lanes};", f"  using Elements = {elements};", "};"]
        usings = ["using universal::Places;", "using universal::Steps;"]
        return Parts(
            instance("stencil::Groups", "Config", "Layouts", instruction_of(record)),
            [record.header, "stencil/groups.hpp"],
            {"kPairedWeights": self._has_paired_weights()},
            definitions="\n".join([*usings, "struct Layouts {", *(f"  {line}" for line in lines), "};"]),
        )
