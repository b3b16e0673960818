"""The `universal` mainloop in its CPU shape: one work-item a group, wide vectors, and tiles sized for the caches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.panels import Panels, in_panels
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.workspace import Workspace

from .atoms import Atom
from .contract import Choice, Refusal
from .cpu_cost import DOT, IN_PLACE, PACK, PANELS, STREAMED_SLAB, TileCost, lanes_of
from .helpers import options, owner_constants, split_options, tile_constants, tiling_of, with_defaults
from .rules import fixed_rules, one_of
from .universal import FIXED, Universal

_PRIVATE_BYTES = 8 * 2**20
"""The most that a work-item may keep to itself."""
_SLAB = 384
"""Deep enough that updating the accumulators costs little, while a panel of A stays in the first-level cache."""
_DOT_SLAB = 8192


class _Kernel(NamedTuple):
    """The choices that make a kernel distinct. The tile's sides are run-time values, so they are not among them."""

    atom: Atom
    block: tuple[int, int]
    loaders: tuple[str, str]
    slab: int


def _registers(target: Target) -> int:
    return 16 if target.vector_bytes == 32 else 32


def _b_is_large(problem: Problem) -> bool:
    return problem.b.footprint(problem.batch) > problem.count * 2**16


def _capacity(block: tuple[int, int], loaders: tuple[str, str], problem: Problem) -> tuple[int, int]:
    """The largest tile that the builder picks. The kernel has room for it, and so serves every smaller one."""
    side = int(math.sqrt(2.25 * 2**20 / problem.accumulator.size))
    rows, cols = (side, side) if loaders[1] != IN_PLACE else (side // 12, side * 12)
    return round_up(rows, block[0]), round_up(cols, block[1])


def _compiled_tile(config: Choice, problem: Problem) -> tuple[int, int]:
    rows, cols = _capacity(config.block, config.loaders, problem)
    if config.tile[0] <= rows and config.tile[1] <= cols:
        return rows, cols
    return round_up(config.tile[0], config.block[0]), round_up(config.tile[1], config.block[1])


def loaders_suit_layout(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.loaders[0] == IN_PLACE and problem.a.indirect:
        return Refusal(f"A must be packed: {problem.a.irregularity}")
    if config.atom == DOT:
        if config.loaders != (IN_PLACE, IN_PLACE) or not (problem.a.row_major and problem.b.row_major):
            return Refusal("the dot atom reads both operands in place, and needs each to be stored along K")
    elif config.loaders[1] == IN_PLACE and problem.b.row_major and problem.n > 1:
        return Refusal("vectors run across B's columns, so a B that is stored along K must be packed")
    return None


def panels_suit_block(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.loaders[0] == PANELS or (config.loaders[1] == PANELS) != isinstance(problem.b, Panels):
        return Refusal(f"{PANELS!r} is the one loader of a B from anygemm.pack that is repacked, and of nothing else")
    if isinstance(problem.b, Panels) and (config.block[1] != problem.b.width or config.tile[1] % problem.b.width):
        return Refusal(f"a block must be one panel of {problem.b.width} columns, and a tile must be whole panels")
    return None


def fits_private_memory(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    """Stages are counted in the accumulator's type, which is the widest that an atom takes."""
    rows, cols = _compiled_tile(config, problem)
    packed = sum(side for side, loader in zip((rows, cols), config.loaders, strict=True) if loader == PACK)
    size = (rows * cols + packed * config.tile[2]) * problem.accumulator.size
    if size > _PRIVATE_BYTES:
        return Refusal(f"tile {config.tile} needs {size} bytes of private memory; the limit is {_PRIVATE_BYTES}")
    return None


class UniversalCpu(Universal):
    plain_atoms = (Atom("vector", "universal::VectorAtom<Config>"), Atom(DOT, "universal::DotAtom<Config>"))
    atoms: Sequence[Atom | str] = plain_atoms
    headers: Sequence[str] = ("universal/cpu_shape.hpp",)
    rules = (
        *fixed_rules(FIXED),
        one_of("loaders", PACK, IN_PLACE, PANELS),
        panels_suit_block,
        loaders_suit_layout,
        fits_private_memory,
    )

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        lanes = lanes_of(problem, target)
        if atom.types is not None and config.loaders != (PACK, PACK):
            return Refusal(f"the {atom.name} atom reads stages of its own types, so both operands must be packed")
        if atom.name != DOT and config.block[1] % lanes:
            return Refusal(f"a block's {config.block[1]} columns must be whole vectors of {lanes}")
        if config.tile[2] % (lanes * atom.packing) and PACK in config.loaders:
            return Refusal(f"a slab of {config.tile[2]} must be whole vectors of {lanes * atom.packing}")
        vectors = config.block[0] * config.block[1] // (1 if atom.name == DOT else lanes)
        if vectors > 2 * _registers(target):
            return Refusal(
                f"block {config.block} takes {vectors} vector registers; {target.name} has {_registers(target)}"
            )
        return super().refuses_atom(atom, config, problem, target)

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        if not target.vector_bytes:
            return Refusal(f"the vector and dot atoms need SIMD registers; {target.name} has none")
        return None

    def free_swaps(self, problem: Problem) -> Sequence[bool]:
        natural = not problem.outputs[0].row_major
        return [natural, not natural] if min(problem.m, problem.n) <= 32 else [natural]

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        return (operand is problem.b and self._keeps_panels(problem)) or super().gains_from_repack(problem, operand)

    def prepared(
        self, problem: Problem, repack: tuple[bool, bool], workspace: Workspace, target: Target
    ) -> tuple[Problem, list[Copy]]:
        if not (repack[1] and self._keeps_panels(problem)):
            return super().prepared(problem, repack, workspace, target)
        problem, copies = super().prepared(problem, (repack[0], False), workspace, target)
        b, more = in_panels(problem.b.matrix, self.blocks(problem, target)[0][1], problem.batch, workspace.kept)
        return replace(problem, b=b), copies + more

    def _keeps_panels(self, problem: Problem) -> bool:
        """A back end that has its own copy policies gets the plain operand that they expect."""
        return problem.constant_side == 1 and problem.k > 0 and type(self).copy_type is UniversalCpu.copy_type

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """For each kernel and split of K, the config with the best tile."""
        base = with_defaults(request, FIXED)
        for atom, block, loaders, slab in self._kernels(problem, target, request):
            kernel = base.completed(atom=atom.name, block=block, loaders=loaders)
            rows, cols = _capacity(block, loaders, problem)
            # With a single slab, large tiles save little packing, and their accumulators leave the cache.
            limits = [(rows, cols), (rows // 3, cols // 3)] if problem.k <= _SLAB else [(rows, cols)]
            fewest = problem.count * ceil_div(problem.m, rows) * ceil_div(problem.n, cols)
            for split_k in split_options(request, problem.k, slab, fewest, target.compute_units, ceil_div(1024, slab)):
                cores = target.compute_units // split_k
                tiles = [tile for limit in limits for tile in _even_tiles(problem, block, limit, slab, cores)]
                configs = (kernel.completed(tile=tile, split_k=split_k) for tile in options(request.tile, tiles))
                yield min(configs, key=lambda config: self.seconds(cast(Choice, config), problem, target))

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        """A large B that meets many rows always repays packing."""
        if min(problem.m, problem.n) > 64 and _b_is_large(problem) and problem.constant_side is None:
            return [Config(loaders=(loader, PACK)) for loader in (PACK, IN_PLACE)]
        return super().general_configs(problem, target)

    def resized(self, config: Config, chosen_for: Problem, problem: Problem) -> Config:
        """Keeps the number of tiles, and cuts them evenly again."""
        choice = cast(Choice, config)
        extents = [(chosen_for.m, problem.m), (chosen_for.n, problem.n)][:: -1 if config.swap else 1]
        rows, cols = (
            round_up(ceil_div(new, ceil_div(old, side)), multiple)
            for (old, new), side, multiple in zip(extents, choice.tile, choice.block, strict=False)
        )
        return config.completed(tile=(min(rows, choice.tile[0]), min(cols, choice.tile[1]), choice.tile[2]))

    def blocks(self, problem: Problem, target: Target) -> list[tuple[int, int]]:
        """The register blocks to try, for every atom but the dot atom."""
        lanes = lanes_of(problem, target)
        width = lanes * (2 if _registers(target) == 32 else 1)
        if problem.accumulator.kind == "complex":
            return [(4, width)]
        blocks = [(6, 2 * width), (4, 3 * width), (4, 2 * lanes)]
        return [*blocks, (12, lanes)] if problem.n <= lanes and (problem.n > 2 or problem.batch_invariant) else blocks

    def _kernels(self, problem: Problem, target: Target, request: Config) -> Iterator[_Kernel]:
        heights = [1] if problem.accumulator.kind == "complex" else [1, 2]
        flat_blocks = [(height, 4 * lanes_of(problem, target)) for height in heights]
        for atom in self.atoms_to_try(problem, target, request):
            if atom.name == DOT:
                for block in options(request.block, [(1, 4), (3, 3)]):
                    yield _Kernel(atom, block, request.loaders or (IN_PLACE, IN_PLACE), _DOT_SLAB)
                continue
            if isinstance(problem.b, Panels):
                yield from self._panel_kernels(atom, problem, target, request)
                continue
            ways = [(PACK, PACK), (IN_PLACE, PACK), (IN_PLACE, IN_PLACE)] if atom.types is None else [(PACK, PACK)]
            for loaders in options(request.loaders, ways):
                blocks, slab = self.blocks(problem, target), _SLAB
                if loaders[1] == IN_PLACE:
                    blocks = blocks + flat_blocks
                    if _b_is_large(problem) and not problem.batch_invariant:
                        slab = STREAMED_SLAB * (2 if PACK in loaders else 1)
                m, n, k = atom.shape
                whole_blocks = [(round_up(rows, m), round_up(cols, n)) for rows, cols in blocks]
                for block in options(request.block, whole_blocks):
                    yield _Kernel(atom, block, loaders, round_up(slab, k))

    def _panel_kernels(self, atom: Atom, problem: Problem, target: Target, request: Config) -> Iterator[_Kernel]:
        tallest, width = self.blocks(problem, target)[0]
        blocks = [(height, width) for height in sorted({1, 2, 4, tallest})]
        for loaders in options(request.loaders, [(PACK, PANELS), (IN_PLACE, PANELS)]):
            for block in options(request.block, blocks):
                yield _Kernel(atom, block, loaders, _SLAB)

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        return TileCost(config, self.atom_named(config.atom, problem), problem, target).seconds()

    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        template = "PackRows" if side == 0 and problem.a.row_major else "PackPanels"
        template = {IN_PLACE: "InPlace", PANELS: "ReadPanels"}.get(config.loaders[side], template)
        axis = "MN"[side]
        return self.copy_policy(template, config, problem, side, f"Config::kTile{axis}", f"Config::kBlock{axis}")

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        (rows, cols), lanes = _compiled_tile(config, problem), lanes_of(problem, target)
        span = min(16, lanes * (2 if problem.epilogue_work > 12 else 1))  # SPIR-V has no longer vectors
        # A strip of B's stage takes half of the second-level cache.
        strip = target.cache_bytes // 2 // (config.tile[2] * self.staged_type(config, problem, 1).size)
        constants = tile_constants(config, problem) | owner_constants(problem, span, cols)
        constants |= {"kTileM": rows, "kTileN": cols, "kLanes": lanes, "kSpanLanes": span}
        constants["kStripN"] = max(1, strip // config.block[1]) * config.block[1]

        tiling = tiling_of(config, problem, band=max(1, math.isqrt(target.compute_units)))
        b_along_k = problem.b.row_major and (config.loaders[1] == PACK or config.atom == DOT)
        return KernelParts(
            headers=self.kernel_headers(config, problem),
            constants=constants,
            fields=[problem.a.operand_field("a", problem.a.row_major, 1), problem.b.operand_field("b", b_along_k, 1)],
            mainloop=self.mainloop_type(config, problem),
            tiling=tiling,
            items=1,
            simd=True,
            max_groups=(16 if tiling.persistent else 64) * target.compute_units,
        )


def _even_tiles(
    problem: Problem, block: tuple[int, int], capacity: tuple[int, int], slab: int, cores: int
) -> Iterable[tuple[int, int, int]]:
    """Tiles that cut the result into equal parts, in a number that keeps all the cores busy."""
    if any(problem.ragged):  # no size is even for all groups, so these just halve the capacity in turn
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
