"""The `universal` mainloop in its CPU shape: one work-item a group, wide vectors, and tiles sized for the caches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, F16
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import slice_depth

from .contract import Choice, Refusal, one_of, options, owner_constants, split_options, tile_constants, tiling_of
from .universal import Universal

PACK, IN_PLACE = "pack", "in_place"
_SLAB = 384
"""Deep enough to make light of updating the accumulators, with a panel of A still in the first-level cache."""
_STREAMED_SLAB = 8
"""Rows of B that are read side by side when it is not packed: few enough for the prefetcher to follow."""
_DOT_SLAB = 8192
_PRIVATE_BYTES = 8 * 2**20
"""What a work-item may keep on its stack."""


def _lanes(problem: Problem, target: Target) -> int:
    accumulator = problem.accumulator
    return target.vector_bytes // (accumulator.size // 2 if accumulator.kind == "complex" else accumulator.size)


def _registers(target: Target) -> int:
    return 16 if target.vector_bytes == 32 else 32


def _capacity(block: tuple[int, int], loaders: tuple[str, str], problem: Problem) -> tuple[int, int]:
    """The largest tile that the builder picks. Smaller ones share its kernel."""
    side = int(math.sqrt(2.25 * 2**20 / problem.accumulator.size))
    rows, cols = (side, side) if loaders[1] == PACK else (side // 12, side * 12)
    return round_up(rows, block[0]), round_up(cols, block[1])


def _compiled_tile(config: Choice, problem: Problem) -> tuple[int, int]:
    rows, cols = _capacity(config.block, config.loaders, problem)
    if config.tile[0] <= rows and config.tile[1] <= cols:
        return rows, cols
    return round_up(config.tile[0], config.block[0]), round_up(config.tile[1], config.block[1])


def block_suits_vectors(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    lanes = _lanes(problem, target)
    vectors = config.block[0] * config.block[1] // (lanes if config.atom == "vector" else 1)
    if config.atom == "vector" and config.block[1] % lanes:
        return Refusal(f"a block's {config.block[1]} columns must be whole vectors of {lanes}")
    if config.tile[2] % lanes and PACK in config.loaders:
        return Refusal(f"a slab of {config.tile[2]} must be whole vectors of {lanes}")
    if vectors > 2 * _registers(target):
        return Refusal(f"block {config.block} takes {vectors} vector registers; {target.name} has {_registers(target)}")
    return None


def loaders_suit_layout(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.loaders[0] == IN_PLACE and problem.a.indirect:
        return Refusal(f"A must be packed: {problem.a.irregularity}")
    if config.atom == "dot":
        if config.loaders != (IN_PLACE, IN_PLACE) or not (problem.a.row_major and problem.b.row_major):
            return Refusal("the dot atom reads both operands in place, and needs each to be stored along K")
    elif config.loaders[1] == IN_PLACE and problem.b.row_major and problem.n > 1:
        return Refusal("vectors run across B's columns, so a B that is stored along K must be packed")
    return None


def fits_private_memory(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    rows, cols = _compiled_tile(config, problem)
    packed = sum(side for side, loader in zip((rows, cols), config.loaders, strict=True) if loader == PACK)
    size = (rows * cols + packed * config.tile[2]) * problem.accumulator.size
    if size > _PRIVATE_BYTES:
        return Refusal(f"tile {config.tile} needs {size} bytes of private memory; the limit is {_PRIVATE_BYTES}")
    return None


class UniversalCpu(Universal):
    atoms = ("vector", "dot")
    headers: Sequence[str] = ("universal/cpu_shape.hpp",)
    rules = (
        one_of("stages", 2),
        one_of("cluster", (1, 1)),
        one_of("schedule", "tiled"),
        one_of("store", "direct"),
        one_of("producers", None),
        one_of("loaders", PACK, IN_PLACE),
        block_suits_vectors,
        loaders_suit_layout,
        fits_private_memory,
    )

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        return (
            None
            if target.vector_bytes
            else Refusal(f"the vector and dot atoms need SIMD registers; {target.name} has none")
        )

    def swaps(self, problem: Problem) -> Sequence[bool]:
        natural = not problem.outputs[0].row_major
        return [natural, not natural] if min(problem.m, problem.n) <= 32 else [natural]

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        fixed = {"stages": 2, "cluster": (1, 1), "schedule": "tiled", "store": "direct"}
        base = request.completed(**(fixed | request.given()))
        for atom, block, loaders, slab in self._kernels(problem, target, request):
            kernel = base.completed(atom=atom, block=block, loaders=loaders)
            capacity = _capacity(block, loaders, problem)
            fewest = problem.count * ceil_div(problem.m, capacity[0]) * ceil_div(problem.n, capacity[1])
            for split_k in split_options(request, problem.k, slab, fewest, target.compute_units, ceil_div(1024, slab)):
                # With a single slab, large tiles save little packing, and their accumulators leave the cache.
                limits = [capacity] + [(capacity[0] // 3, capacity[1] // 3)] * (problem.k <= _SLAB)
                cores = target.compute_units // split_k
                tiles = options(
                    request.tile, [x for each in limits for x in _even_tiles(problem, block, each, slab, cores)]
                )
                configs = (kernel.completed(tile=tile, split_k=split_k) for tile in tiles)
                yield min(configs, key=lambda config: self.seconds(cast(Choice, config), problem, target))

    def blocks(self, problem: Problem, target: Target) -> list[tuple[int, int]]:
        """The register blocks that the vector atom tries."""
        lanes, wide = _lanes(problem, target), 2 if _registers(target) == 32 else 1
        if problem.accumulator.kind == "complex":
            return [(4, lanes * wide)]
        return [(6, 2 * lanes * wide), (4, 3 * lanes * wide), (4, 2 * lanes)] + [(12, lanes)] * (2 < problem.n <= lanes)

    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        packing = "PackRows" if side == 0 and problem.a.row_major else "PackPanels"
        name, axis = packing if config.loaders[side] == PACK else "InPlace", "MN"[side]
        return f"universal::{name}<Config, decltype(Params::{'ab'[side]}), Config::kTile{axis}, Config::kBlock{axis}>"

    def _kernels(
        self, problem: Problem, target: Target, request: Config
    ) -> Iterator[tuple[str, tuple[int, int], tuple[str, str], int]]:
        square, heights = self.blocks(problem, target), [1] if problem.accumulator.kind == "complex" else [1, 2]
        flat = [(height, 4 * _lanes(problem, target)) for height in heights]
        for atom in options(request.atom, ("vector", "dot")):
            if atom == "dot":
                for block in options(request.block, [(1, 4), (3, 3)]):
                    yield atom, block, request.loaders or (IN_PLACE, IN_PLACE), _DOT_SLAB
                continue
            for loaders in options(request.loaders, [(PACK, PACK), (IN_PLACE, PACK), (IN_PLACE, IN_PLACE)]):
                streamed = loaders[1] == IN_PLACE and problem.b.footprint(problem.batch) > problem.count * 2**16
                for block in options(request.block, square + (flat if loaders[1] == IN_PLACE else [])):
                    yield (
                        atom,
                        block,
                        loaders,
                        _STREAMED_SLAB * (1 if PACK not in loaders else 2) if streamed else _SLAB,
                    )

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        lanes, (block_m, block_n), slab = _lanes(problem, target), config.block, config.tile[2]
        rows, cols = min(config.tile[0], problem.m), min(config.tile[1], problem.n)
        depth = min(problem.k, slice_depth(problem.k, slab, config.split_k))
        slabs, down, across = ceil_div(depth, slab), problem.pieces(0, rows, block_m), problem.pieces(1, cols, block_n)
        cost_a, cost_b = _read_cycles(problem.a, problem, lanes), _read_cycles(problem.b, problem, lanes)
        multiply = 2 if problem.accumulator.kind == "complex" else 0.5 if problem.accumulator.is_inexact else 1

        # A step is bound by two multiply-adds a cycle, by two loads a cycle, or by the multiply-add's latency.
        if config.atom == "dot":
            # With more than one block of rows, A's come from the second-level cache every time.
            step = max(multiply * block_m * block_n, block_m * (cost_a + 2.5 * (down > 1)) + block_n * cost_b, 4)
            block = depth / lanes * step + slabs * block_m * block_n * (lanes + depth % lanes) + 30
        else:
            vectors = max(1, block_n // lanes)
            load_a = 0.5 if config.loaders[0] == PACK or problem.a.dtype is problem.accumulator else 2
            load_b = 0.5 if config.loaders[1] == PACK else cost_b * (1 if cols >= block_n else lanes)
            loads = block_m * load_a + vectors * load_b
            chain = 4.4 if slab > 4 * _STREAMED_SLAB else 0  # short blocks overlap each other
            step = max(multiply * block_m * vectors, loads, chain) + 0.02 * loads + 0.02 * vectors
            step *= _in_place_penalty(config, problem, across, down)
            block = depth * step + slabs * (block_m * vectors + 12)
        cycles = down * across * block

        if config.loaders[0] == PACK:
            cycles += rows * depth / lanes * (cost_a + (1 if problem.a.row_major else 2))
            cycles += rows * depth / problem.a.run * 30 * problem.a.indirect  # each run is looked up
        if config.loaders[1] == PACK:
            cycles += across * block_n * depth / lanes * (cost_b + (2.5 if problem.b.row_major else 1))
        scattered = lanes * 3 if problem.outputs[0].access == 0 else 0
        evicted = 2 * (rows * cols * problem.accumulator.size > target.cache_bytes // 2)
        cycles += rows * ceil_div(cols, lanes) * (2 + problem.epilogue_work + scattered + evicted) + 200

        # Packing waits for memory with the multiply units idle. An operand read in place partly arrives behind them.
        cached = problem.read_bytes < 16 * target.cache_bytes
        bytes_per_cycle = (3 if cached else 1) * target.bandwidth / target.compute_units / target.clock_hz
        waits = dict.fromkeys(config.loaders, 0.0)
        for operand, side, loader in zip((problem.a, problem.b), (rows, cols), config.loaders, strict=True):
            # The prefetcher takes a few lines to find each new run.
            run = operand.dtype.size * (
                min(depth, depth if loader == IN_PLACE else slab) if operand.row_major else side
            )
            waits[loader] += (
                depth * side * operand.dtype.size / bytes_per_cycle * (1 + (0 if cached else 512 / max(run, 1024)))
            )
        cycles = math.pow(cycles**1.6 + waits.get(IN_PLACE, 0) ** 1.6, 1 / 1.6) + waits.get(PACK, 0)

        tiles = problem.count * ceil_div(problem.m, rows) * ceil_div(problem.n, cols) * ceil_div(problem.k, depth)
        # Cores do not finish together, which costs more the larger the last tile is.
        rounds = ceil_div(tiles, target.compute_units) + 0.03
        return (8e-6 if tiles == 1 else 1e-5) + rounds * cycles / target.clock_hz

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        rows, cols = _compiled_tile(config, problem)
        constants = tile_constants(config, problem) | {
            "kTileM": rows,
            "kTileN": cols,
            "kLanes": _lanes(problem, target),
        }
        span = min(16, _lanes(problem, target) * (2 if problem.epilogue_work > 12 else 1))  # SPIR-V's most
        constants |= {"kSpanLanes": span} | owner_constants(problem, span, cols)
        strip = target.cache_bytes // 2 // (config.tile[2] * problem.accumulator.size)
        constants["kStripN"] = max(1, strip // config.block[1]) * config.block[1]

        tiling = tiling_of(config, problem, band=max(1, math.isqrt(target.compute_units)))
        b_along_k = problem.b.row_major and (config.loaders[1] == PACK or config.atom == "dot")
        a_along_k = problem.a.row_major
        return KernelParts(
            headers=self.headers,
            constants=constants,
            fields=[problem.a.operand_field("a", a_along_k, 1), problem.b.operand_field("b", b_along_k, 1)],
            mainloop=self.mainloop_type(config, problem),
            tiling=tiling,
            items=1,
            simd=True,
            max_groups=(16 if tiling.persistent else 64) * target.compute_units,
        )


def _read_cycles(operand: Matrix, problem: Problem, lanes: int) -> float:
    """For one vector of an operand, converted."""
    convert = 0 if operand.dtype is problem.accumulator else 0.5 if operand.dtype in (F16, BF16) else 3
    return convert + (0.5 if operand.lines(operand.row_major).access else lanes)


def _in_place_penalty(config: Choice, problem: Problem, across: float, down: float) -> float:
    """An operand in place is spread over more cache lines and pages than a packed one, and its rows may collide."""
    penalty = 1.0
    if config.loaders[0] == IN_PLACE and problem.a.footprint(problem.batch) > problem.count * 2**17:
        penalty *= 1.08 if problem.a.row_major else 1.08 + 1 / across
        penalty *= 1 if config.block[0] <= 8 else 2  # more rows than a cache set has ways
    if config.loaders[1] == IN_PLACE and down > 1 and problem.b.footprint(problem.batch) > problem.count * 2**15:
        penalty *= 1.6
    return penalty


def _even_tiles(
    problem: Problem, block: tuple[int, int], capacity: tuple[int, int], slab: int, cores: int
) -> Iterable[tuple[int, int, int]]:
    """Tiles of equal size whose number suits the cores."""
    if any(problem.ragged):  # no size is even for all, so the largest that gives enough tiles comes first
        return [(round_up(capacity[0] >> i, block[0]), round_up(capacity[1] >> i, block[1]), slab) for i in range(4)]
    down, across = ceil_div(problem.m, capacity[0]), ceil_div(problem.n, capacity[1])
    share = max(1, cores // problem.count)
    rounds = ceil_div(down * across, share)
    grids = {(down, across)}
    for count in (rounds * share, (rounds + 1) * share):
        square = round(math.sqrt(count * problem.m / problem.n))
        for rows in {down, down + 1, square - 1, square, square + 1, 1 << square.bit_length(), count // across}:
            if rows >= down:
                grids.add((rows, max(across, count // rows)))
    return {
        (round_up(ceil_div(problem.m, rows), block[0]), round_up(ceil_div(problem.n, cols), block[1]), slab)
        for rows, cols in grids
    }
