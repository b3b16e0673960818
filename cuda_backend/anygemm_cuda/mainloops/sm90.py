"""Candidates for the `sm90` mainloop: TMA, wgmma, and persistent warp groups that specialise."""

import heapq
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import cast

from anygemm import Config, Target
from anygemm.plugin import (
    Choice,
    Copy,
    Field,
    KernelParts,
    Matrix,
    Operand,
    Problem,
    Refusal,
    Tiling,
    Workspace,
    blocks_divide_tile,
    ceil_div,
    composed,
    composite,
    dtypes,
    one_of,
    options,
    owner_constants,
    pass_seconds,
    round_up,
    slice_count,
    split_options,
    tile_constants,
    tiling_of,
    within_limits,
)

from . import sm90_cost
from .atoms import SUMS, WARP_MMA, WGMMA_ATOMS, promotes
from .quantized import CODES, SCALED_SLAB, encoding_of, expanding_instructions, plain_codes
from .sm90_registers import (
    COOPERATIVE,
    LOADER_REGISTERS,
    PINGPONG,
    consumer_count,
    expanded_steps,
    needed_registers,
    register_budget,
    warp_groups,
)
from .tensor_cores import (
    CP_ASYNC,
    REALIGN,
    THREAD_LOADERS,
    TMA,
    TensorCoreMainloop,
    chunks_in_flight,
    code_stages,
    patch_columns,
    patch_sink,
    rolls_epilogue,
    sink_headers,
)
from .tensor_map import tma_field, unreachable, unwritable
from .wgmma import wgmma_source

STAGED, DIRECT = "staged", "direct"
_SINKS = {TMA: "sm90::TmaStore<Config, ", STAGED: "sm90::StagedStore<Config, ", DIRECT: "DirectStore<"}
_HEIGHTS = (64, 128, 192, 256)
_LOW_HEIGHTS = (16, 32)
"""For the warp_mma atom alone."""
_WIDTHS = (16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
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
_WIDEST_WARP_MMA = 32
_CUTS_KEPT = 12
_BARRIER_BYTES = 1024
_MAX_STAGES = 16


def _patch_bytes(config: Choice, problem: Problem) -> int:
    """The shared memory for one staging buffer in each consumer warp."""
    if config.store == DIRECT:
        return 0
    patch = 16 * patch_columns(config.tile[1], problem) * problem.outputs[0].dtype.size
    return 4 * consumer_count(config) * round_up(patch, 1024)


def _sink_bytes(rows: int, cols: int, problem: Problem) -> int:
    return round_up(problem.sink_bytes(rows, SUMS.lanes_in_a_row, cols), 1024)


def _turns_store(problem: Problem) -> bool:
    """Quantised weights must be the kernel's A, so the result's rows are its columns. TMA then stores by columns."""
    return bool(problem.a.codes and not problem.outputs[0].access)


def _stored_by_tma(problem: Problem) -> Matrix:
    return problem.outputs[0].lines(not _turns_store(problem))


def _best_store(problem: Problem) -> str:
    """The fastest store that suits both the sink and the layout of the first output."""
    sink, out = problem.sink, problem.outputs[0]
    if not sink.refuses_store(TMA) and not unwritable(_stored_by_tma(problem), problem.batch):
        return TMA
    return STAGED if out.access and not sink.refuses_store(STAGED) else DIRECT


class Sm90(TensorCoreMainloop):
    name = "sm90"
    atoms = (*WGMMA_ATOMS, WARP_MMA)
    streams_codes = True

    def __init__(self) -> None:
        self.rules = (
            one_of("schedule", COOPERATIVE, PINGPONG),
            one_of("store", *_SINKS),
            one_of("loaders", TMA, *THREAD_LOADERS),
            one_of("producers", 1, 2),
            one_of("cluster", *_CLUSTERS),
            blocks_divide_tile,
            self._shapes_suit_instructions,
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

    def along_k(self, problem: Problem, operand: Operand) -> bool:
        return operand.row_major or self.stage_type(problem, operand).size != 2  # only 16-bit stages can be read across

    def can_stage_codes(self, problem: Problem, operand: Operand) -> bool:
        return operand is problem.a and super().can_stage_codes(problem, operand)

    def _tma_obstacle(self, problem: Problem, operand: Operand) -> str | None:
        if operand.codes:
            return None if self.atom_for(problem).takes_codes else operand.irregularity
        if operand.dtype is not self.stage_type(problem, operand):
            return "it must be converted"
        return operand.irregularity or unreachable(operand.matrix.lines(self.along_k(problem, operand)), problem.batch)

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return self._tma_obstacle(problem, operand) is not None

    def _shapes_suit_instructions(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        (rows, cols, slab), block = config.tile, config.block
        depth = 128 // self.stage_type(problem, problem.a).size
        if config.atom == WARP_MMA.name and rows in _LOW_HEIGHTS and config.schedule == COOPERATIVE:
            is_one_block = block == (rows, cols) and cols % 16 == 0 and slab >= 128
            if not is_one_block or (slab > 256 and not self.along_k(problem, problem.b)):
                return Refusal("a tile of under 64 rows must be one block, by a slab of 128 or more that TMA can load")
        elif block[0] % 64 or cols % 16 or max(rows, cols, slab) > 256 or slab % (depth // 2):
            return Refusal(f"a tile must be a multiple of 64x16x{depth // 2}, and at most 256 each way")
        if not self._is_made_of(config.tile, block, config.schedule):
            return Refusal("a warp group's block spans the tile's columns, and under pingpong its rows too")
        if config.producers > 1 and (config.loaders == (TMA, TMA) or config.stages % config.producers):
            return Refusal("two producers need a loader that uses threads, and an even number of stages")
        return None if 2 <= config.stages <= 64 else Refusal("needs 2 to 64 stages")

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
        if config.cluster != (1, 1) and config.loaders != (TMA, TMA):
            return Refusal("a cluster shares its loads by multicast, which only TMA can do")
        if problem.sink.reduces_rows and config.cluster[1] > 1:
            return Refusal("a cluster's blocks must have rows of their own to reduce")
        if config.store == TMA and (obstacle := unwritable(_stored_by_tma(problem), problem.batch)):
            return Refusal(f"TMA cannot store the result: {obstacle}")
        if config.store == STAGED and not problem.outputs[0].access:
            return Refusal("a staged store needs the result's rows contiguous")
        return None

    def _rounds_alike_at_every_m(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if problem.batch_invariant and problem.a.dtype is dtypes.F32:
            for operand, loader in zip((problem.a, problem.b), config.loaders, strict=True):
                if loader != TMA and not operand.irregularity:
                    return Refusal("TMA rounds to tf32 and threads do not, so batch_invariant=True needs it throughout")
        return None

    def _atom_suits_codes(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if self.atom_for(problem).takes_codes and (config.loaders != (TMA, TMA) or config.tile[2] != SCALED_SLAB):
            return Refusal(f"codes that are multiplied as they are need TMA, and slabs of {SCALED_SLAB}")
        if config.atom == WARP_MMA.name and (config.loaders[0] != CODES or config.tile[1] > _WIDEST_WARP_MMA):
            return Refusal(f"the {config.atom} atom needs the loader {CODES!r}, and at most {_WIDEST_WARP_MMA} columns")
        return None

    def prepared(
        self, problem: Problem, repack: tuple[bool, bool], workspace: Workspace, target: Target
    ) -> tuple[Problem, list[Copy]]:
        """A pair that TMA can load goes side by side into one tile."""
        problem, copies = super().prepared(problem, repack, workspace, target)
        if problem.b.second and not (problem.a.codes or problem.b.codes or self._tma_obstacle(problem, problem.b)):
            problem = replace(problem, b=replace(problem.b, abreast=True))
        return problem, copies

    def _suits_pair(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if problem.repeats_tiles and config.schedule == PINGPONG:
            return Refusal("one warp group must multiply a tile by both halves of this Pair, so they cannot take turns")
        multiple = 32 if self.along_k(problem, problem.b) else 128
        if problem.b.abreast and (config.loaders[1] != TMA or config.tile[1] % multiple):
            return Refusal(f"TMA loads both halves of this Pair into one tile, of a multiple of {multiple} columns")
        return None

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        """One chain of instructions runs through all of K, except for fp8, whose sums are promoted after each slab."""
        if config.tile[0] < 64:  # its warps each take a part of every slab
            return config.tile[0], config.tile[2]
        if self.atom_for(problem).takes_codes:
            return config.swap, _columns_share_scale(config, problem.transposed() if config.swap else problem)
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

    def _shared_bytes(self, config: Choice, problem: Problem, store_buffers: int) -> int:
        stages = config.stages * self.stage_bytes(config.tile, config.loaders, problem)
        sink = _sink_bytes(consumer_count(config) * config.block[0], config.tile[1], problem)
        exchange = 256 * config.tile[1] if config.tile[0] < 64 else 0
        return stages + _BARRIER_BYTES + exchange + sink + store_buffers * _patch_bytes(config, problem)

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
        whole_store = _best_store(problem)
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
                    sink = _sink_bytes(tile[0] * (2 if schedule == PINGPONG else 1), tile[1], problem)
                    fitting = (target.shared_bytes - _BARRIER_BYTES - patches - sink) // stage_bytes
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

    @staticmethod
    def _is_made_of(tile: tuple[int, int, int], block: tuple[int, int], schedule: str) -> bool:
        return block[1] == tile[1] and (block[0] == tile[0] if schedule == PINGPONG else tile[0] % block[0] == 0)

    def _tiles(self, problem: Problem) -> Iterator[tuple[int, int, int]]:
        if problem.n <= _WIDEST_WARP_MMA and self.can_stage_codes(problem, problem.a):
            yield from (self._tile(rows, round_up(problem.n, 16), problem) for rows in _LOW_HEIGHTS)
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

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        atom, consumers = self.atom_for(problem), consumer_count(config)
        tiling = tiling_of(config, problem, _band(config, target), turns=1 + (config.schedule == PINGPONG))
        streamed = _streamed(tiling, problem, target)
        producer_registers, consumer_registers = register_budget(config, atom, problem)
        (field_a, loader_a), (field_b, loader_b) = (
            self._tma_parts(side, config, problem, streamed[side])
            if loader == TMA
            else self.thread_parts(config, problem, side, 128, producer_registers - LOADER_REGISTERS)
            for side, loader in enumerate(config.loaders)
        )
        fields, patch = [field_a, field_b], patch_columns(config.tile[1], problem)
        turns_store = config.store == TMA and _turns_store(problem)
        if config.store == TMA:
            out, box = _stored_by_tma(problem), (patch, 16) if turns_store else (16, patch)
            fields.append(tma_field("out0_map", out, problem.batch, box, streamed[2], slices=tiling.slices))
        wanted = (4, 2, 1) if config.store == TMA else (1,)
        buffers = next(count for count in wanted if self._shared_bytes(config, problem, count) <= target.shared_bytes)

        types = self.stage_type(problem, problem.a), self.stage_type(problem, problem.b)
        along_k = self.along_k(problem, problem.a), self.along_k(problem, problem.b)
        constants, from_registers = tile_constants(config, problem), config.loaders[0] == CODES
        if config.atom == WARP_MMA.name:
            atom = WARP_MMA
        elif from_registers:
            atom = replace(atom, cpp_type="sm90::ExpandingAtom<Config, Wgmma>", header="sm90/quantized.hpp")
            constants["kExpandedSteps"] = expanded_steps(config)
        elif atom.takes_codes:
            constants["kColumnsShareScale"] = _columns_share_scale(config, problem)
        if problem.b.abreast:
            constants["kAbreast"] = True
        return KernelParts(
            headers=["sm90/mainloop.hpp", atom.header, *sink_headers(problem)],
            constants=constants
            | owner_constants(problem, SUMS.lanes_in_a_row, config.tile[1])
            | {
                "kStages": config.stages,
                "kPingPong": config.schedule == PINGPONG,
                "kProducers": config.producers,
                "kProducerRegisters": producer_registers,
                "kConsumerRegisters": consumer_registers,
                "kPatchN": patch,
                "kRollsEpilogue": rolls_epilogue(problem),
                "kStoringWarps": 4 * consumers,
                "kStoreBuffers": buffers,
                "kTurnsStore": turns_store,
            },
            fields=fields,
            definitions="" if atom is WARP_MMA else wgmma_source(config.tile[1], types, along_k, from_registers),
            mainloop=composed("sm90::Mainloop", loader_a, loader_b, atom.cpp_type),
            tiling=tiling,
            items=128 * warp_groups(config),
            shared_bytes=self._shared_bytes(config, problem, buffers),
            sink=patch_sink(problem, _SINKS[config.store]),
            run=2,
            store_run=16 if config.store == STAGED else 0,
            max_groups=target.compute_units if problem.sink.reduces_rows else _groups(tiling, target),
        )

    def _tma_parts(self, side: int, config: Choice, problem: Problem, streamed: bool) -> tuple[Field, str]:
        """The parameter and the C++ loader of A (side 0) or B (side 1)."""
        name, operand, stage = "ab"[side], (problem.a, problem.b)[side], self.stage_cpp(problem, side)
        # A cluster's members are numbered down its columns. Those in a row share A, and those in a column B.
        sharers, spacing = (config.cluster[0], 1) if side else config.cluster[::-1]
        products = 2 if operand.abreast else 1
        along_k, rows, slab = self.along_k(problem, operand), config.tile[side] // products, config.tile[2]
        lines, length = (rows, slab) if along_k else (slab, rows)
        if along_k and sharers == 1:
            lines = min(lines, operand.matrix.rows)

        def field(matrix: Matrix) -> Field:
            half = Operand(matrix)
            loaded = plain_codes(half) if half.codes else matrix.lines(along_k)
            plain = tma_field(name, loaded, problem.batch, (lines // sharers, length), streamed, multiplied=True)
            if not half.codes:
                return plain
            return replace(composite(name, "sm90::ScaledTensor", [plain, half.codes.field("")]), alignment=128)

        loader = f"sm90::TmaLoader<{stage}, {sharers}, {spacing}, {products}>"
        if operand.codes:
            loader = f"sm90::ScaledLoader<{loader}, {encoding_of(operand).scale.cpp}>"
        return operand.of_halves(field), loader


def _columns_share_scale(config: Choice, problem: Problem) -> bool:
    """Whether each tile's columns lie in one block of the kernel's B."""
    return encoding_of(problem.b).block[0] % config.tile[1] == 0 and not problem.batch_invariant


def _band(config: Choice, target: Target) -> int:
    """The height of a band. It makes each wave of tiles about square, which needs the least of A and B at once."""
    return max(1, round(math.sqrt(target.compute_units * config.tile[1] / config.tile[0]) / config.cluster[0]))


def _groups(tiling: Tiling, target: Target) -> int:
    """The fewest blocks that finish in as few waves as all would. More would only draw power, and idle in the last."""
    size = math.prod(tiling.cut.cluster)
    if type(tiling) is not Tiling:  # other schedulers' tiles differ in cost, and their number may be a guess
        return target.compute_units
    waves = ceil_div(tiling.clusters, max(1, target.compute_units // size))
    return ceil_div(tiling.clusters, waves) * size


def _streamed(tiling: Tiling, problem: Problem, target: Target) -> tuple[bool, bool, bool]:
    """For A, B and the result: whether it should leave L2 first, as it is read once or is too large to stay."""
    one_wave, (down, across) = tiling.tiles <= target.compute_units, tiling.grid
    a, b = (
        one_wave or (uses == 1 and x.matrix.copies(problem.batch) == problem.count)
        for x, uses in ((problem.a, across), (problem.b, down))
    )
    return a, b, problem.outputs[0].footprint(problem.batch) > target.cache_bytes
