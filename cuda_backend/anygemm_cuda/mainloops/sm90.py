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
    options,
    pass_seconds,
    round_up,
    slice_count,
    split_options,
)

from . import sm90_cost
from .atoms import WARP_MMA, WIDE_ATOMS, promotes, rounds_to_tf32
from .quantized import CODES, encoding_of, expanding_instructions
from .sm90_kernel import BARRIER_BYTES, columns_share_scale, sink_bytes
from .sm90_registers import LOADER_REGISTERS, register_budget
from .sm90_rules import CLUSTERS, LOW_HEIGHTS, WIDEST_WARP_MMA, Sm90Rules
from .sm90_schedules import COOPERATIVE, PINGPONG, STREAM_K, TRIANGLE, can_mirror, can_stream, squares_up
from .sm90_stores import STAGED, best_store, staged_outputs
from .tensor_cores import CP_ASYNC, REALIGN, TMA, chunks_in_flight, code_stages

_GENERAL_TILES = ((128, 256), (128, 128), (256, 64), (64, 128), (64, 64), (64, 32), (64, 16))
_GENERAL_CODE_TILES = (
    (256, 128), (128, 256), (128, 128), (128, 64), (128, 16), (64, 64), (64, 32), (64, 16), (32, 16), (16, 16),
)  # fmt: skip
_CUTS_KEPT = 12
_FINELY_CUT = 2560
"""Past this many columns, widths in steps of 16 already cut them evenly enough."""
_MAX_STAGES = 16
_LEAST_STREAMED_SLABS = 8


def _is_short(problem: Problem) -> bool:
    """Whether the side that is naturally the rows would fill little of any tile."""
    return (problem.m if problem.outputs[0].row_major else problem.n) <= 48


def _block_of(tile: tuple[int, int, int], schedule: str) -> tuple[int, int]:
    """One consumer's part of a tile: all of it under pingpong, and otherwise half of its rows, or 64 of them."""
    rows, cols, _ = tile
    if schedule == PINGPONG:
        return rows, cols
    return rows // 2 if rows % 128 == 0 else min(64, rows), cols


class Sm90(Sm90Rules):
    """The `sm90` mainloop. This class lists and scores the candidates.

    Its bases hold the rest: `Sm90Rules` refuses configs, and `Sm90Kernel` describes the kernel.
    """

    heights: Sequence[int] = (64, 128, 192, 256)
    widths: Sequence[int] = range(16, 257, 8)
    general_tiles: Sequence[tuple[int, int]] = _GENERAL_TILES

    def swaps(self, problem: Problem) -> Sequence[bool]:
        if not any(each.staged(problem) for each in self.records):
            return [False]  # no atom takes the types, and the builder will say so
        if problem.has_codes:
            for swap, seen in ((False, problem), (True, problem.transposed())):
                if self.can_stage_codes(seen, seen.a):  # only A can be expanded in registers
                    return [swap]
            if problem.batch_invariant:
                return [False]
        # A tile's height goes in steps of 64 and its width in steps of 16, so an awkward side does better as columns.
        natural = not problem.outputs[0].row_major
        if problem.a.indirect and self._tma_obstacle(problem, problem.a) and problem.a.access_along(True):
            return [False]
        reads_whole_matrices = problem.element_bytes > problem.outputs[0].dtype.size
        is_free = not (reads_whole_matrices or problem.sink.reduces_rows or problem.is_paired or problem.symmetric)
        if problem.is_convolution and not is_free:
            return [False]
        return [natural, not natural] if is_free or _is_short(problem) else [natural]

    def commutes(self, problem: Problem) -> bool:
        """Whether the atom gives the same bits with its operands swapped."""
        return True

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        return self.reads_across(problem, config.repack), self.atom_order(config, problem)

    def atom_order(self, config: Choice, problem: Problem) -> Hashable:
        """What the bits of a sum depend on, beside the atom, and the order and the split of K.

        Usually that is nothing, as one chain of instructions runs through all of K. The branches are the exceptions.
        """
        if config.tile[0] < 64:  # its warps each take a part of every slab
            return config.tile[0], config.tile[2]
        if self.atom_for(problem).takes_codes:
            return config.swap, columns_share_scale(config, problem.transposed() if config.swap else problem)
        if promotes(self.atom_for(problem)):
            return config.tile[2]
        if rounds_to_tf32(self.atom_for(problem)):  # TMA rounds, and threads do not
            return tuple(each == TMA for each in config.loaders[:: -1 if config.swap else 1])
        return code_stages(config)

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        if not self.usable_atoms(problem, target):
            return []
        if problem.has_codes:
            return self._general_for_codes(problem)
        widest = 128 if promotes(self.atom_for(problem)) else 256
        if problem.is_paired:  # a tile has the columns of both halves
            problem = replace(problem, b=replace(problem.b, abreast=True))
        found = []
        for rows, cols in self.general_tiles:
            is_tall = rows > 2 * cols > 64 and self.atom_for(problem) not in WIDE_ATOMS
            fits = rows < problem.m + 64 and cols < 2 * problem.n and cols <= widest
            is_needed = rows >= 64 or (self.has_low_tiles(problem) and min(problem.m, problem.n) <= 32)
            is_small = rows <= 64 and cols <= 32
            if is_needed and (is_small or (fits and (problem.n <= cols or not is_tall))):
                found.append(Config(tile=self.tile_of(rows, cols, problem), schedule=COOPERATIVE, cluster=(1, 1)))
        if problem.m > 128 and not problem.is_listed:  # lists have no clusters
            found.append(found[0].completed(cluster=(2, 1)))
        if (problem.is_paired or problem.sink.reduces_rows) and min(problem.m, problem.n) > 128:
            # Their epilogues are long, and are best hidden under the other consumer's multiply.
            cluster = (1, 1) if problem.is_listed else None
            for sides in ((128, 128), (192, 128) if problem.is_paired else (128, 192)):
                found.append(Config(tile=self.tile_of(*sides, problem), schedule=PINGPONG, cluster=cluster))
        if self._may_mirror(problem):
            found += [each.completed(schedule=TRIANGLE) for each in found]
        if problem.is_plain and not _is_short(problem):  # one kernel serves many sizes, so it is not swapped for some
            found = [each.completed(swap=self.swaps(problem)[0]) for each in found]
        return found

    def has_low_tiles(self, problem: Problem) -> bool:
        """Whether the general kernels include tiles of under 64 rows."""
        return False

    def _may_mirror(self, problem: Problem) -> bool:
        return can_mirror(problem) and (self.commutes(problem) or not problem.batch_invariant)

    def _general_for_codes(self, problem: Problem) -> list[Config]:
        swap = self.swaps(problem)[0] and type(problem) is Problem
        seen = problem.transposed() if swap else problem
        sides = self.general_tiles[1:] if promotes(self.atom_for(seen)) else _GENERAL_CODE_TILES
        tiles = [self.tile_of(rows, cols, seen) for rows, cols in sides if cols < 2 * seen.n or cols == 16]
        return [Config(tile=tile, schedule=COOPERATIVE, cluster=(1, 1)) for tile in tiles]

    def supersedes(self, problem: Problem) -> Collection[str]:
        if problem.has_codes:
            return ("universal",)
        converts = any(x.dtype is not self.stage_type(problem, x) for x in (problem.a, problem.b))
        turns = any(x.row_major != self.along_k(problem, x) for x in (problem.a, problem.b))
        return ("universal",) if converts or turns else ("sm80", "universal")

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """The configs to score. There are too many cuts to try each in every cluster, so the cuts are ranked first."""
        cuts = [cut for each in self._loaders(problem, request) for cut in self._cuts(problem, target, each)]
        if not cuts and request.block:  # no usual tile is made of that block, so try it as a tile of its own
            slab = 128 // self.stage_type(problem, problem.a).size
            yield from self.configs(problem, target, request.completed(tile=(*request.block, slab)))
        for cut in cuts if request.tile else self._most_promising(cuts, problem, target):
            clusters = self._clusters(cast(Choice, cut), problem)
            yield from (cut.completed(cluster=cluster) for cluster in options(request.cluster, clusters))

    def _clusters(self, cut: Choice, problem: Problem) -> list[tuple[int, int]]:
        """The clusters that the cut's tiles can fill. A cluster needs TMA, as only that can share a load."""
        if cut.loaders != (TMA, TMA):
            return [(1, 1)]
        down, across = (
            max(1, ceil_div(extent, side)) for extent, side in zip((problem.m, problem.n), cut.tile[:2], strict=True)
        )
        filled = (each for each in CLUSTERS if each[0] <= down and each[1] <= across)
        return [each for each in filled if self.can_share(cut.tile, each, problem)]

    def _most_promising(self, cuts: list[Config], problem: Problem, target: Target) -> list[Config]:
        """The few valid cuts with the best estimates."""
        traffic = self._traffic(problem)

        def estimate(cut: Config) -> float:
            second_pass = pass_seconds(0, target) * target.clock_hz if cut.split_k != 1 else 0
            cycles = sm90_cost.cycles(self.demands(cast(Choice, cut), problem, target, traffic))
            return sm90_cost.with_walks(cycles, cast(Choice, cut), problem, target) + second_pass

        # If every cut is refused, some are kept so that the user learns why.
        rules = self._fits_target, self._suits_pair, self.loaders_suit_operands
        valid = [each for each in cuts if not any(rule(cast(Choice, each), problem, target) for rule in rules)]
        return heapq.nsmallest(_CUTS_KEPT, valid, estimate) or cuts[:_CUTS_KEPT]

    def _loaders(self, problem: Problem, request: Config) -> Iterator[Config]:
        """The request with each pair of loaders worth trying. Threads can serve overlapping windows from L1."""
        a, b = request.loaders or (
            self.thread_loader(problem, each) if self._tma_obstacle(problem, each) else TMA
            for each in (problem.a, problem.b)
        )
        yield request.completed(loaders=(a, b))
        if problem.a.indirect and a == TMA and not request.loaders:
            yield request.completed(loaders=(self.thread_loader(problem, problem.a), b))

    def _schedules(
        self, tile: tuple[int, int, int], tiles: int, split_k: int, problem: Problem, target: Target
    ) -> list[str]:
        found = [COOPERATIVE]
        if self._may_mirror(problem) and squares_up(*tile[:2]):
            found.append(TRIANGLE)
        if tiles * split_k > target.compute_units and tile[0] >= 64:
            found.append(PINGPONG)
            if split_k == 1 and problem.k >= _LEAST_STREAMED_SLABS * tile[2] and can_stream(problem):
                found.append(STREAM_K)
        return found

    def _cuts(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """A config for each tile, split of K and schedule, with no cluster chosen yet."""
        loaders = cast(Choice, request).loaders
        whole_store, staged = best_store(problem), staged_outputs(problem)
        split_store = STAGED if problem.sink.for_partial_sums().refuses_store(TMA) else TMA  # to the workspace
        base = request.completed(cluster=request.cluster or (1, 1))
        # Loads that pass through L1 need the room that more stages would take from it.
        most_stages = _MAX_STAGES if set(loaders) <= {TMA, CP_ASYNC} else 6 if loaders == (CODES, TMA) else 4
        for tile in options(request.tile, self.tiles(problem)):
            is_narrow = loaders[0] == CODES and (tile[1] <= 16 or tile[0] < 64)
            atom = request.atom or (WARP_MMA.name if is_narrow else self.atom_for(problem).name)
            needs_threads = not set(loaders) <= {TMA, CODES}
            teams = options(request.producers, [1, 2] if needs_threads or (is_narrow and tile[0] < 64) else [1])
            tiles = problem.tile_count(tile)
            deepest = 4 if is_narrow and tile[2] >= 256 else most_stages
            stage_bytes = self.stage_bytes(tile, loaders, problem)
            patches = 4 * (3 if tile[0] == 192 else 2) * 1024 * max(2, staged) if problem.sink.stores else 0
            patches += self.exchange_bytes(tile, problem)
            for split_k in split_options(request, problem.k, tile[2], tiles, target.compute_units, 2):
                store = request.store or (split_store if slice_count(problem.k, tile[2], split_k) > 1 else whole_store)
                schedules = self._schedules(tile, tiles, split_k, problem, target)
                for schedule, producers in product(options(request.schedule, schedules), teams):
                    sink = sink_bytes(tile[0] * (2 if schedule == PINGPONG else 1), tile[1], problem)
                    fitting = (target.shared_bytes - BARRIER_BYTES - patches - sink) // stage_bytes
                    stages = request.stages or max(2, min(deepest, fitting)) // producers * producers
                    block = request.block or _block_of(tile, schedule)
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

    def tiles(self, problem: Problem) -> Iterator[tuple[int, int, int]]:
        if problem.n <= WIDEST_WARP_MMA and self.can_stage_codes(problem, problem.a):
            yield from (self.tile_of(rows, round_up(problem.n, 16), problem) for rows in LOW_HEIGHTS)
        for rows, cols in product(self.heights, self._useful_widths(problem)):
            if rows < problem.m + 64 and rows * cols <= 256 * 192:
                yield self.tile_of(rows, cols, problem)

    def _useful_widths(self, problem: Problem) -> list[int]:
        """The tile widths to try. One that is no multiple of 32 must cut N into fewer tiles than the next below."""
        n, found = max(1, problem.n), [self.widths[0]]
        step = self.step_columns(problem) if n <= _FINELY_CUT else 16
        for cols in self.widths[1:]:
            unit = min(32, cols & -cols)
            is_evened = unit == 32 or problem.ragged[1] or ceil_div(n, cols) < ceil_div(n, max(1, cols - unit))
            if cols % step == 0 and cols < 2 * n and is_evened:
                found.append(cols)
        # However small N is, one width must be valid, because batch_invariant=True may use no other mainloop.
        least = self.pair_columns(problem) if problem.b.abreast else step
        if all(cols % least for cols in found):
            found.append(least)
        return found

    def tile_of(self, rows: int, cols: int, problem: Problem) -> tuple[int, int, int]:
        """A tile with its slab. Each slab has a fixed cost in barriers, so a small tile gets a deeper one."""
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
        operands = traffic or self._traffic(problem)
        return sm90_cost.demands(config, atom, problem, target, operands, chunks_in_flight(spare))

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        cycles = sm90_cost.cycles(self.demands(config, problem, target))
        return sm90_cost.with_walks(cycles, config, problem, target) / target.clock_hz
