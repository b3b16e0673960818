"""The `universal` mainloop in its CPU shape: one work-item a group, wide vectors, and tiles sized for the caches."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.panels import Panels, in_panels
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.tiling import TriangleTiling
from anygemm_builder.problem.workspace import Workspace

from . import cpu_atoms, cpu_tiles
from .atoms import Atom
from .contract import Choice, Refusal
from .cpu_atoms import DOT
from .cpu_cost import IN_PLACE, PACK, PANELS, STREAMED_SLAB, TRIANGLE, TileCost, is_cached, lanes_of, runs_along_k
from .cpu_quantized import BLOCK_ATOMS, CODES, BlockAtom, has_code_panels, keeps_codes_of_a
from .helpers import options, owner_constants, split_options, tile_constants, tiling_of, with_defaults
from .rules import fixed_rules, one_of
from .universal import FIXED, Universal, staged_size

_PRIVATE_BYTES = 8 * 2**20
"""The most that a work-item may keep to itself."""
_SLAB = 384
"""The usual depth of a slab, which a packed atom counts in 4-byte words. A panel of A then stays in the cache."""
_DOT_SLAB = 8192
_CODES_SLAB, _STREAMED_CODES_SLAB = 1024, 4096
"""The slabs for codes that are read in place: by many rows of A, and by so few that memory sets the pace."""
_OWN_ATOMS = frozenset((*cpu_atoms.PLAIN, *cpu_atoms.INSTRUCTIONS, *BLOCK_ATOMS))
_FIXED = {name: value for name, value in FIXED.items() if name != "schedule"}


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


def loaders_suit_layout(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    for name, operand, loader in zip("AB", (problem.a, problem.b), config.loaders, strict=True):
        if loader == IN_PLACE and (operand.indirect or operand.codes):
            return Refusal(f"{name} must be packed: {operand.irregularity}")
    if runs_along_k(config):
        if config.loaders != (IN_PLACE, IN_PLACE) or not (problem.a.row_major and problem.b.row_major):
            return Refusal(f"the {config.atom} atom reads both operands in place only if each is stored along K")
    elif config.loaders[1] == IN_PLACE and problem.b.row_major and problem.n > 1:
        return Refusal("vectors run across B's columns, so a B that is stored along K must be packed")
    return None


def panels_suit_block(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.loaders[0] == PANELS or (config.loaders[1] == PANELS) != isinstance(problem.b, Panels):
        return Refusal(f"{PANELS!r} is the one loader of a B from anygemm.pack that is repacked, and of nothing else")
    if isinstance(problem.b, Panels) and (config.block[1] != problem.b.width or config.tile[1] % problem.b.width):
        return Refusal(f"a block must be one panel of {problem.b.width} columns, and a tile must be whole panels")
    return None


def codes_suit_loader(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if CODES in config.loaders and not (config.loaders[0] != CODES and _reads_code_panels(config, problem)):
        return Refusal(f"{CODES!r} is for a quantised B along K, and tiles that are whole blocks by a multiple of 32")
    return None


def _reads_code_panels(config: Choice, problem: Problem) -> bool:
    return has_code_panels(problem) and config.tile[1] % config.block[1] == 0 and config.tile[2] % 32 == 0


class UniversalCpu(Universal):
    plain_atoms = cpu_atoms.PLAIN
    atoms: Sequence[Atom | str] = (*plain_atoms, *cpu_atoms.INSTRUCTIONS, *BLOCK_ATOMS)
    headers: Sequence[str] = ("universal/cpu_shape.hpp",)
    rules = (
        *fixed_rules(_FIXED),
        one_of("schedule", "tiled", TRIANGLE),
        one_of("loaders", PACK, IN_PLACE, PANELS, CODES),
        codes_suit_loader,
        panels_suit_block,
        loaders_suit_layout,
    )

    def features(self, target: Target) -> Collection[str]:
        return cpu_atoms.features_at_width(target)

    def usable_atoms(self, problem: Problem, target: Target) -> list[Atom]:
        """The atoms that take the problem. Of each kind of built-in instruction, only the fastest is kept."""
        usable = super().usable_atoms(problem, target)
        ours = sorted((each for each in usable if each in _OWN_ATOMS and each.rate), key=lambda atom: atom.rate or 0)
        fastest = {(bool(each.blocks), each.takes_codes): each for each in ours}.values()
        return [each for each in usable if each not in ours or each in fastest]

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        lanes, along_k = lanes_of(problem, target), runs_along_k(config)
        if atom.takes_codes:
            if config.loaders != (PACK, CODES) or config.tile[2] % 128:
                return Refusal(
                    f"the {atom.name} atom needs the loaders {(PACK, CODES)}, and slabs of a multiple of 128"
                )
        elif atom.types is not None and config.loaders != (PACK, PACK) and not (along_k and atom.dot_type):
            return Refusal(f"the {atom.name} atom reads stages of its own types, so both operands must be packed")
        if not along_k and config.block[1] % lanes:
            return Refusal(f"a block's {config.block[1]} columns must be whole vectors of {lanes}")
        if config.tile[2] % (lanes * atom.packing) and PACK in config.loaders:
            return Refusal(f"a slab of {config.tile[2]} must be whole vectors of {lanes * atom.packing}")
        vectors = config.block[0] * config.block[1] // (1 if along_k else lanes)
        if vectors > 2 * _registers(target) and not atom.blocks:
            return Refusal(
                f"block {config.block} takes {vectors} vector registers; {target.name} has {_registers(target)}"
            )
        is_square = config.tile[0] == config.tile[1]
        if config.schedule == TRIANGLE and not (is_square and self._can_mirror(atom, config, problem)):
            return Refusal(
                "a triangle needs a matrix times its own transpose, square tiles, and B packed for our atoms"
            )
        if refusal := self._refuses_memory(atom, config, problem, target):
            return refusal
        return super().refuses_atom(atom, config, problem, target)

    def _refuses_memory(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        rows, cols = self._compiled_tile(atom, config, problem, target)
        staged_rows = config.block[0] if self._streams_a(atom, config, problem) else rows
        packed = sum(side for side, loader in zip((staged_rows, cols), config.loaders, strict=True) if loader == PACK)
        sums_bytes = rows * cols * problem.accumulator.size * (2 if problem.is_paired else 1)
        size = sums_bytes + packed * config.tile[2] * staged_size(atom, problem)
        if size > _PRIVATE_BYTES:
            return Refusal(f"tile {config.tile} needs {size} bytes of private memory; the limit is {_PRIVATE_BYTES}")
        return None

    def _is_ours(self, atom: Atom) -> bool:
        """Whether a plug-in has replaced no part of the kernel. Only then is the order of its steps known."""
        parts = ("atom_type", "copy_type", "mainloop_type")
        return atom in _OWN_ATOMS and all(getattr(type(self), each) is getattr(UniversalCpu, each) for each in parts)

    def _can_mirror(self, atom: Atom, config: Choice, problem: Problem) -> bool:
        changes_bits = problem.batch_invariant and not self.commutes(problem, atom)
        return problem.symmetric and config.loaders[1] == PACK and self._is_ours(atom) and not changes_bits

    def _schedules(self, atom: Atom, config: Choice, problem: Problem, request: Config) -> list[str]:
        """The schedules to try. If the atom does not commute, only mirroring gives an exactly symmetric result."""
        schedules = [TRIANGLE] if self._can_mirror(atom, config, problem) else []
        is_steered = request.atom or request.loaders or request.tile or problem.batch_invariant
        must_mirror = problem.symmetric and self._is_ours(atom) and not (is_steered or self.commutes(problem, atom))
        return schedules if must_mirror else ["tiled", *schedules]

    def _streams_a(self, atom: Atom, config: Choice, problem: Problem) -> bool:
        """Whether A is read a panel at a time as it is needed, so that it costs little to read it for each strip."""
        return problem.a.row_major and self._is_ours(atom) and not (problem.a.codes or atom.takes_codes)

    def _strip(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> int:
        return cpu_tiles.strip_width(config.block, config.tile[2] * staged_size(atom, problem), target)

    def _capacity(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> tuple[int, int]:
        """The largest tile that the builder picks. The kernel has room for it, and so serves every smaller one."""
        if config.loaders[1] == CODES and config.block[0] > 2:
            return cpu_tiles.oblong_capacity(config.block, problem, widening=3)
        if config.loaders[1] in (IN_PLACE, CODES):
            return cpu_tiles.oblong_capacity(config.block, problem, widening=12)
        if config.schedule != TRIANGLE and self._streams_a(atom, config, problem):
            return cpu_tiles.strip_capacity(config.block, self._strip(atom, config, problem, target), problem)
        return cpu_tiles.oblong_capacity(config.block, problem)

    def _compiled_tile(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> tuple[int, int]:
        """The tile that the kernel has room for: the usual capacity, or the caller's tile if that is larger."""
        rows, cols = self._capacity(atom, config, problem, target)
        if config.tile[0] <= rows and config.tile[1] <= cols:
            return rows, cols
        return round_up(config.tile[0], config.block[0]), round_up(config.tile[1], config.block[1])

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        if not target.vector_bytes:
            return Refusal(f"the vector and dot atoms need SIMD registers; {target.name} has none")
        return None

    def free_swaps(self, problem: Problem) -> Sequence[bool]:
        natural = not problem.outputs[0].row_major
        has_choice = min(problem.m, problem.n) <= 32 or problem.a.codes or (natural and problem.b.codes)
        return [natural, not natural] if has_choice else [natural]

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
        """Whether a repack turns B into panels. It does not for a back end that has its own copy policies."""
        return problem.constant_side == 1 and problem.k > 0 and type(self).copy_type is UniversalCpu.copy_type

    def configs(self, problem: Problem, target: Target, request: Config) -> Iterator[Config]:
        """For each kernel and split of K, the config with the best tile."""
        base = with_defaults(request, _FIXED)
        for atom, block, loaders, slab in self._kernels(problem, target, request):
            slab = request.tile[2] if request.tile else slab
            kernel = base.completed(atom=atom.name, block=block, loaders=loaders, tile=(*block, slab))
            for schedule in options(request.schedule, self._schedules(atom, cast(Choice, kernel), problem, request)):
                yield from self._best_tiles(atom, kernel.completed(schedule=schedule), problem, target, request)

    def _best_tiles(
        self, atom: Atom, kernel: Config, problem: Problem, target: Target, request: Config
    ) -> Iterator[Config]:
        choice = cast(Choice, kernel)
        slab, capacity = choice.tile[2], self._capacity(atom, choice, problem, target)
        fewest = problem.tile_count(capacity)
        least_slabs = ceil_div(1024 * atom.packing, slab)
        for split_k in split_options(request, problem.k, slab, fewest, target.compute_units, least_slabs):
            cores = target.compute_units // split_k
            if request.tile:
                tiles: Iterable[tuple[int, int]] = [request.tile[:2]]
            elif choice.schedule == TRIANGLE:
                tiles = cpu_tiles.square_tiles(problem, capacity, cores)
            else:
                tiles = cpu_tiles.even_tiles(problem, choice.block, capacity, cores)
            configs = (kernel.completed(tile=(*tile, slab), split_k=split_k) for tile in tiles)
            yield min(configs, key=lambda config: self._seconds(atom, cast(Choice, config), problem, target))

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        """The loaders of the general kernels.

        A large B that meets many rows always repays packing. An A that needs no converting hardly does.
        """
        is_special = problem.constant_side is not None or problem.symmetric or problem.has_codes
        if is_special or not _b_is_large(problem):
            return super().general_configs(problem, target)
        a = problem.a
        a_is_ready = (
            a.dtype is problem.b.dtype is problem.accumulator
            and a.access_along(True)
            and not a.indirect
            and problem.accumulator.kind != "complex"
            and all(each.types is None for each in self.usable_atoms(problem, target))
        )
        of_a = [IN_PLACE] if a_is_ready and problem.outputs[0].row_major else [PACK, IN_PLACE]
        loaders = [(each, PACK) for each in of_a]
        if min(problem.m, problem.n) <= 64:
            loaders.append((IN_PLACE, IN_PLACE))
        return [Config(loaders=each) for each in loaders]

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
            return [(4, width)] if target.vector_bytes == 16 else [(6, width), (4, width)]
        blocks = [(6, 2 * width), (4, 3 * width), (4, 2 * lanes)]
        if target.vector_bytes == 64:
            blocks[2:] = [(4, 4 * lanes), (8, 2 * lanes)]
        if target.vector_bytes == 16:  # compilers keep each of A's words in a register of its own, beside B's vectors
            blocks = [(5, 4 * lanes), (4, 4 * lanes), (4, 2 * lanes)]
        return [*blocks, (12, lanes)] if problem.n <= lanes and (problem.n > 2 or problem.batch_invariant) else blocks

    def _kernels(self, problem: Problem, target: Target, request: Config) -> Iterator[_Kernel]:
        """Each atom, block, pair of loaders and slab that is worth trying."""
        lanes = lanes_of(problem, target)
        is_complex = problem.accumulator.kind == "complex"
        flat_blocks = [(1, 4 * lanes)] if is_complex else [(1, 8 * lanes), (2, 4 * lanes)]
        for atom in self.atoms_to_try(problem, target, request):
            if has_code_panels(problem) and atom.name != DOT and (atom.takes_codes or self._is_ours(atom)):
                yield from self._code_kernels(atom, problem, target, request)
                if atom.takes_codes or (request.loaders and request.loaders[1] == CODES):
                    continue
            if atom.name == DOT or (atom.dot_type and request.loaders in (None, (IN_PLACE, IN_PLACE))):
                for block in options(request.block, [(1, 4 if is_complex or atom.flips_a else 8), (3, 3)]):
                    yield _Kernel(atom, block, request.loaders or (IN_PLACE, IN_PLACE), _DOT_SLAB * atom.packing)
                if atom.name == DOT or request.loaders:
                    continue
            if isinstance(problem.b, Panels):
                yield from self._panel_kernels(atom, problem, target, request)
                continue
            ways = [(PACK, PACK), (IN_PLACE, PACK), (IN_PLACE, IN_PLACE)] if atom.types is None else [(PACK, PACK)]
            for loaders in options(request.loaders, ways):
                blocks = list(atom.blocks) or self.blocks(problem, target)
                slab = _SLAB if atom.packing == 1 else 4 * _SLAB // staged_size(atom, problem)
                if problem.k <= slab // 4 and not problem.is_ragged:  # a shallow strip may be wider
                    slab //= 4
                if loaders[1] == IN_PLACE:
                    blocks = blocks + flat_blocks
                    if _b_is_large(problem) and not problem.batch_invariant:
                        slab = STREAMED_SLAB * (4 if is_cached(problem, target) else 2 if PACK in loaders else 1)
                m, n, k = atom.shape
                whole_blocks = [(round_up(rows, m), round_up(cols, n)) for rows, cols in blocks]
                for block in options(request.block, whole_blocks):
                    yield _Kernel(atom, block, loaders, round_up(slab, k))

    def _code_kernels(self, atom: Atom, problem: Problem, target: Target, request: Config) -> Iterator[_Kernel]:
        """The kernels that read B's codes in place. With many rows of A, only a block atom gains from that."""
        if (atom.types is not None and not atom.takes_codes) or (request.loaders and request.loaders[1] != CODES):
            return
        lanes = lanes_of(problem, target)
        tall = 4, lanes * _registers(target) // 8
        for block in options(request.block, [(1, 4 * lanes), (2, 4 * lanes), tall]):
            slab = _STREAMED_CODES_SLAB if block[0] <= 2 else _CODES_SLAB
            if problem.batch_invariant:
                slab = _CODES_SLAB if atom.takes_codes else _SLAB
            yield _Kernel(atom, block, request.loaders or (PACK, CODES), slab)

    def _panel_kernels(self, atom: Atom, problem: Problem, target: Target, request: Config) -> Iterator[_Kernel]:
        """The kernels for a constant B that is kept in panels."""
        tallest, width = self.blocks(problem, target)[0]
        blocks = [(height, width) for height in sorted({1, 2, 4, tallest})]
        for loaders in options(request.loaders, [(PACK, PANELS), (IN_PLACE, PANELS)]):
            for block in options(request.block, blocks):
                yield _Kernel(atom, block, loaders, _SLAB)

    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        return self._seconds(self.atom_named(config.atom, problem), config, problem, target)

    def _seconds(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> float:
        return TileCost(config, atom, problem, target, self._strip(atom, config, problem, target)).seconds()

    def atom_type(self, config: Choice, problem: Problem) -> str:
        atom = self.atom_named(config.atom, problem)
        return atom.dot_type if atom.dot_type and runs_along_k(config) else atom.cpp_type

    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        template = "PackRows" if side == 0 and problem.a.row_major else "PackPanels"
        if side == 1 and _reads_code_panels(config, problem):
            template = "ExpandPanels"
        template = {IN_PLACE: "InPlace", PANELS: "ReadPanels", CODES: "ReadCodes"}.get(config.loaders[side], template)
        rows, width = (f"Config::k{part}{'MN'[side]}" for part in ("Tile", "Block"))
        if side == 0 and self.atom_named(config.atom, problem).takes_codes:
            return f"universal::RoundRows<Config, decltype(Params::a), {rows}, {width}>"
        if template == "PackRows" and self._streams_a(self.atom_named(config.atom, problem), config, problem):
            rows = width
        return self.copy_policy(template, config, problem, side, rows, width)

    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        atom, along_k = self.atom_named(config.atom, problem), runs_along_k(config)
        (rows, cols), lanes = self._compiled_tile(atom, config, problem, target), lanes_of(problem, target)
        span = min(16, lanes * (2 if problem.epilogue_work > 12 else 1))  # SPIR-V has no longer vectors
        constants = tile_constants(config, problem) | owner_constants(problem, span, cols)
        constants |= {"kTileM": rows, "kTileN": cols, "kLanes": lanes, "kSpanLanes": span}
        constants["kStripN"] = self._strip(atom, config, problem, target)
        constants["kDrainsEarly"] = self._is_ours(atom) and not along_k and config.schedule != TRIANGLE

        tiling = tiling_of(config, problem, band=max(1, math.isqrt(target.compute_units)))
        if config.schedule == TRIANGLE:
            tiling = TriangleTiling(tiling.shape, tiling.batch, tiling.cut)
        headers = self.kernel_headers(config, problem) + ["quantized/cpu_panels.hpp"] * has_code_panels(problem)
        if isinstance(atom, BlockAtom):
            constants |= {"kRound": atom.round_of(problem), "kRoundsA": not keeps_codes_of_a(problem)}
            headers.append("quantized/cpu_blocks.hpp")
        a_along_k = problem.a.row_major or atom.takes_codes
        b_along_k = problem.b.row_major and (config.loaders[1] in (PACK, CODES) or along_k)
        return KernelParts(
            headers=headers,
            constants=constants,
            fields=[problem.a.operand_field("a", a_along_k, 1), problem.b.operand_field("b", b_along_k, 1)],
            mainloop=self.mainloop_type(config, problem),
            tiling=tiling,
            items=1,
            simd=True,
            max_groups=(16 if tiling.persistent else 64) * target.compute_units,
        )
