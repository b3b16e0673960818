"""The shapes of the `sm90` mainloop for numbers that wgmma does not take as they are."""

from collections.abc import Hashable, Iterator, Sequence

from anygemm import Config, Target
from anygemm.plugin import Choice, Operand, Problem, round_up

from .atoms import SPLIT_TF32, WIDE_ATOMS
from .sm90 import Sm90
from .sm90_rules import LOW_HEIGHTS
from .sm90_schedules import TRIANGLE


class _Lopsided(Sm90):
    """The base of both shapes. The order in which their atoms add terms may depend on which operand is A."""

    def commutes(self, problem: Problem) -> bool:
        return False

    def swaps(self, problem: Problem) -> Sequence[bool]:
        return [False] if problem.batch_invariant and not self.commutes(problem) else super().swaps(problem)

    def atom_order(self, config: Choice, problem: Problem) -> Hashable:
        if self.commutes(problem):
            return None
        return config.swap, (config.tile, config.cluster) if config.schedule == TRIANGLE else None

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        """No configs where another mainloop is faster: plain tf32 if that is allowed, and `universal` for codes."""
        has_better = problem.precision == "tf32" or problem.has_codes
        return [] if has_better else super().general_configs(problem, target)


class Sm90Split(_Lopsided):
    """The shape for precision="tf32x3"; see `sm90/split.hpp`."""

    atoms = (SPLIT_TF32,)
    heights = (64, 128)
    widths = (16, 32, 64, 96, 128)
    general_tiles = ((128, 128), (128, 64), (64, 64), (64, 16))

    def supersedes(self, problem: Problem) -> Sequence[str]:
        return ("universal",)

    def atom_order(self, config: Choice, problem: Problem) -> Hashable:
        return super().atom_order(config, problem), config.tile[2]

    def tile_of(self, rows: int, cols: int, problem: Problem) -> tuple[int, int, int]:
        return rows, cols, 32


class Sm90Wide(_Lopsided):
    """The shape for f32, f64 and complex numbers, on the f64 matrix units; see `sm90/wide.hpp`."""

    atoms = WIDE_ATOMS
    widths = (8, 16, 24, 32, 48, 64, 96, 128)
    general_tiles = (
        *((rows, cols) for cols in (64, 48, 32) for rows in (256, 128)),
        *((64, 32), (64, 16), (128, 8), (64, 8), (32, 32), (32, 8), (16, 8)),
    )

    def step_columns(self, problem: Problem) -> int:
        return 8 if problem.outputs[0].dtype.size > 1 else 16  # a patch's line has 16 bytes at least

    def along_k(self, problem: Problem, operand: Operand) -> bool:
        return operand.row_major

    def commutes(self, problem: Problem) -> bool:
        return problem.accumulator.kind != "complex"

    def atom_order(self, config: Choice, problem: Problem) -> Hashable:
        """The warps of a low tile each take a part of every slab."""
        return super().atom_order(config, problem), (config.tile[0], config.tile[2]) if config.tile[0] < 64 else None

    def has_low_tiles(self, problem: Problem) -> bool:
        return problem.is_plain and not problem.batch_invariant

    def tiles(self, problem: Problem) -> Iterator[tuple[int, int, int]]:
        if self.has_low_tiles(problem) and problem.n <= 32:
            widths = dict.fromkeys((round_up(problem.n, 8), 8))
            yield from (self.tile_of(rows, cols, problem) for rows in LOW_HEIGHTS for cols in widths)
        yield from super().tiles(problem)

    def tile_of(self, rows: int, cols: int, problem: Problem) -> tuple[int, int, int]:
        if rows < 64:
            return rows, cols, 16384 // rows // self.stage_type(problem, problem.a).size
        return super().tile_of(rows, cols, problem)
