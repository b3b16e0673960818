"""The kernel of the `sm90` mainloop: its loaders, its store, its shared memory and its C++ parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from anygemm import Target
from anygemm.plugin import (
    Atom,
    Choice,
    Copy,
    Field,
    KernelParts,
    Matrix,
    Operand,
    Problem,
    Tiling,
    TurnedWindows,
    Windows,
    Workspace,
    composed,
    composite,
    owner_constants,
    round_up,
    tile_constants,
)

from .atoms import SPLIT_TF32, SUMS, WARP_MMA, WGMMA_ATOMS, WIDE_ATOMS, rounds_to_tf32, sum_bytes
from .quantized import CODES, encoding_of, plain_codes
from .sm90_registers import (
    LOADER_REGISTERS,
    consumer_count,
    expanded_steps,
    needed_registers,
    register_budget,
    warp_groups,
)
from .sm90_schedules import PINGPONG, most_groups, tiling_for
from .sm90_stores import SINKS, STAGED, patch_bytes, patch_width, staged_outputs, turns_store
from .tensor_cores import TMA, TensorCoreMainloop, patch_sink, rolls_epilogue, sink_headers
from .tensor_map import (
    has_turned_windows,
    im2col_field,
    tma_field,
    turned_block_bytes,
    unreachable,
    unreachable_windows,
    window_block_bytes,
)
from .wgmma import wgmma_source

BARRIER_BYTES = 1024
_WIDEST_ROW_BYTES = 1024
"""The most sums in one row of a Pair's tile. With 64 rows, they take 128 registers in each thread of a warp group."""


def sink_bytes(rows: int, cols: int, problem: Problem) -> int:
    return round_up(problem.sink_bytes(rows, SUMS.lanes_in_a_row, cols), 1024)


class Sm90Kernel(TensorCoreMainloop):
    name = "sm90"
    atoms: Sequence[Atom] = (*WGMMA_ATOMS, WARP_MMA)
    streams_codes = swaps_convolutions = True

    def along_k(self, problem: Problem, operand: Operand) -> bool:
        return operand.row_major or self.stage_type(problem, operand).size != 2  # only 16-bit stages can be read across

    def can_stage_codes(self, problem: Problem, operand: Operand) -> bool:
        return operand is problem.a and super().can_stage_codes(problem, operand)

    def _tma_obstacle(self, problem: Problem, operand: Operand) -> str | None:
        """Why TMA cannot load the operand, or None if it can."""
        if operand.codes:
            return None if self.atom_for(problem).takes_codes else operand.irregularity
        if operand.dtype is not self.stage_type(problem, operand):
            return "it must be converted"
        if isinstance(operand, Windows):
            return unreachable_windows(operand)
        if isinstance(operand, TurnedWindows) and not self.along_k(problem, operand):
            return unreachable_windows(operand.windows)
        return operand.irregularity or unreachable(operand.matrix.lines(self.along_k(problem, operand)), problem.batch)

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return self._tma_obstacle(problem, operand) is not None

    def reads_across(self, problem: Problem, repack: tuple[bool, bool]) -> bool:
        """Whether the kernel runs the problem that `Problem.read_across` gives."""
        across = None if any(repack) else problem.read_across(Workspace())
        return across is not None and not any(self._tma_obstacle(across, each) for each in (across.a, across.b))

    def prepared(
        self, problem: Problem, repack: tuple[bool, bool], workspace: Workspace, target: Target
    ) -> tuple[Problem, list[Copy]]:
        """A pair that TMA can load goes side by side into one tile, if so wide a tile's sums fit in registers."""
        if self.reads_across(problem, repack):
            return cast(Problem, problem.read_across(workspace)), []
        problem, copies = super().prepared(problem, repack, workspace, target)
        if problem.b.second and not (problem.has_codes or self._tma_obstacle(problem, problem.b)):
            row_bytes = self.pair_columns(problem) * sum_bytes(self.atom_for(problem), problem)
            problem = replace(problem, b=replace(problem.b, abreast=row_bytes <= _WIDEST_ROW_BYTES))
        return problem, copies

    def pair_columns(self, problem: Problem) -> int:
        """The width of a tile that has both halves of a Pair side by side is a multiple of this."""
        return 32 if self.along_k(problem, problem.b) else 128

    def stage_bytes(self, tile: tuple[int, int, int], loaders: Sequence[str], problem: Problem) -> int:
        low_part = round_up(4 * tile[1] * tile[2], 1024) if self.atom_for(problem) is SPLIT_TF32 else 0
        return super().stage_bytes(tile, loaders, problem) + low_part

    def stage_cpp(self, problem: Problem, side: int, widest: int = 128) -> str:
        stage = super().stage_cpp(problem, side, widest)
        return f"sm90::SplitStage<{stage}>" if side and self.atom_for(problem) is SPLIT_TF32 else stage

    def exchange_bytes(self, tile: tuple[int, int, int], problem: Problem) -> int:
        """The shared memory in which the warps of a tile of under 64 rows add up their sums."""
        return 64 * tile[1] * sum_bytes(self.atom_for(problem), problem) if tile[0] < 64 else 0

    def tiling(self, config: Choice, problem: Problem, target: Target) -> Tiling:
        return tiling_for(config, problem, target, sum_bytes(self.atom_for(problem), problem))

    def _shared_bytes(self, config: Choice, problem: Problem, store_buffers: int) -> int:
        stages = config.stages * self.stage_bytes(config.tile, config.loaders, problem)
        sink = sink_bytes(consumer_count(config) * config.block[0], config.tile[1], problem)
        exchange = self.exchange_bytes(config.tile, problem)
        return stages + BARRIER_BYTES + exchange + sink + store_buffers * patch_bytes(config, problem)

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        atom, consumers = self.atom_for(problem), consumer_count(config)
        tiling = self.tiling(config, problem, target)
        streamed = _streamed(tiling, problem, target)
        producer_registers, consumer_registers = register_budget(config, atom, problem)
        (field_a, loader_a), (field_b, loader_b) = (
            self._tma_parts(side, config, problem, streamed[side])
            if loader == TMA
            else self.thread_parts(config, problem, side, 128, producer_registers - LOADER_REGISTERS)
            for side, loader in enumerate(config.loaders)
        )
        fields, patch = [field_a, field_b], patch_width(config, problem)
        is_turned, staged = config.store == TMA and turns_store(problem), staged_outputs(problem)
        if config.store == TMA:
            box = (patch, 16) if is_turned else (16, patch)
            for at, out in enumerate(each.lines(not is_turned) for each in problem.outputs[:staged]):
                fields.append(tma_field(f"out{at}_map", out, problem.batch, box, streamed[2], slices=tiling.slices))
        wanted = (4, 2, 1) if config.store == TMA else (1,)
        buffers = next(count for count in wanted if self._shared_bytes(config, problem, count) <= target.shared_bytes)

        types = self.stage_type(problem, problem.a), self.stage_type(problem, problem.b)
        along_k = self.along_k(problem, problem.a), self.along_k(problem, problem.b)
        constants, from_registers = tile_constants(config, problem), config.loaders[0] == CODES or atom is SPLIT_TF32
        if config.atom == WARP_MMA.name:
            atom = WARP_MMA
        elif config.loaders[0] == CODES:
            atom = replace(atom, cpp_type="sm90::ExpandingAtom<Config, Wgmma>", header="sm90/quantized.hpp")
            constants["kExpandedSteps"] = expanded_steps(config)
        elif atom.takes_codes:
            constants["kColumnsShareScale"] = columns_share_scale(config, problem)
        read_bytes = problem.element_bytes - sum(each.dtype.size for each in problem.stored)
        if rolls_epilogue(problem):  # its fence would wait for a bias that was fetched just before it
            read_bytes = sum(each.dtype.size for each in problem.inputs if isinstance(each, Matrix))
        if 0 < read_bytes * patch // 8 <= consumer_registers - needed_registers(config, atom, problem):
            constants["kFetchesEarly"] = True
        if problem.b.abreast:
            constants["kAbreast"] = True
        uses_wgmma = atom not in (WARP_MMA, *WIDE_ATOMS)
        wrapper = wgmma_source(config.tile[1], types, along_k, from_registers) if uses_wgmma else ""
        return KernelParts(
            headers=[
                "sm90/mainloop.hpp",
                atom.header,
                *["sm90/im2col.hpp"] * (problem.is_convolution or has_turned_windows(problem)),
                *sink_headers(problem),
            ],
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
                "kTurnsStore": is_turned,
                "kStagedOutputs": staged,
            },
            fields=fields,
            definitions=wrapper,
            mainloop=composed("sm90::Mainloop", loader_a, loader_b, atom.cpp_type),
            tiling=tiling,
            items=128 * warp_groups(config),
            shared_bytes=self._shared_bytes(config, problem, buffers),
            sink=patch_sink(problem, SINKS[config.store]),
            run=2,
            store_run=16 if config.store == STAGED else 0,
            regrouped=staged,
            max_groups=most_groups(tiling, problem, target),
        )

    def _tma_parts(self, side: int, config: Choice, problem: Problem, streamed: bool) -> tuple[Field, str]:
        """The parameter and the C++ loader of A (side 0) or B (side 1)."""
        name, operand, stage = "ab"[side], (problem.a, problem.b)[side], self.stage_cpp(problem, side)
        # A cluster's members are numbered down its columns. Those in a row share A, and those in a column B.
        sharers, spacing = (config.cluster[0], 1) if side else config.cluster[::-1]
        products = 2 if operand.abreast else 1
        along_k, rows, slab = self.along_k(problem, operand), config.tile[side] // products, config.tile[2]
        lines, length = (rows, slab) if along_k else (slab, rows)
        rounds = rounds_to_tf32(self.atom_for(problem))
        if isinstance(operand, Windows | TurnedWindows):
            windows = operand if isinstance(operand, Windows) else operand.windows
            block_bytes = window_block_bytes(windows) if along_k else turned_block_bytes(windows, length)
            loader = f"sm90::Im2colLoader<{self.stage_cpp(problem, side, block_bytes)}, {sharers}, {spacing}>"
            return im2col_field(name, windows, (lines // sharers, block_bytes), rounds), loader
        if along_k and sharers == 1:
            lines = min(lines, operand.matrix.rows)

        def field(matrix: Matrix) -> Field:
            half = Operand(matrix)
            loaded = plain_codes(half) if half.codes else matrix.lines(along_k)
            plain = tma_field(name, loaded, problem.batch, (lines // sharers, length), streamed, rounds=rounds)
            if not half.codes:
                return plain
            return replace(composite(name, "sm90::ScaledTensor", [plain, half.codes.field("")]), alignment=128)

        loader = f"sm90::TmaLoader<{stage}, {sharers}, {spacing}, {products}>"
        if operand.codes:
            loader = f"sm90::ScaledLoader<{loader}, {encoding_of(operand).scale.cpp}>"
        return operand.of_halves(field), loader


def columns_share_scale(config: Choice, problem: Problem) -> bool:
    """Whether each tile's columns lie in one block of the kernel's B."""
    return encoding_of(problem.b).block[0] % config.tile[1] == 0 and not problem.batch_invariant


def _streamed(tiling: Tiling, problem: Problem, target: Target) -> tuple[bool, bool, bool]:
    """For A, B and the result: whether it should leave L2 first, as it is read once or is too large to stay."""
    (down, across), (cluster_m, cluster_n) = tiling.grid, tiling.cut.cluster
    # In one wave, two readers stay close enough in time. More would drift apart, and some would miss.
    readers = 2 if tiling.tiles <= target.compute_units else 1
    a, b = (
        uses <= readers * sharers and x.matrix.copies(problem.batch) == problem.count
        for x, uses, sharers in ((problem.a, across, cluster_n), (problem.b, down, cluster_m))
    )
    return a, b, problem.outputs[0].footprint(problem.batch) > target.cache_bytes
