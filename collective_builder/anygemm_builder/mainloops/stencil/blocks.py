"""What the stencil atoms that serve every device and type have in common.

On a GPU, each work-item takes one block of the tile. On a CPU, a lone work-item takes them all in turn.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from anygemm_builder.mainloops.atoms import Atom
from anygemm_builder.mainloops.contract import Choice
from anygemm_builder.mainloops.helpers import GPU_LAUNCH_SECONDS, overlapped
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target

from .planner import Planner
from .views import View


class Cost(NamedTuple):
    instructions: float
    """The instructions for each element of the result, or with SIMD for each vector."""
    waste: float
    """The bytes that are moved for each byte that is needed."""


class Blocks(Planner):
    atom: ClassVar[Atom]

    def __init__(self, view: View, target: Target) -> None:
        super().__init__(view, target)
        self.lanes = max(1, (target.vector_bytes or 16) // view.accumulator.size)

    @abstractmethod
    def cost(self, config: Choice) -> Cost: ...

    def items(self, config: Choice) -> int:
        return 1 if self.simd else config.tile[0] // config.block[0] * (config.tile[1] // config.block[1])

    def seconds(self, config: Choice) -> float:
        view, target, lanes, simd, cost = self.view, self.target, self.lanes, self.simd, self.cost(config)
        unit = config.block if simd else config.tile[:2]
        outputs = view.count * round_up(view.m, unit[0]) * round_up(view.n, unit[1])
        storing = view.epilogue_work + 4 + (lanes if simd and not view.outputs[0].access else 0)
        tiles = view.count * ceil_div(view.m, config.tile[0]) * ceil_div(view.n, config.tile[1])
        work = outputs * (cost.instructions + storing) + tiles * (200 * lanes if simd else 20000)
        rate = min(tiles, target.compute_units) * target.clock_hz * (lanes if simd else 100)
        memory = (view.geometry.input_bytes + view.count * view.m * view.n * view.element_bytes) * cost.waste
        launches = (4e-6 if target.kind == "cpu" else GPU_LAUNCH_SECONDS) * (1 + len(view.preparation))
        return overlapped(work / rate, memory / (0.85 * target.bandwidth)) + launches
