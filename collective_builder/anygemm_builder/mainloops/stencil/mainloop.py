"""Candidates for the `stencil` mainloop, which convolves directly."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.mainloops.helpers import options, owner_constants, tile_constants, with_defaults
from anygemm_builder.mainloops.rules import blocks_divide_tile, fixed_rules, one_of, within_limits
from anygemm_builder.model.config import Config
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import Cut

from .channels import Channels
from .depthwise import Depthwise
from .groups import Groups
from .planes import Planes
from .planner import Planner
from .views import CHANNELS, PLANES, View

_PLANNERS: dict[str, type[Planner]] = {each.name: each for each in (Planes, Channels, Depthwise, Groups)}
_MOST_TAPS = 49
"""The most taps that are unrolled by default. A larger filter is taken in chunks."""
_FIXED = {
    "split_k": 1,
    "cluster": (1, 1),
    "schedule": "tiled",
    "loaders": ("registers", "registers"),
    "store": "direct",
    "repack": (False, False),
    "producers": None,
}


def _owners(config: Choice, planner: Planner) -> int:
    """How many running results a sink that reduces needs for a row: one for each lane, or else for each span."""
    return planner.run(config) if planner.simd else config.tile[1] // planner.run(config)


def _shared_bytes(config: Choice, planner: Planner) -> int:
    if planner.simd:
        return 0
    view, (rows, cols, _) = planner.view, planner.tile(config)
    for_sink = view.sink_bytes(rows, _owners(config, planner), cols) + 32 if view.sink.reductions else 0
    return planner.shared_bytes(config) + for_sink


class Stencil(Mainloop):
    """The mainloop for one convolution. In its configs, a tile's third side is the most taps that are unrolled."""

    name = "stencil"
    has_room_for_tiles = True
    atoms = (Planes.atom, Channels.atom, Depthwise.name, Groups.name)

    def __init__(self, views: Mapping[str, Problem]) -> None:
        self._views = cast(Mapping[str, View], views)
        self._planners: dict[tuple[str, Target], Planner] = {}
        self.rules = (*fixed_rules(_FIXED), blocks_divide_tile, self._fits_target)

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        return None if self._views else Refusal("there is nothing to add up")

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return False

    def view(self, config: Choice, problem: Problem) -> View:
        return self._views[config.atom]

    def _planner(self, name: str, target: Target) -> Planner:
        if (name, target) not in self._planners:
            self._planners[name, target] = _PLANNERS[name](self._views[name], target)
        return self._planners[name, target]

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if config.atom not in self._views:
            needs = "zeros outside the image" if self._views[PLANES].geometry.border else _PLANNERS[config.atom].needs
            return Refusal(f"the {config.atom} atom needs {needs}")
        if config.tile[2] > 256:
            return Refusal("at most 256 taps are unrolled")
        planner = self._planner(config.atom, target)
        if refusal := one_of("stages", *planner.stages)(config, problem, target):
            return refusal
        return planner.refuses(config) or within_limits(planner.items(config), _shared_bytes(config, planner), target)

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        base = with_defaults(request, _FIXED)
        # The other atoms are written for GPUs. A CPU runs them only by name, which is how they are tested.
        suited = [name for name in self._views if target.kind != "cpu" or name in (PLANES, CHANNELS)]
        for name in options(request.atom, suited):
            # An atom that has no view still gets candidates, so that a rule can say why.
            planner = self._planner(name if name in self._views else PLANES, target)
            shapes = [(request.tile or (*tile, _MOST_TAPS), request.block or block) for tile, block in planner.shapes()]
            for (tile, block), stages in product(dict.fromkeys(shapes), options(request.stages, planner.stages)):
                yield base.completed(atom=name, tile=tile, block=block, stages=stages)

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        return self._planner(config.atom, target).seconds(config)

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        view = cast(View, problem)
        planner = _PLANNERS[config.atom](view, target)
        parts, run = planner.parts(config), planner.run(config)
        return KernelParts(
            headers=parts.headers,
            constants=tile_constants(config, view)
            | dict(parts.constants)
            | owner_constants(view, _owners(config, planner), run),
            fields=parts.fields,
            mainloop=parts.cpp_type,
            tiling=view.tiling(Cut(planner.tile(config))),
            items=planner.items(config),
            shared_bytes=_shared_bytes(config, planner),
            run=1 if planner.simd else run,
            simd=planner.simd,
            max_groups=64 * target.compute_units if planner.simd else parts.max_groups,
            definitions=parts.definitions,
        )
