"""The `universal` mainloop in its matrix shape: sub-groups that each keep a block of sums for a matrix instruction."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import F16, F32
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import instance
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem

from .arrangement import Arrangement, Reads, arranged
from .atoms import Atom
from .contract import Choice, Mainloop, Refusal
from .gpu_atoms import FORMS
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

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64), (64, 16), (32, 32))
_GENERAL_TILES = ((128, 128), (64, 64), (16, 64))
_BLOCKS = ((64, 64), (32, 64), (32, 32), (16, 32), (16, 16), (8, 16))
_SLAB_BYTES = (128, 64)
_SPILLING = 20
"""How many times slower a kernel that may spill is taken to be. Almost any other is then preferred."""


class Registers(NamedTuple):
    """A device's 32-bit registers, which bound the blocks and the number of work-groups on a compute unit."""

    of_a_lane: int = 255
    of_a_unit: int = 65536
    spare: int = 40
    """How many of a lane's the compiler needs for addresses and the like."""
    for_a_load: int = 0
    """How many more of a lane's the compiler needs for each load of a slab."""


def _run_of(operand: Operand) -> int:
    """How many elements of a line one load brings."""
    return 8 if operand.codes else max(1, operand.access_along(operand.row_major))


class UniversalMatrix(Universal):
    plain_atoms = ()
    headers: Sequence[str] = ("universal/chunk_copy.hpp", "universal/matrix_atom.hpp")

    def __init__(self, atoms: Sequence[Atom], registers: Registers | None = None, on_request: bool = False) -> None:
        """Of the atoms that take a problem, the first is used."""
        for atom in atoms:
            if atom.types is None or atom.layouts.keys() != {"a", "b", "sums"}:
                raise ArgumentError(f"the matrix atom {atom.name!r} must list its types, and all three of its layouts")
        self.atoms, self.registers, self.on_request = atoms, registers or Registers(), on_request
        self.rules = (*fixed_rules(GPU_FIXED), blocks_divide_tile, self._fits_target)

    def usable_atoms(self, problem: Problem, target: Target) -> list[Atom]:
        return super().usable_atoms(problem, target)[:1]

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        """One chain of instructions runs through all of K, whatever the slab."""
        return config.swap and not problem.accumulator.is_integer

    def kernel_headers(self, config: Choice, problem: Problem) -> list[str]:
        return [self.atom_named(config.atom, problem).header, *self.headers]

    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        operand, rows = f"decltype(Params::{'ab'[side]})", f"Config::kTile{'MN'[side]}"
        staged, woven = self.staged_type(config, problem, side), self._reads(config, problem, side).woven
        return instance("universal::ChunkCopy", "Config", operand, rows, staged.cpp, woven)

    def _arrangement(self, config: Choice, problem: Problem) -> Arrangement:
        return arranged(self.atom_named(config.atom, problem), self.staged_type(config, problem, 0), config.block)

    def _reads(self, config: Choice, problem: Problem, side: int) -> Reads:
        arrangement = self._arrangement(config, problem)
        return arrangement.b if side else arrangement.a

    def _items(self, config: Choice, problem: Problem) -> int:
        blocks = config.tile[0] // config.block[0] * (config.tile[1] // config.block[1])
        return blocks * self.atom_named(config.atom, problem).lanes

    def _owners(self, config: Choice, problem: Problem) -> int:
        """How many work-items share a row of the tile."""
        sums = self.atom_named(config.atom, problem).layouts["sums"]
        return sums.lanes_in_a_row * (config.tile[1] // config.block[1])

    def _shared_bytes(self, config: Choice, problem: Problem) -> int:
        rows, cols, slab = config.tile
        stages = (rows + cols) * slab * self.staged_type(config, problem, 0).size
        return stages + problem.sink_bytes(rows, self._owners(config, problem), cols) + 32

    def _block_registers(self, config: Choice, problem: Problem) -> int:
        """The registers that a lane needs for its block: the sums, all of B's shares, and two of A's."""
        arrangement, lanes = self._arrangement(config, problem), self.atom_named(config.atom, problem).lanes
        sums = config.block[0] * config.block[1] // lanes * problem.accumulator.size // 4
        return sums + 2 * arrangement.a.registers + (arrangement.b.registers << len(arrangement.b.repeats))

    def _registers(self, config: Choice, problem: Problem) -> int:
        """An estimate of all that a lane needs."""
        copies = sum(self._copy_registers(config, problem, side) for side in (0, 1))
        bookkeeping = 16 * keeps_more_state(problem) + 4 * problem.is_paired
        return self._block_registers(config, problem) + copies + bookkeeping + self.registers.spare

    def _register_limit(self, config: Choice, problem: Problem) -> int:
        return min(self.registers.of_a_lane, self.registers.of_a_unit // self._items(config, problem))

    def _may_spill(self, config: Choice, problem: Problem) -> bool:
        """Whether the kernel may need more registers than a lane has.

        That depends on the operands' layouts. So it steers the builder's own choice, but never refuses a caller's
        config.
        """
        return self._registers(config, problem) > self._register_limit(config, problem)

    def _copy_registers(self, config: Choice, problem: Problem, side: int) -> int:
        """The registers for a lane's part of one operand's next slab, with the addresses of its loads."""
        operand, chunk = (problem.a, problem.b)[side], 16 // self.staged_type(config, problem, side).size
        chunks = ceil_div(config.tile[side] * config.tile[2] // chunk, self._items(config, problem))
        woven = self._reads(config, problem, side).woven
        chunks = max(chunks, 2 if woven else 1)
        loads = ceil_div(chunks * chunk, min(chunk, _run_of(operand)))
        if not operand.row_major:  # each value of K is another line
            loads = max(loads, chunk if woven else min(chunk, 4 * chunks))
        if operand.codes:  # each load brings its factors, and expanding it takes room too
            return loads * (5 + 2 * self.registers.for_a_load) + 2 * chunk
        return max(4 * chunks, loads) + loads * self.registers.for_a_load + chunks * operand.row_words

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if any(side & (side - 1) for side in (*config.tile, *config.block)):
            return Refusal(f"the sides of tile {config.tile} and block {config.block} must be powers of two")
        if refusal := Mainloop.refuses_atom(self, atom, config, problem, target):
            return refusal
        if config.tile[2] < (depth := self._arrangement(config, problem).depth):
            return Refusal(f"the {atom.name} atom reads {depth} values of K at once, so a slab must have as many")
        return None

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if refusal := within_limits(self._items(config, problem), self._shared_bytes(config, problem), target):
            return refusal
        needed, limit = self._block_registers(config, problem), self._register_limit(config, problem)
        return Refusal(f"needs over {needed} registers in a lane; {limit} are available") if needed > limit else None

    def _groups_per_unit(self, config: Choice, problem: Problem, target: Target) -> int:
        registers = self._items(config, problem) * max(128, self._registers(config, problem))
        by_memory = target.shared_bytes // self._shared_bytes(config, problem)
        return max(1, min(4, by_memory, self.registers.of_a_unit // registers))

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return operand.access_along(operand.row_major) * operand.dtype.size < 16

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        atoms = self.usable_atoms(problem, target)
        return [Config(tile=tile) for atom in atoms for tile in self._tiles(_GENERAL_TILES, atom, problem)]

    @staticmethod
    def _tiles(sides: Sequence[tuple[int, int]], atom: Atom, problem: Problem) -> list[tuple[int, int, int]]:
        size = staged_size(atom, problem)
        return [(rows, cols, slab_bytes // size) for rows, cols in sides for slab_bytes in _SLAB_BYTES]

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        for atom in self.atoms_to_try(problem, target, request):
            for tile in options(request.tile, self._tiles(_TILES, atom, problem)):
                base = with_defaults(request, GPU_FIXED).completed(atom=atom.name, tile=tile)
                base = base if request.block else self._with_block(base, atom, problem, target)
                tiles = problem.tile_count(tile)
                for split_k in split_options(request, problem.k, tile[2], tiles, 2 * target.compute_units):
                    yield base.completed(split_k=split_k)

    def _with_block(self, config: Config, atom: Atom, problem: Problem, target: Target) -> Config:
        """Adds the largest block that fits the target without spills, and still leaves four sub-groups."""
        assert config.tile is not None
        (rows, cols, _), (m, n, _) = config.tile, atom.shape
        for block in _BLOCKS:
            choice = cast(Choice, config.completed(block=block))
            if rows * cols < 4 * block[0] * block[1] or blocks_divide_tile(choice, problem, target):
                continue
            refusal = self.refuses_atom(atom, choice, problem, target) or self._fits_target(choice, problem, target)
            if not (refusal or self._may_spill(choice, problem)):
                return cast(Config, choice)
        return config.completed(block=(max(m, min(16, rows)), max(n, min(16, cols))))

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        tiling, (rows, cols, slab) = tiling_of(config, problem), config.tile
        atom, size = self.atom_named(config.atom, problem), self.staged_type(config, problem, 0).size
        # The cycles of one slab. Work-group memory moves 128 bytes in a cycle, and a copy passes through it twice.
        multiply = rows * cols * slab / (atom.rate or 128)
        read = rows * cols * slab * size * (1 / config.block[0] + 1 / config.block[1]) / 128
        copy = 0.0
        for side, operand in ((rows, problem.a), (cols, problem.b)):
            access = min(16 // size, _run_of(operand))
            copy += side * slab * max(0.06 if operand.codes else size / 64, 0.1 / access)
        per_unit = ceil_div(tiling.tiles, target.compute_units)
        resident = min(per_unit, self._groups_per_unit(config, problem, target))
        slabs, epilogue = tiling.slice_k / slab, rows * cols / 16
        # One group waits out each slab's loads and barriers. Each further one adds only the time that it is busy.
        alone = slabs * (200 + copy + max(800, multiply, read)) + epilogue + 1500
        busy = slabs * (max(multiply, read + copy) + 60) + epilogue
        seconds = gpu_seconds(per_unit / resident * (alone + (resident - 1) * busy), problem, tiling, target)
        return seconds * (_SPILLING if self._may_spill(config, problem) else 1)

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        tiling = tiling_of(config, problem, band=8)
        arrangement, resident = self._arrangement(config, problem), self._groups_per_unit(config, problem, target)
        operands = ("a", problem.a), ("b", problem.b)
        return KernelParts(
            headers=self.kernel_headers(config, problem),
            constants=tile_constants(config, problem)
            | {"kGroupsPerUnit": resident}
            | owner_constants(problem, self._owners(config, problem), config.block[1]),
            fields=[x.operand_field(name, x.row_major, 16 // x.dtype.size) for name, x in operands],
            mainloop=self.mainloop_type(config, problem),
            tiling=tiling,
            max_groups=tiling.most_groups(resident * target.compute_units),
            items=self._items(config, problem),
            shared_bytes=self._shared_bytes(config, problem),
            run=arrangement.sums.run,
            definitions=arrangement.declaration(),
        )


class SoftwareMatrix(UniversalMatrix):
    """The same kernels, with their instruction in software. It is for testing, and runs only if its atom is named."""

    in_software = True

    def _shared_bytes(self, config: Choice, problem: Problem) -> int:
        layouts = self.atom_named(config.atom, problem).layouts
        exchanged = sum(2 ** len(layouts[name].element_steps) for name in "ab") * problem.accumulator.size
        return super()._shared_bytes(config, problem) + self._items(config, problem) * exchanged


def _in_software() -> Iterator[SoftwareMatrix]:
    """One mainloop for each atom that takes f16. It has the software forms of all atoms that need that feature."""
    for family in (each.hardware.name for each in FORMS if each.hardware.types == ((F16, F16, F32),)):
        yield SoftwareMatrix([each.software for each in FORMS if family in each.hardware.features], on_request=True)


_IN_SOFTWARE = tuple(_in_software())


def software_mainloops(target: Target) -> Sequence[Mainloop]:
    """The mainloops of software forms, which every CPU gets beside those of its back end."""
    return _IN_SOFTWARE if target.kind == "cpu" else ()
