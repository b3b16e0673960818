"""Candidates for the `sm80` mainloop: cp.async, ldmatrix and mma.sync."""

from collections.abc import Hashable, Iterator, Sequence
from typing import cast

from anygemm import Config, Target
from anygemm.plugin import (
    Choice,
    KernelParts,
    Operand,
    Problem,
    Refusal,
    blocks_divide_tile,
    ceil_div,
    composed,
    fixed_rules,
    gpu_seconds,
    one_of,
    options,
    owner_constants,
    round_up,
    split_options,
    tile_constants,
    tiling_of,
    with_defaults,
    within_limits,
)

from .atoms import SUMS, mma_atoms
from .quantized import CODES, encoding_of, expanding_instructions
from .tensor_cores import (
    CP_ASYNC,
    REALIGN,
    REGISTERS,
    THREAD_LOADERS,
    TensorCoreMainloop,
    code_stages,
    patch_columns,
    patch_sink,
    rolls_epilogue,
    sink_headers,
)

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64), (64, 32), (32, 32))
_GENERAL_TILES = ((128, 128), (64, 64), (16, 64))
_FIXED = {"cluster": (1, 1), "schedule": "tiled", "store": "direct", "producers": None}
_BLOCKS = ((64, 64), (32, 64), (32, 32), (16, 32), (16, 16))


def _threads(config: Choice) -> int:
    return config.tile[0] // config.block[0] * (config.tile[1] // config.block[1]) * 32


def _registers(block: tuple[int, int], atom: str, problem: Problem) -> int:
    """An estimate for one thread: accumulators, two sets of fragments, and addresses."""
    words = problem.accumulator.size // 4
    fragments = (block[0] + block[1]) // 2 * words
    return block[0] * block[1] // 32 * words + fragments * (2 if atom == "tf32x3" else 1) + 56


def _owners(tile: tuple[int, int, int], block: tuple[int, int]) -> int:
    """How many threads share a row of the tile."""
    return SUMS.lanes_in_a_row * max(1, tile[1] // block[1])


def _sink_bytes(tile: tuple[int, int, int], block: tuple[int, int], problem: Problem) -> int:
    return round_up(problem.sink_bytes(tile[0], _owners(tile, block), tile[1]), 1024)


class Sm80(TensorCoreMainloop):
    name = "sm80"

    def __init__(self, capability: int) -> None:
        self.atoms = mma_atoms(capability)
        self.rules = (
            *fixed_rules(_FIXED),
            one_of("loaders", *THREAD_LOADERS),
            self.loaders_suit_operands,
            blocks_divide_tile,
            self._shapes_suit_instructions,
            self._fits_target,
        )

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        if "cp_async" not in self.features(target):
            return Refusal(f"cp.async needs SM80 or later; {target.name} is {target.architecture}")
        return None

    def _shapes_suit_instructions(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        depth = 2 * self.atom_named(config.atom, problem).shape[2]  # the two sets of fragments alternate
        if config.block[0] % 16 or config.block[1] % 16 or config.tile[2] % depth:
            return Refusal(f"a warp's block must be a multiple of 16x16, and a slab a multiple of {depth}")
        if CODES in config.loaders and _threads(config).bit_count() > 1:
            return Refusal(f"the loader {CODES!r} needs a number of warps that is a power of two")
        return None if config.stages >= 2 else Refusal("needs at least 2 stages")

    def _shared_bytes(self, config: Choice, problem: Problem) -> int:
        stages = config.stages * self.stage_bytes(config.tile, config.loaders, problem)
        return stages + _sink_bytes(config.tile, config.block, problem)

    def _fits_target(self, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if refusal := within_limits(_threads(config), self._shared_bytes(config, problem), target):
            return refusal
        needed, limit = _registers(config.block, config.atom, problem), min(255, 65536 // _threads(config))
        return Refusal(f"needs about {needed} registers in a thread; {limit} are available") if needed > limit else None

    def swaps(self, problem: Problem) -> Sequence[bool]:
        is_lopsided = problem.precision == "tf32x3" or (problem.a.codes and problem.b.codes)
        return [False] if problem.batch_invariant and is_lopsided else super().swaps(problem)

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        """One chain of instructions runs through all of K. Only tf32x3 treats its two operands differently."""
        return code_stages(config) or (config.swap and config.atom == "tf32x3")

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        if not self.usable_atoms(problem, target):
            return []
        # tf32x3 takes so many registers that the largest leaves room for only one group.
        tiles = (*_GENERAL_TILES, (64, 128)) if problem.precision == "tf32x3" else _GENERAL_TILES
        return [Config(tile=(*sides, self._slab(problem))) for sides in tiles]

    def _slab(self, problem: Problem) -> int:
        return max(32, 128 // self.stage_type(problem, problem.a).size)

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        atom = request.atom or self.usable_atoms(problem, target)[0].name
        loaders = self.thread_loader(problem, problem.a), self.thread_loader(problem, problem.b)
        base = with_defaults(request, _FIXED | {"atom": atom, "loaders": loaders})
        for tile in options(request.tile, [(*sides, self._slab(problem)) for sides in _TILES]):
            block = request.block or self._block_for(tile, atom, problem)
            # A group of four warps needs company on its multiprocessor, so it gets half the shared memory.
            room = target.shared_bytes // (2 if tile[0] * tile[1] <= 4 * block[0] * block[1] else 1)
            room -= _sink_bytes(tile, block, problem)
            fitting = room // self.stage_bytes(tile, request.loaders or loaders, problem)
            stages = request.stages or max(2, min(5, fitting))
            tiles = problem.tile_count(tile)
            for split_k in split_options(request, problem.k, tile[2], tiles, 2 * target.compute_units):
                yield base.completed(tile=tile, block=block, stages=stages, split_k=split_k)

    @staticmethod
    def _block_for(tile: tuple[int, int, int], atom: str, problem: Problem) -> tuple[int, int]:
        """The largest block that fits in registers and still leaves four warps."""
        for rows, cols in _BLOCKS:
            divides = not (tile[0] % rows or tile[1] % cols) and tile[0] * tile[1] >= 4 * rows * cols
            if divides and _registers((rows, cols), atom, problem) <= 255:
                return rows, cols
        return _BLOCKS[-1]

    def _groups_per_unit(self, config: Choice, problem: Problem, target: Target) -> int:
        by_registers = 65536 // (_threads(config) * max(128, _registers(config.block, config.atom, problem)))
        return max(1, min(by_registers, target.shared_bytes // self._shared_bytes(config, problem)))

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        tiling = tiling_of(config, problem)
        (rows, cols, slab), (block_m, block_n) = config.tile, config.block
        dtype = self.stage_type(problem, problem.a)
        multiply = rows * cols * slab / cast(float, self.atom_named(config.atom, problem).rate)
        # ldmatrix transposes only 16-bit elements. Other stages whose lines cross K are read an element at a time.
        gathers = [
            1 if dtype.size in (2, 8) or self.along_k(problem, x) else 8 / dtype.size for x in (problem.a, problem.b)
        ]
        read = rows * cols * slab * dtype.size * (gathers[0] / block_n + gathers[1] / block_m) / 128
        load = sum(
            side * slab * self._load_cycles(problem, operand, loader)
            for side, loader, operand in zip((rows, cols), config.loaders, (problem.a, problem.b), strict=True)
        )
        # Every warp expands its own fragments, with four instructions a cycle between them all.
        expansions = cols / block_n * rows, rows / block_m * cols
        for operand, loader, repeats in zip((problem.a, problem.b), config.loaders, expansions, strict=True):
            if loader == CODES:
                multiply += repeats * slab / 64 * (expanding_instructions(operand) + 2) / 3
        busy = max(multiply, read, load) + 0.15 * (read + load)
        latency = 550 + (900 / (config.stages - 1) if set(config.loaders) <= {CP_ASYNC, CODES} else 1500)

        per_unit = ceil_div(tiling.tiles, target.compute_units)
        resident = min(per_unit, self._groups_per_unit(config, problem, target))
        slabs, epilogue = tiling.slice_k // slab, rows * cols * (18 + problem.epilogue_work) / 48
        together, alone = resident * (slabs * busy + epilogue), slabs * max(busy, latency) + epilogue + 1200
        cycles = per_unit / resident * max(together, alone)
        return gpu_seconds(cycles, problem, tiling, target) + 5e-9 * min(tiling.tiles, target.compute_units)

    def _load_cycles(self, problem: Problem, operand: Operand, loader: str) -> float:
        """The cycles that a loader takes for one element."""
        if loader == CODES:
            return float(encoding_of(operand).bytes_a_weight / 40)
        if loader == REGISTERS:  # a window's elements may each lie in a cache line of their own
            return 0.5 if operand.indirect and not operand.access_along(True) else 0.12
        return operand.dtype.size / (10 if loader == REALIGN else min(40, 5 * self.access_bytes(problem, operand)))

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        tiling = tiling_of(config, problem, band=max(1, 2048 // config.tile[0]))
        threads, resident = _threads(config), self._groups_per_unit(config, problem, target)
        spare = min(255, 65536 // (threads * resident)) - _registers(config.block, config.atom, problem)
        (field_a, loader_a), (field_b, loader_b) = (
            self.thread_parts(config, problem, side, threads, spare) for side in (0, 1)
        )
        atom = self.atom_named(config.atom, problem)
        return KernelParts(
            headers=[
                "sm80/mainloop.hpp",
                atom.header,
                *["cuda/code_stage.hpp"] * (CODES in config.loaders),
                *sink_headers(problem),
            ],
            constants=tile_constants(config, problem)
            | owner_constants(problem, _owners(config.tile, config.block), config.block[1])
            | {
                "kStages": config.stages,
                "kPatchN": min(32, patch_columns(config.block[1], problem)),
                "kRollsEpilogue": rolls_epilogue(problem),
                "kGroupsPerUnit": resident,
            },
            fields=[field_a, field_b],
            mainloop=composed("sm80::Mainloop", loader_a, loader_b, atom.cpp_type),
            tiling=tiling,
            max_groups=tiling.most_groups(resident * target.compute_units),
            items=threads,
            shared_bytes=self._shared_bytes(config, problem),
            sink=patch_sink(problem),
            run=2,
        )
