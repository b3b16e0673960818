"""Candidates for the `sm90` mainloop: TMA, wgmma, and persistent warp groups that specialise."""

import heapq
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

from anygemm import Config, Target
from anygemm.plugin import (
    Choice,
    Operand,
    Problem,
    ceil_div,
    dtypes,
    options,
    pass_seconds,
    round_up,
    slice_count,
    split_options,
)

from . import sm90_cost
from .atoms import WARP_MMA, promotes
from .quantized import CODES, encoding_of, expanding_instructions
from .sm90_kernel import BARRIER_BYTES, STAGED, best_store, columns_share_scale, sink_bytes
from .sm90_registers import (
    COOPERATIVE,
    LOADER_REGISTERS,
    PINGPONG,
    register_budget,
)
from .sm90_rules import LOW_HEIGHTS, WIDEST_WARP_MMA, Sm90Rules
from .tensor_cores import (
    CP_ASYNC,
    REALIGN,
    TMA,
    chunks_in_flight,
    code_stages,
)

_HEIGHTS = (64, 128, 192, 256)
_WIDTHS = (16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
_GENERAL_TILES = ((128, 256), (128, 128), (256, 64), (64, 128), (64, 64), (64, 32), (64, 16))
_GENERAL_CODE_TILES = (
    (256, 128),
    (128, 256),
    (128, 128),
    (128, 64),
    (128, 16),
    (64, 64),
    (64, 32),
    (64, 16),
    (32, 16),
    (16, 16),
)
_CUTS_KEPT = 12
_MAX_STAGES = 16


class Sm90(Sm90Rules):
    def swaps(self, problem: Problem) -> Sequence[bool]:
        if (problem.a.codes or problem.b.codes) and any(each.staged(problem) for each in self.records):
            for swap, seen in ((False, problem), (True, problem.transposed())):
                if self.can_stage_codes(seen, seen.a):  # only A can be expanded in registers
                    return [swap]
            if problem.batch_invariant:
                return [False]
        # A tile is at least 64 rows high but may be 16 columns wide, so a short side does better as columns.
        natural = not problem.outputs[0].row_major
        return [natural, not natural] if (problem.n if natural else problem.m) <= 48 else [natural]

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        """One chain of instructions runs through all of K, except for fp8, whose sums are promoted after each slab."""
        if config.tile[0] < 64:  # its warps each take a part of every slab
            return config.tile[0], config.tile[2]
        if self.atom_for(problem).takes_codes:
            return config.swap, columns_share_scale(config, problem.transposed() if config.swap else problem)
        if promotes(self.atom_for(problem)):
            return config.tile[2]
        if self.stage_type(problem, problem.a) is dtypes.F32:  # TMA rounds to tf32, and threads do not
            return tuple(each == TMA for each in config.loaders[:: -1 if config.swap else 1])
        return code_stages(config)

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        if not self.usable_atoms(problem, target):
            return []
        if problem.a.codes or problem.b.codes:
            return self._general_for_codes(problem)
        widest = 128 if promotes(self.atom_for(problem)) else 256
        if problem.is_paired:  # a tile has the columns of both halves
            problem = replace(problem, b=replace(problem.b, abreast=True))
        found = []
        for rows, cols in _GENERAL_TILES:
            is_tall, fits = rows > 2 * cols > 64, rows < problem.m + 64 and cols < 2 * problem.n
            if cols <= 32 or (fits and cols <= widest and (problem.n <= cols or not is_tall)):
                found.append(Config(tile=self._tile(rows, cols, problem), schedule=COOPERATIVE, cluster=(1, 1)))
        if problem.m > 128 and not all(problem.ragged):  # lists have no clusters
            found.append(found[0].completed(cluster=(2, 1)))
        if (problem.is_paired or problem.sink.reduces_rows) and min(problem.m, problem.n) > 128:
            # Their epilogues are long, and are best hidden under the other consumer's multiply.
            cluster = (1, 1) if all(problem.ragged) else None
            for sides in ((128, 128), (192, 128) if problem.is_paired else (128, 192)):
                found.append(Config(tile=self._tile(*sides, problem), schedule=PINGPONG, cluster=cluster))
        return found

    def _general_for_codes(self, problem: Problem) -> list[Config]:
        swap = self.swaps(problem)[0] and type(problem) is Problem
        seen = problem.transposed() if swap else problem
        sides = _GENERAL_TILES[1:] if promotes(self.atom_for(seen)) else _GENERAL_CODE_TILES
        tiles = [self._tile(rows, cols, seen) for rows, cols in sides if cols < 2 * seen.n or cols == 16]
        return [Config(tile=tile, schedule=COOPERATIVE, cluster=(1, 1)) for tile in tiles]

    def supersedes(self, problem: Problem) -> Collection[str]:
        if problem.a.codes or problem.b.codes:
            return ("universal",)
        converts = any(x.dtype is not self.stage_type(problem, x) for x in (problem.a, problem.b))
        turns = any(x.row_major != self.along_k(problem, x) for x in (problem.a, problem.b))
        return ("universal",) if converts or turns else ("sm80", "universal")

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """There are too many ways to cut the problem to try each in every cluster, so the cuts are ranked first."""
        cuts = list(self._cuts(problem, target, request))
        if not cuts and request.block:  # which no usual tile is made of, so try it as a tile of its own
            slab = 128 // self.stage_type(problem, problem.a).size
            yield from self.configs(problem, target, request.completed(tile=(*request.block, slab)))
        for cut in cuts if request.tile else self._most_promising(cuts, problem, target):
            (rows, cols, _), clusters = cast(Choice, cut).tile, [(1, 1)]
            if cut.loaders == (TMA, TMA):  # which can share a load between two tiles, if there are two
                clusters += [each for each, fits in (((2, 1), problem.m > rows), ((1, 2), problem.n > cols)) if fits]
            yield from (cut.completed(cluster=cluster) for cluster in options(request.cluster, clusters))

    def _most_promising(self, cuts: list[Config], problem: Problem, target: Target) -> list[Config]:
        traffic = self._traffic(problem)

        def estimate(cut: Config) -> float:
            second_pass = pass_seconds(0, target) * target.clock_hz if cut.split_k != 1 else 0
            cycles = sm90_cost.cycles(self.demands(cast(Choice, cut), problem, target, traffic))
            return sm90_cost.with_walks(cycles, cast(Choice, cut), problem, target) + second_pass

        # If every cut is refused, some are kept so that the user learns why.
        valid = [each for each in cuts if not self._fits_target(cast(Choice, each), problem, target)]
        return heapq.nsmallest(_CUTS_KEPT, valid, estimate) or cuts[:_CUTS_KEPT]

    def _cuts(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """A config for each tile, split of K and schedule, with no cluster chosen yet."""
        loaders = request.loaders or tuple(
            self.thread_loader(problem, each) if self._tma_obstacle(problem, each) else TMA
            for each in (problem.a, problem.b)
        )
        whole_store = best_store(problem)
        split_store = STAGED if problem.sink.for_partial_sums().refuses_store(TMA) else TMA  # to the workspace
        base = request.completed(loaders=loaders, cluster=request.cluster or (1, 1))
        # Loads that pass through L1 need the room that more stages would take from it.
        most_stages = _MAX_STAGES if set(loaders) <= {TMA, CP_ASYNC} else 6 if loaders == (CODES, TMA) else 4
        for tile in options(request.tile, self._tiles(problem)):
            is_narrow = loaders[0] == CODES and (tile[1] <= 16 or tile[0] < 64)
            atom = request.atom or (WARP_MMA.name if is_narrow else "wgmma")
            needs_threads = not set(loaders) <= {TMA, CODES}
            teams = options(request.producers, [1, 2] if needs_threads or tile[0] < 64 else [1])
            tiles = problem.count * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])
            deepest = 4 if is_narrow and tile[2] >= 256 else most_stages
            stage_bytes = self.stage_bytes(tile, loaders, problem)
            patches = 4 * (3 if tile[0] == 192 else 2) * 2048 if problem.sink.stores else 0
            for split_k in split_options(request, problem.k, tile[2], tiles, target.compute_units, 2):
                store = request.store or (split_store if slice_count(problem.k, tile[2], split_k) > 1 else whole_store)
                schedules = [COOPERATIVE, PINGPONG] if tiles * split_k > target.compute_units else [COOPERATIVE]
                for schedule, producers in product(options(request.schedule, schedules), teams):
                    sink = sink_bytes(tile[0] * (2 if schedule == PINGPONG else 1), tile[1], problem)
                    fitting = (target.shared_bytes - BARRIER_BYTES - patches - sink) // stage_bytes
                    stages = request.stages or max(2, min(deepest, fitting)) // producers * producers
                    height = (
                        tile[0] if schedule == PINGPONG else tile[0] // 2 if tile[0] % 128 == 0 else min(64, tile[0])
                    )
                    block = request.block or (height, tile[1])
                    if request.tile or not request.block or self._is_made_of(tile, block, schedule):
                        yield base.completed(
                            atom=atom,
                            tile=tile,
                            block=block,
                            stages=stages,
                            store=store,
                            split_k=split_k,
                            schedule=schedule,
                            producers=producers,
                        )

    def _tiles(self, problem: Problem) -> Iterator[tuple[int, int, int]]:
        if problem.n <= WIDEST_WARP_MMA and self.can_stage_codes(problem, problem.a):
            yield from (self._tile(rows, round_up(problem.n, 16), problem) for rows in LOW_HEIGHTS)
        for rows in _HEIGHTS:
            for cols in _WIDTHS:
                if rows < problem.m + 64 and (cols < 2 * problem.n or cols == 16) and rows * cols <= 256 * 192:
                    yield self._tile(rows, cols, problem)

    def _tile(self, rows: int, cols: int, problem: Problem) -> tuple[int, int, int]:
        """Each slab has a fixed cost in barriers, which a small tile must spread over more of K."""
        slab = 128 // self.stage_type(problem, problem.a).size
        atom = self.atom_for(problem)
        if atom.takes_codes or (problem.batch_invariant and promotes(atom)):
            return rows, cols, slab
        if self.can_stage_codes(problem, problem.a):
            if rows < 64 and self.along_k(problem, problem.b):
                return rows, cols, 512
            return rows, cols, 256 if rows + cols <= 160 else 128 if cols <= 128 else 64
        return rows, cols, slab * (2 if rows + cols <= 128 and problem.k > 4 * slab else 1)

    def _traffic(self, problem: Problem) -> tuple[sm90_cost.Traffic, ...]:
        size = self.stage_type(problem, problem.a).size

        def of(x: Operand) -> sm90_cost.Traffic:
            plain = size, self.along_k(problem, x), x.matrix.line_alignment, self.access_bytes(problem, x)
            if x.codes:
                return sm90_cost.Traffic(*plain, encoding_of(x).bytes_a_weight, expanding_instructions(x))
            return sm90_cost.Traffic(*plain)

        return of(problem.a), of(problem.b)

    def demands(
        self, config: Choice, problem: Problem, target: Target, traffic: tuple[sm90_cost.Traffic, ...] = ()
    ) -> sm90_cost.Demands:
        """What the cost model needs to know of a config. A caller with many configs works out `traffic` once."""
        atom = self.atom_for(problem)
        spare = register_budget(config, atom, problem)[0] - LOADER_REGISTERS if REALIGN in config.loaders else 0
        return sm90_cost.demands(
            config, atom, problem, target, traffic or self._traffic(problem), chunks_in_flight(spare)
        )

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        cycles = sm90_cost.cycles(self.demands(config, problem, target))
        return sm90_cost.with_walks(cycles, config, problem, target) / target.clock_hz
