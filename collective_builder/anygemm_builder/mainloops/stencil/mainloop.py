"""Candidates for the `stencil` mainloop, which convolves directly."""

from collections.abc import Iterator, Mapping
from typing import cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.mainloops.helpers import (
    GPU_LAUNCH_SECONDS,
    options,
    overlapped,
    owner_constants,
    tile_constants,
    with_defaults,
)
from anygemm_builder.mainloops.rules import blocks_divide_tile, fixed_rules, within_limits
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import MAX_GROUPS, Cut

from .channels import Channels
from .planes import Planes
from .planner import Parts, Planner
from .views import CHANNELS, PLANES, View

_PLANNERS: dict[str, type[Planner]] = {PLANES: Planes, CHANNELS: Channels}
_MOST_TAPS = 49
"""The most taps that are unrolled by default. A larger filter is taken in chunks."""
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


def _items(config: Choice, target: Target) -> int:
    return 1 if target.vector_bytes else config.tile[0] // config.block[0] * (config.tile[1] // config.block[1])


def _owners(config: Choice, planner: Planner, parts: Parts) -> int:
    """How many running results a sink that reduces needs for a row: one for each lane, or else for each span."""
    return parts.run if planner.simd else config.tile[1] // parts.run


def _shared_bytes(config: Choice, planner: Planner, parts: Parts) -> int:
    for_sink = planner.view.sink_bytes(config.tile[0], _owners(config, planner, parts), config.tile[1])
    return 0 if planner.simd else parts.shared_bytes + (for_sink + 32 if planner.view.sink.reductions else 0)


class Stencil(Mainloop):
    """The mainloop for one convolution. In its configs, a tile's third side is the most taps that are unrolled."""

    name = "stencil"
    has_room_for_tiles = True
    atoms = tuple(each.atom for each in _PLANNERS.values())

    def __init__(self, views: Mapping[str, Problem]) -> None:
        self._views = cast(Mapping[str, View], views)
        self.rules = (*fixed_rules(_FIXED), blocks_divide_tile, self._fits_target)

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        return None if self._views else Refusal("there is nothing to add up")

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return False

    def view(self, config: Choice, problem: Problem) -> View:
        return self._views[config.atom]

    def _planner(self, name: str, target: Target) -> Planner:
        return _PLANNERS[name](self._views[name], target)

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if config.atom not in self._views:
            return Refusal("the channels atom needs one filter for each channel, and the channels of x adjacent")
        if config.tile[2] > 256:
            return Refusal("at most 256 taps are unrolled")
        planner = self._planner(config.atom, target)
        if refusal := planner.refuses(config):
            return refusal
        shared_bytes = _shared_bytes(config, planner, planner.parts(config)) if planner.view.sink.reductions else 0
        return within_limits(_items(config, target), shared_bytes, target)

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        base = with_defaults(request, _FIXED)
        for name in options(request.atom, self._views):
            # An atom that has no view still gets candidates, so that a rule can say why.
            shapes = self._planner(name if name in self._views else PLANES, target).shapes()
            chosen = {(request.tile or (*tile, _MOST_TAPS), request.block or block): None for tile, block in shapes}
            yield from (base.completed(atom=name, tile=tile, block=block) for tile, block in chosen)

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        planner = self._planner(config.atom, target)
        view, lanes, simd, cost = planner.view, planner.lanes, planner.simd, planner.cost(config)
        unit = config.block if simd else config.tile[:2]
        outputs = view.count * round_up(view.m, unit[0]) * round_up(view.n, unit[1])
        storing = problem.epilogue_work + 4 + (lanes if simd and not view.outputs[0].access else 0)
        tiles = view.count * ceil_div(view.m, config.tile[0]) * ceil_div(view.n, config.tile[1])
        work = outputs * (cost.instructions + storing) + tiles * (200 * lanes if simd else 20000)
        rate = min(tiles, target.compute_units) * target.clock_hz * (lanes if simd else 100)
        memory = (view.geometry.input_bytes + view.count * view.m * view.n * view.element_bytes) * cost.waste
        launches = (4e-6 if target.kind == "cpu" else GPU_LAUNCH_SECONDS) * (1 + len(view.preparation))
        return overlapped(work / rate, memory / (0.85 * target.bandwidth)) + launches

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        view = cast(View, problem)
        planner = _PLANNERS[config.atom](view, target)
        parts = planner.parts(config)
        return KernelParts(
            headers=[planner.atom.header],
            constants=tile_constants(config, view)
            | parts.constants
            | owner_constants(view, _owners(config, planner, parts), parts.run),
            fields=parts.fields,
            mainloop=planner.atom.cpp_type,
            tiling=view.tiling(Cut(config.tile)),
            items=_items(config, target),
            shared_bytes=_shared_bytes(config, planner, parts),
            run=1 if planner.simd else parts.run,
            simd=planner.simd,
            max_groups=64 * target.compute_units if planner.simd else MAX_GROUPS,
        )
