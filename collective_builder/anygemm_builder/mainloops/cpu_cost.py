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

PACK, IN_PLACE = "pack", "in_place"
PANELS = "panels"
"""The loader of a constant B, which was packed before the call."""
DOT = "dot"
"""The one atom whose vectors run along K. Those of every other atom run across B's columns."""
STREAMED_SLAB = 8
"""The rows of B that are read side by side when it is not packed. The prefetcher can follow so few streams."""


def lanes_of(problem: Problem, target: Target) -> int:
    """The accumulators in one vector. A complex vector is two registers, of real and of imaginary parts."""
    accumulator = problem.accumulator
    return target.vector_bytes // (accumulator.size // 2 if accumulator.kind == "complex" else accumulator.size)


class TileCost:
    def __init__(self, config: Choice, atom: Atom, problem: Problem, target: Target) -> None:
        self.config, self.atom, self.problem, self.target = config, atom, problem, target
        self.lanes, self.slab = lanes_of(problem, target), config.tile[2]
        self.rows, self.cols = min(config.tile[0], problem.m), min(config.tile[1], problem.n)
        self.depth = min(problem.k, slice_depth(problem.k, self.slab, config.split_k))
        self.down = problem.pieces(0, self.rows, config.block[0])
        self.across = problem.pieces(1, self.cols, config.block[1])
        self.staged = atom.staged(problem) or ()
        self.read_a, self.read_b = self._read_cycles(problem.a), self._read_cycles(problem.b)
        plain = 2 if problem.accumulator.kind == "complex" else 0.5 if problem.accumulator.is_inexact else 1
        self.multiply = self.lanes / atom.rate if atom.rate else plain

    def seconds(self) -> float:
        """The estimated time of the whole kernel."""
        problem, target = self.problem, self.target
        block = self._dot_block() if self.atom.name == DOT else self._vector_block()
        cycles = self.down * self.across * block + self._packing() + self._epilogue()
        # Packing waits for memory with the multiply units idle. An operand read in place partly arrives behind them.
        behind = self._memory_wait(IN_PLACE) + self._memory_wait(PANELS)
        cycles = math.pow(cycles**1.6 + behind**1.6, 1 / 1.6) + self._memory_wait(PACK)

        tiles = problem.count * ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.cols)
        tiles *= ceil_div(problem.k, self.depth)
        # Cores do not finish together, which costs more the larger the last tile is.
        rounds = ceil_div(tiles, target.compute_units) + 0.03
        return (8e-6 if tiles == 1 else 1e-5) + rounds * cycles / target.clock_hz

    def _read_cycles(self, operand: Operand) -> float:
        """The cycles to load one vector of an operand and convert it."""
        convert = 0 if operand.dtype in self.staged[:2] else 0.5 if operand.dtype in (F16, BF16) else 3
        return convert + (0.5 if operand.access_along(operand.row_major) else self.lanes)

    # In both kinds of block, a step is bound by its multiply-adds, by two loads a cycle, or by their latency.

    def _dot_block(self) -> float:
        (block_m, block_n), depth, lanes = self.config.block, self.depth, self.lanes
        # With more than one block of rows, A's come from the second-level cache every time.
        loads = block_m * (self.read_a + (2.5 if self.down > 1 else 0)) + block_n * self.read_b
        step = max(self.multiply * block_m * block_n, loads, 4)
        return depth / lanes * step + ceil_div(depth, self.slab) * block_m * block_n * (lanes + depth % lanes) + 30

    def _vector_block(self) -> float:
        (block_m, block_n), (loader_a, loader_b) = self.config.block, self.config.loaders
        vectors = max(1, block_n // self.lanes)
        load_a = 0.5 if loader_a == PACK or self.problem.a.dtype is self.problem.accumulator else 2
        lane_by_lane = loader_b == IN_PLACE and self.cols < block_n
        load_b = 0.5 if loader_b == PACK else self.read_b * (self.lanes if lane_by_lane else 1)
        loads = (block_m * load_a + vectors * load_b) / self.atom.packing
        latency = 4.4 / self.atom.packing if self.slab > 4 * STREAMED_SLAB else 0  # short blocks overlap each other
        step = max(self.multiply * block_m * vectors, loads, latency) + 0.02 * loads + 0.02 * vectors
        step *= self._in_place_penalty()
        return self.depth * step + ceil_div(self.depth, self.slab) * (block_m * vectors + 12)

    def _in_place_penalty(self) -> float:
        """An operand in place is spread over more cache lines and pages than a packed one, and its rows may collide."""
        problem, (loader_a, loader_b), penalty = self.problem, self.config.loaders, 1.0
        if loader_a == IN_PLACE and problem.a.footprint(problem.batch) > problem.count * 2**17:
            penalty *= 1.08 if problem.a.row_major else 1.08 + 1 / self.across
            penalty *= 1 if self.config.block[0] <= 8 else 2  # more rows than a cache set has ways
        if loader_b == IN_PLACE and self.down > 1 and problem.b.footprint(problem.batch) > problem.count * 2**15:
            penalty *= 1.6
        return penalty

    def _packing(self) -> float:
        a, b, cycles = self.problem.a, self.problem.b, 0.0
        if self.config.loaders[0] == PACK:
            cycles += self.rows * self.depth / self.lanes * (self.read_a + (1 if a.row_major else 2))
            if a.indirect:  # each run is looked up
                cycles += self.rows * self.depth / a.run * 30
        if self.config.loaders[1] == PACK:
            vectors = self.across * self.config.block[1] * self.depth / self.lanes
            cycles += vectors * (self.read_b + (2.5 if b.row_major else 1))
        return cycles

    def _epilogue(self) -> float:
        problem = self.problem
        scattered = self.lanes * 3 if problem.outputs[0].access == 0 else 0
        evicted = 2 if self.rows * self.cols * problem.accumulator.size > self.target.cache_bytes // 2 else 0
        return self.rows * ceil_div(self.cols, self.lanes) * (2 + problem.epilogue_work + scattered + evicted) + 200

    def _memory_wait(self, loader: str) -> float:
        """The cycles that the operands with this loader take to arrive from memory."""
        problem, target, wait = self.problem, self.target, 0.0
        cached = problem.read_bytes < 16 * target.cache_bytes
        bytes_per_cycle = (3 if cached else 1) * target.bandwidth / target.compute_units / target.clock_hz
        along_k = self.depth if loader == IN_PLACE else min(self.depth, self.slab)
        for operand, side, its in zip((problem.a, problem.b), (self.rows, self.cols), self.config.loaders, strict=True):
            if its == loader:
                # The prefetcher takes a few lines to find each new run.
                run = operand.dtype.size * (along_k if operand.row_major else side)
                restarts = 0 if cached or loader == PANELS else 512 / max(run, 1024)
                wait += self.depth * side * operand.dtype.size / bytes_per_cycle * (1 + restarts)
        return wait
