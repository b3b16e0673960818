"""The cost model of the `universal` mainloop's CPU shape. It counts one core's cycles for one tile."""

import math

from anygemm_builder.model.dtypes import BF16, F16
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import slice_depth

from .atoms import Atom
from .contract import Choice
from .cpu_atoms import DOT, INSTRUCTIONS
from .cpu_quantized import CODES, BlockAtom, expanding_cycles, has_code_panels

PACK, IN_PLACE = "pack", "in_place"
PANELS = "panels"
"""The loader of a constant B, which was packed before the call."""
TRIANGLE = "triangle"
"""The schedule that computes one half of a symmetric product, and mirrors it."""
STREAMED_SLAB = 8
"""The rows of B that are read side by side when it is not packed. The prefetcher can follow so few streams."""
_ALONE_SECONDS, _TOGETHER_SECONDS = 1e-6, 4e-6
"""The time to start on the calling thread, and to start and await helpers."""
_TAKING_SECONDS = 1.5e-6
"""With more tiles than cores, a tile is seldom run by the core that cached its operands last time."""
_WITH_DOT_TYPE = {each.name for each in INSTRUCTIONS if each.dot_type}


def lanes_of(problem: Problem, target: Target) -> int:
    """The accumulators in one vector. A complex vector is two registers, of real and of imaginary parts."""
    accumulator = problem.accumulator
    return target.vector_bytes // (accumulator.size // 2 if accumulator.kind == "complex" else accumulator.size)


def is_cached(problem: Problem, target: Target) -> bool:
    """Whether the operands are likely to be in the last-level cache."""
    return problem.read_bytes < 16 * target.cache_bytes


def runs_along_k(config: Choice) -> bool:
    """Whether the config's vectors run along K, as in an inner product. Otherwise they run across B's columns."""
    return config.atom == DOT or (config.atom in _WITH_DOT_TYPE and config.loaders == (IN_PLACE, IN_PLACE))


class TileCost:
    """The cost of one config. Its private methods each count the cycles of one step of a tile."""

    def __init__(self, config: Choice, atom: Atom, problem: Problem, target: Target, strip: int) -> None:
        self.config, self.atom, self.problem, self.target = config, atom, problem, target
        self.lanes, self.slab = lanes_of(problem, target), config.tile[2]
        self.rows, self.cols = min(config.tile[0], problem.m), min(config.tile[1], problem.n)
        self.depth = min(problem.k, slice_depth(problem.k, self.slab, config.split_k))
        self.down = problem.pieces(0, self.rows, config.block[0])
        self.across = problem.pieces(1, self.cols, config.block[1])
        self.strips = ceil_div(self.cols, strip)
        self.staged = atom.staged(problem) or ()
        self.read_a, self.read_b = self._read_cycles(problem.a), self._read_cycles(problem.b)
        plain = 2 if problem.accumulator.kind == "complex" else 0.5 if problem.accumulator.is_inexact else 1
        self.multiply = self.lanes / atom.rate if atom.rate else plain

    def seconds(self) -> float:
        """The estimated time of the whole kernel."""
        problem, target = self.problem, self.target
        multiplying = self.down * (self.across * self._dot_block() if runs_along_k(self.config) else self._stretch())
        multiplying += 60 * self.down * ceil_div(self.depth, self.slab)  # to set out on each panel of A
        cycles = multiplying + self._packing() + self._epilogue()
        # Packing waits for what has not been prefetched. An operand read in place partly arrives behind the multiply.
        behind, packed = sum(map(self._memory_wait, (IN_PLACE, PANELS, CODES))), self._memory_wait(PACK)
        cycles = math.pow(cycles**1.6 + behind**1.6, 1 / 1.6) + packed * max(0.3, 1 - multiplying / (1 + 3 * packed))

        down, across = ceil_div(problem.m, self.rows), ceil_div(problem.n, self.cols)
        matrices = problem.count * ceil_div(problem.k, self.depth)
        if self.config.schedule == TRIANGLE:
            half = 1 - multiplying / cycles * max(0, 0.5 - self.config.block[1] / 3 / self.cols)
            rounds = self._triangle_rounds(matrices * down * (down - 1) // 2, matrices * down, half)
        else:
            rounds = ceil_div(matrices * down * across, target.compute_units)
        # Cores do not finish together, which costs more the larger the last tile is.
        start = _ALONE_SECONDS if matrices * down * across == 1 else _TOGETHER_SECONDS
        start += _TAKING_SECONDS * (rounds > 1)
        return start + (rounds + 0.03) * cycles / target.clock_hz

    def _triangle_rounds(self, whole: int, diagonal: int, half: float) -> float:
        """The time of `whole` tiles above the diagonal and `diagonal` tiles on it, in units of one whole tile.

        Those on the diagonal come last, and each takes the fraction `half` of a whole one's time.
        """
        cores = self.target.compute_units
        rounds, late = divmod(whole, cores)
        ends = (max(half * ceil_div(diagonal - late * more, cores - late), bool(late) + more * half) for more in (0, 1))
        return rounds + max(min(ends), (late + diagonal * half) / cores)

    def _read_cycles(self, operand: Operand) -> float:
        """The cycles to load one vector of an operand and convert it."""
        if operand.codes:
            if operand is self.problem.b and has_code_panels(self.problem):
                return expanding_cycles(self.problem)
            by_runs = not operand.codes.reordered and operand.codes.storage.encoding.block[1] % self.lanes == 0
            return 8 if by_runs else 10 * self.lanes
        if operand.dtype.kind == "complex":
            convert = 2.5  # its parts are taken apart
        elif operand.dtype in self.staged[:2]:
            convert = 0
        else:
            convert = 0.5 if operand.dtype in (F16, BF16) or operand.dtype.is_integer else 3
        return convert + (0.5 if operand.access_along(operand.row_major) else self.lanes)

    # In both kinds of block, a step is bound by its multiply-adds, by two loads a cycle, or by their latency.

    def _dot_block(self) -> float:
        (block_m, block_n), depth, span = self.config.block, self.depth, self.lanes * self.atom.packing
        # With more than one block of rows, A's come from the second-level cache every time.
        loads = block_m * (self.read_a + (2.5 if self.down > 1 else 0)) + block_n * self.read_b
        step = max(self.multiply * self.atom.packing * (block_m + self.atom.flips_a) * block_n, loads, 4)
        ends = ceil_div(depth, self.slab) * block_m * block_n * (self.lanes + depth % span)
        return depth / span * step + ends + 30

    def _stretch(self) -> float:
        """One panel of A against all of the tile's columns. The last few may be taken a vector at a time."""
        width, in_place = self.config.block[1], self.config.loaders[1] == IN_PLACE
        vectors, (whole, rest) = max(1, width // self.lanes), divmod(self.cols, width)
        block, singles = self._vector_block(vectors), ceil_div(rest, self.lanes)
        if self.problem.ragged[1] or self.atom.blocks or not rest or (singles == vectors and not in_place):
            return self.across * block
        pairs, singles = divmod(singles, 2) if vectors > 2 and not in_place else (0, singles)
        partial = self.lanes * self.depth if in_place and rest % self.lanes else 0
        return whole * block + pairs * self._vector_block(2) + singles * self._vector_block(1) + partial

    def _vector_block(self, vectors: int) -> float:
        block_m, (loader_a, loader_b), packing = self.config.block[0], self.config.loaders, self.atom.packing
        if isinstance(self.atom, BlockAtom):
            return self.depth * self.atom.block_cycles(self.problem, (block_m, vectors * self.lanes), self.lanes)
        if loader_b == CODES:
            return self.depth * vectors * (self.read_b + 0.3 * block_m + 0.05 * block_m**2)
        load_a = 0.5 if loader_a == PACK or self.problem.a.dtype is self.problem.accumulator else 2
        load_b = 0.5 if loader_b == PACK else self.read_b
        loads = 0 if self.atom.blocks else (block_m * load_a + vectors * load_b) / packing
        latency = 4.4 / packing if self.slab > 4 * STREAMED_SLAB else 0  # short blocks overlap each other
        step = max(self.multiply * block_m * vectors, loads, latency) + 0.15 * loads + 0.02 * vectors / packing
        step *= self._in_place_penalty() * (1 + self.atom.flips_a / block_m / self.down)
        return self.depth * step + ceil_div(self.depth, self.slab) * (block_m * (vectors + 4) + 20)

    def _in_place_penalty(self) -> float:
        """An operand in place is spread over more cache lines and pages than a packed one, and its rows may collide."""
        problem, (loader_a, loader_b), penalty = self.problem, self.config.loaders, 1.0
        if loader_a == IN_PLACE and problem.a.footprint(problem.batch) > problem.count * 2**17:
            penalty *= 1.01 if problem.a.row_major else 1.08 + 1 / self.across
            # Rows that are whole pages apart fall in the same cache sets, of which AVX2 cores have only eight ways.
            collides = problem.a.row_major and problem.a.matrix.row_stride * problem.a.dtype.size % 4096 == 0
            penalty *= 1.06 if collides and self.target.vector_bytes == 32 else 1
            penalty *= 1.5 if problem.accumulator.kind == "complex" else 1
            penalty *= 1 if self.config.block[0] <= 8 else 2  # more rows than a cache set has ways
        if loader_b == IN_PLACE and self.down > 1 and problem.b.footprint(problem.batch) > problem.count * 2**15:
            penalty *= 1.6
        return penalty

    def _packing(self) -> float:
        a, b, cycles = self.problem.a, self.problem.b, 0.0
        words = self.depth / self.lanes / self.atom.packing
        if self.atom.takes_codes:
            cycles += self.rows * self.depth / self.lanes * (self.read_a + 8)
        elif self.config.loaders[0] == PACK and a.row_major:
            runs = self.depth / a.run * 30 if a.indirect else 8 * ceil_div(self.depth, self.slab)  # each is looked up
            cycles += self.strips * self.rows * (words * (self.read_a + 2.5) + runs)
        elif self.config.loaders[0] == PACK:
            cycles += self.down * ceil_div(self.config.block[0], self.lanes) * self.depth * (self.read_a + 2)
        if self.config.loaders[1] == PACK:
            vectors = self.across * self.config.block[1] * words
            if has_code_panels(self.problem):  # every element is expanded, and rounded if the atom packs it
                return cycles + vectors * self.atom.packing * (self.read_b + (2.5 if self.atom.packing > 1 else 0.7))
            cycles += vectors * (self.read_b + (2.5 if b.row_major else self.atom.packing))
        return cycles

    def _epilogue(self) -> float:
        problem = self.problem
        scattered = self.lanes * 3 if problem.outputs[0].access == 0 else 0
        is_large = self.rows * self.cols * problem.accumulator.size > self.target.cache_bytes // 2
        evicted = 2 if is_large and (self.depth > self.slab or self.strips > 1) else 0
        each = 2 + problem.epilogue_work + scattered + evicted
        mirrored = each + 8 if self.config.schedule == TRIANGLE else 0
        shared = 20 if self.cols < problem.n else 0  # a row's first and last cache lines, with neighbouring tiles
        return self.rows * (ceil_div(self.cols, self.lanes) * (each + mirrored) + shared) + 200

    def _memory_wait(self, loader: str) -> float:
        """The cycles that the operands with this loader take to arrive from memory."""
        problem, target, wait = self.problem, self.target, 0.0
        cached = is_cached(problem, target)
        bytes_per_cycle = (3 if cached else 1) * target.bandwidth / target.compute_units / target.clock_hz
        along_k = self.depth if loader == IN_PLACE else min(self.depth, self.slab)
        for operand, side, its in zip((problem.a, problem.b), (self.rows, self.cols), self.config.loaders, strict=True):
            if its == loader:
                # The prefetcher takes a few lines to find each new run.
                size = operand.codes.storage.encoding.bytes_a_weight if operand.codes else operand.dtype.size
                run = size * (along_k if operand.row_major else side)
                restarts = 0 if cached or loader == PANELS or operand.codes else 512 / max(run, 1024)
                wait += self.depth * side * size / bytes_per_cycle * (1 + restarts)
        return wait
