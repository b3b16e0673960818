"""The rules that a config of the `sm90` mainloop must meet."""

from anygemm import Target
from anygemm.plugin import Choice, Problem, Refusal, TurnedWindows, blocks_divide_tile, one_of, within_limits

from .atoms import WARP_MMA, WIDE_ATOMS, rounds_to_tf32
from .quantized import CODES, SCALED_SLAB
from .sm90_kernel import Sm90Kernel
from .sm90_registers import LOADER_REGISTERS, consumer_count, needed_registers, register_budget, warp_groups
from .sm90_schedules import COOPERATIVE, PINGPONG, SCHEDULES, suits_schedule
from .sm90_stores import SINKS, STAGED, tma_store_obstacle
from .tensor_cores import CP_ASYNC, THREAD_LOADERS, TMA
from .tensor_map import turned_block_bytes

LOW_HEIGHTS = (16, 32)
"""The tile heights below one wgmma's 64 rows. Only atoms whose warps multiply by themselves take them."""
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
WIDEST_WARP_MMA = 32
_MOST_TURNED_BLOCKS = 4
"""The producer keeps the tap and the channel of each block in registers."""


class Sm90Rules(Sm90Kernel):
    def __init__(self) -> None:
        self.rules = (
            one_of("schedule", *SCHEDULES),
            one_of("store", *SINKS),
            one_of("loaders", TMA, *THREAD_LOADERS),
            one_of("producers", 1, 2),
            one_of("cluster", *CLUSTERS),
            blocks_divide_tile,
            self._shapes_suit_instructions,
            suits_schedule,
            self._fits_target,
            self.loaders_suit_operands,
            self._tma_reaches,
            self._rounds_alike_at_every_m,
            self._atom_suits_codes,
            self._suits_pair,
        )

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        if "tma" not in self.features(target):
            return Refusal(
                f"this pipeline runs only on SM90, with TMA and wgmma; {target.name} is {target.architecture}"
            )
        return None

    def step_columns(self, problem: Problem) -> int:
        """A tile's width is a multiple of this."""
        is_simple = problem.b.dtype.size == 2 and not (problem.a.codes or problem.is_paired or problem.sink.reductions)
        has_own_lines = self.along_k(problem, problem.b) and problem.outputs[0].dtype.size > 1
        return 8 if is_simple and has_own_lines and not self._tma_obstacle(problem, problem.b) else 16

    def can_share(self, tile: tuple[int, int, int], cluster: tuple[int, int], problem: Problem) -> bool:
        """Whether the blocks of a cluster can each load a share of a stage for all."""
        for operand, side, sharers in ((problem.a, tile[0], cluster[1]), (problem.b, tile[1], cluster[0])):
            lines = side // (2 if operand.abreast else 1) if self.along_k(problem, operand) else tile[2]
            if sharers > 1 and (tile[0] < 64 or lines % (8 * sharers)):
                return False
        return True

    def _shapes_suit_instructions(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        (rows, cols, slab), block = config.tile, config.block
        depth = 128 // self.stage_type(problem, problem.a).size
        is_wide, step = self.atom_for(problem) in WIDE_ATOMS, self.step_columns(problem)
        depth = depth if is_wide else depth // 2
        if (is_wide or config.atom == WARP_MMA.name) and rows in LOW_HEIGHTS and config.schedule == COOPERATIVE:
            least = 1024 // rows if is_wide else 128
            is_one_block = block == (rows, cols) and cols % step == 0 and slab % least == 0
            if not is_one_block or (slab > 256 and (is_wide or not self.along_k(problem, problem.b))):
                return Refusal(f"a tile of under 64 rows must be one block, by multiples of {least} that TMA can load")
            if is_wide and not problem.is_plain:
                return Refusal("a tile of under 64 rows takes only a plain product")
        elif block[0] % 64 or cols % step or max(rows, cols, slab) > 256 or slab % depth:
            return Refusal(f"a tile must be a multiple of 64x{step}x{depth}, and at most 256 each way")
        if not self.can_share(config.tile, config.cluster, problem):
            return Refusal("a cluster needs tiles of 64 rows or more, and each block must load whole eights of lines")
        if not self._is_made_of(config.tile, block, config.schedule):
            return Refusal("a warp group's block spans the tile's columns, and under pingpong its rows too")
        if config.producers > 1 and (config.loaders == (TMA, TMA) or config.stages % config.producers):
            return Refusal("two producers need a loader that uses threads, and an even number of stages")
        return None if 2 <= config.stages <= 64 else Refusal("needs 2 to 64 stages")

    @staticmethod
    def _is_made_of(tile: tuple[int, int, int], block: tuple[int, int], schedule: str) -> bool:
        return block[1] == tile[1] and (block[0] == tile[0] if schedule == PINGPONG else tile[0] % block[0] == 0)

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if (consumers := consumer_count(config)) > 3:
            return Refusal(f"needs {consumers} consumer warp groups; there are registers for 3")
        if refusal := within_limits(128 * warp_groups(config), self._shared_bytes(config, problem, 1), target):
            return refusal
        if config.tile[1] > {4: 192, 5: 128}.get(warp_groups(config), 256):
            return Refusal("one wgmma must fit in the registers that a thread starts with, before any are moved")
        atom = self.atom_for(problem)
        for_producers, limit = register_budget(config, atom, problem)
        rows = config.tile[0] // 16 * problem.a.row_words if config.loaders[0] == CP_ASYNC else 0
        if rows and rows + LOADER_REGISTERS - 8 > for_producers:
            return Refusal(f"a producer's thread has no {rows} registers for the rows that it looks up")
        needed = needed_registers(config, atom, problem)
        return Refusal(f"needs about {needed} registers in a thread; {limit} are available") if needed > limit else None

    def _tma_reaches(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        for name, operand, loader in zip("AB", (problem.a, problem.b), config.loaders, strict=True):
            if loader == TMA and (obstacle := self._tma_obstacle(problem, operand)):
                return Refusal(f"TMA cannot load {name}: {obstacle}")
        for operand, rows, loader in zip((problem.a, problem.b), config.tile[:2], config.loaders, strict=True):
            if isinstance(operand, TurnedWindows):
                blocks = rows * operand.dtype.size // turned_block_bytes(operand.windows, rows)
                if loader != TMA or blocks > _MOST_TURNED_BLOCKS:
                    return Refusal(f"only TMA reads across the windows, in up to {_MOST_TURNED_BLOCKS} blocks a stage")
        if problem.b.indirect and config.loaders[1] != TMA:
            return Refusal("after a swap, only TMA can load a convolution's windows")
        if config.cluster != (1, 1) and config.loaders != (TMA, TMA):
            return Refusal("a cluster shares its loads by multicast, which only TMA can do")
        if problem.sink.reduces_rows and config.cluster[1] > 1:
            return Refusal("a cluster's blocks must have rows of their own to reduce")
        if config.store == TMA and (obstacle := tma_store_obstacle(problem)):
            return Refusal(f"TMA cannot store the result: {obstacle}")
        if config.store == STAGED and not problem.outputs[0].access:
            return Refusal("a staged store needs the result's rows contiguous")
        return None

    def _rounds_alike_at_every_m(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if problem.batch_invariant and rounds_to_tf32(self.atom_for(problem)):
            for operand, loader in zip((problem.a, problem.b), config.loaders, strict=True):
                if loader != TMA and not operand.irregularity:
                    return Refusal("TMA rounds to tf32 and threads do not, so batch_invariant=True needs it throughout")
        return None

    def _atom_suits_codes(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if self.atom_for(problem).takes_codes and (config.loaders != (TMA, TMA) or config.tile[2] != SCALED_SLAB):
            return Refusal(f"codes that are multiplied as they are need TMA, and slabs of {SCALED_SLAB}")
        if config.atom == WARP_MMA.name and (config.loaders[0] != CODES or config.tile[1] > WIDEST_WARP_MMA):
            return Refusal(f"the {config.atom} atom needs the loader {CODES!r}, and at most {WIDEST_WARP_MMA} columns")
        return None

    def _suits_pair(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if problem.repeats_tiles and config.schedule == PINGPONG:
            return Refusal("one warp group must multiply a tile by both halves of this Pair, so they cannot take turns")
        multiple = self.pair_columns(problem)
        if problem.b.abreast and (config.loaders[1] != TMA or config.tile[1] % multiple):
            return Refusal(f"TMA loads both halves of this Pair into one tile, of a multiple of {multiple} columns")
        return None
