"""The `universal` mainloop in its GPU shape: many work-items, each with a block of scalar accumulators."""

from collections.abc import Iterator, Sequence

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Layout, Problem

from .atoms import Atom
from .contract import Choice, Refusal
from .helpers import (
    gpu_seconds,
    keeps_more_state,
    options,
    owner_constants,
    split_options,
    tile_constants,
    tiling_of,
    with_defaults,
)
from .rules import blocks_divide_tile, fixed_rules, within_limits
from .universal import GPU_FIXED, Universal, staged_size

_TILES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32), (16, 64), (64, 16), (16, 16), (8, 8))
_BLOCKS = ((8, 8), (8, 4), (4, 4), (2, 4), (2, 2))
_REGISTERS = 65536
"""32-bit registers in one compute unit. A guess for devices other than NVIDIA's, and used only for scoring."""


def _items(config: Choice) -> int:
    return config.tile[0] // config.block[0] * (config.tile[1] // config.block[1])


def _accumulator_words(block: tuple[int, int], problem: Problem) -> int:
    return block[0] * block[1] * problem.accumulator.size // 4


def _registers(config: Choice, problem: Problem) -> int:
    """An estimate for one work-item: its sums, its share of a slab, two sets of operands, and addresses."""
    staged = (config.tile[0] + config.tile[1]) * config.tile[2] // _items(config)
    operands = (staged + 2 * sum(config.block)) * problem.accumulator.size // 4
    return _accumulator_words(config.block, problem) + operands + 16


class UniversalGpu(Universal):
    plain_atoms = (Atom("scalar", "universal::ScalarAtom<Config>"),)
    atoms: Sequence[Atom | str] = plain_atoms
    headers: Sequence[str] = ("universal/gpu_shape.hpp",)

    def __init__(
        self,
        tiles: Sequence[tuple[int, int]] = _TILES,
        registers: int = 255,
        slab_bytes: int = 64,
        spare_registers: int = 0,
    ) -> None:
        """`registers` is the most 32-bit words that a work-item should hold; it bounds the blocks.
        `slab_bytes` is how much of each row is staged at a time.

        A back end whose compiler needs more than estimated gives up some occupancy for `spare_registers`.
        """
        self.tiles, self.registers = tiles, registers
        self.slab_bytes, self.spare_registers = slab_bytes, spare_registers
        self.rules = (*fixed_rules(GPU_FIXED), blocks_divide_tile, self._fits_target)

    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        return self.copy_policy("RegisterCopy", config, problem, side, f"Config::kTile{'MN'[side]}")

    def _run(self, config: Choice, problem: Problem) -> int:
        """The words of a stage in one 16-byte access."""
        return 16 // (self.staged_type(config, problem, 0).size * self.atom_named(config.atom, problem).packing)

    def _shared_bytes(self, config: Choice, problem: Problem) -> int:
        rows, cols, depth = config.tile
        stages = depth * (rows + cols + 2 * self._run(config, problem)) * self.staged_type(config, problem, 0).size
        return stages + problem.sink_bytes(rows, cols // config.block[1], cols) + 16

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        run = self._run(config, problem)
        across = max(run, 16 // problem.accumulator.size)
        multiples = across, across, 2 * run * atom.packing
        if any(side & (side - 1) for side in config.block):
            return Refusal(f"the sides of block {config.block} must be powers of two")
        if any(side % multiple for side, multiple in zip(config.tile, multiples, strict=True)):
            return Refusal(f"tile {config.tile} must be a multiple of {multiples}, for 16-byte accesses")
        return super().refuses_atom(atom, config, problem, target)

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if refusal := within_limits(_items(config), self._shared_bytes(config, problem), target):
            return refusal
        limit = min(self.registers, _REGISTERS // _items(config))
        if (registers := _registers(config, problem)) > limit:
            return Refusal(f"needs about {registers} registers in a work-item; {limit} are available")
        return None

    def _groups_per_unit(self, config: Choice, problem: Problem) -> int:
        registers = max(96, _registers(config, problem)) + self.spare_registers
        return max(1, min(8, _REGISTERS // (_items(config) * registers)))

    def preferred_layout(self, problem: Problem, operand: Operand) -> Layout:
        return operand.dtype, operand.indirect

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        """Whether the operand is stored along K, and read often enough to repay transposing it once.

        A stage's lines run across the rows, so otherwise every load of a slab transposes it.
        """
        if operand.indirect:
            return not operand.access_along(True)
        return operand.row_major and problem.m * problem.n >= 2**15 * operand.rows

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        return [] if target.vector_bytes else [Config()]  # with SIMD registers, the CPU shape is far faster

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        base = with_defaults(request, GPU_FIXED)
        for atom in self.atoms_to_try(problem, target, request):
            depth = round_up(self.slab_bytes // min(8, staged_size(atom, problem)), atom.shape[2])
            for tile in options(request.tile, [(*sides, depth) for sides in self.tiles]):
                tiles = problem.tile_count(tile)
                block = request.block or self._block_for(tile, problem)
                for split_k in split_options(request, problem.k, tile[2], tiles, 2 * target.compute_units, 8):
                    yield base.completed(atom=atom.name, tile=tile, block=block, split_k=split_k)

    def _block_for(self, tile: tuple[int, int, int], problem: Problem) -> tuple[int, int]:
        """The largest block that fits in registers and still leaves 64 work-items."""
        registers = self.registers - (24 if keeps_more_state(problem) else 0)
        for block in _BLOCKS:
            fits = _accumulator_words(block, problem) <= min(64, registers // 3)
            if fits and tile[0] * tile[1] >= 64 * block[0] * block[1]:
                return block
        return _BLOCKS[-1]

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        tiling = tiling_of(config, problem)
        (rows, cols, slab), (block_m, block_n) = config.tile, config.block
        words, rate = self.staged_type(config, problem, 0).size / 4, self.atom_named(config.atom, problem).rate
        plain = problem.accumulator.size / 4 * (2 if problem.accumulator.kind == "complex" else 1)
        multiply = rows * cols * (128 / rate if rate else plain)  # a compute unit has 128 issue slots a cycle
        # Issue slots for one k: the multiply-adds, the reads of both stages, and the copy that fills them.
        slots = multiply + rows * cols * words * (1 / block_m + 1 / block_n) + 6 * (rows + cols)
        slots += 6 * (rows * problem.a.row_major + cols * problem.b.row_major - rows)
        per_unit = ceil_div(tiling.tiles, target.compute_units)
        if target.kind == "cpu":
            return 1e-5 + per_unit * slots * tiling.slice_k / (3 * target.clock_hz)
        resident = min(per_unit, self._groups_per_unit(config, problem))
        busy = resident * (slots * tiling.slice_k + 8 * rows * cols) / 128
        # A lone group waits out each slab's loads and barriers; several hide them from each other.
        alone = tiling.slice_k / slab * (400 + max(600, slab * slots / min(128, _items(config) / 2))) + 2000
        return gpu_seconds(per_unit / resident * max(busy, alone), problem, tiling, target)

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        run, tiling = self._run(config, problem), tiling_of(config, problem, band=8)
        resident = self._groups_per_unit(config, problem)
        return KernelParts(
            headers=self.kernel_headers(config, problem),
            constants=tile_constants(config, problem)
            | {"kGroupsPerUnit": resident}
            | {"kHasShortDrain": target.kind == "gpu" and not problem.sink.stores and problem.epilogue_work <= 4}
            | owner_constants(problem, config.tile[1] // config.block[1], config.tile[1]),
            fields=[x.operand_field(name, x.row_major, run) for name, x in (("a", problem.a), ("b", problem.b))],
            mainloop=self.mainloop_type(config, problem),
            tiling=tiling,
            max_groups=tiling.most_groups(resident * target.compute_units),
            items=_items(config),
            shared_bytes=self._shared_bytes(config, problem),
            run=min(16 // problem.accumulator.size, config.block[1]),
        )
