"""Times `grouped_gemm` against a loop of products, and against PyTorch's grouped product."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from anygemm import Config, grouped_gemm, plan
from anygemm.conformance.accuracy import Failure, Reference, limits, require
from anygemm_builder.model.dtypes import DType, widened

from .contest import Arena, Contest, Run, Specs, Workload

_ROWS_OF_THE_SUM = 16384


@dataclass(frozen=True)
class Ragged(Workload):
    """Products whose M, N and K are each drawn from 10 to `largest`. Every contender is given its outputs."""

    count: int
    largest: int
    dtype: DType
    scatter_add: bool = False
    deterministic: bool = False
    config: Config | None = None

    @cached_property
    def sizes(self) -> list[list[int]]:
        return [*np.random.default_rng(0).integers(10, self.largest + 1, (self.count, 3)).tolist()]

    @property
    def flops(self) -> int:
        return sum(2 * m * n * k for m, n, k in self.sizes)

    @cached_property
    def _picked(self) -> list[Any]:
        """The rows of the sum that each group adds to. They are distinct, so NumPy's quickest way, +=, is right too."""
        generator = np.random.default_rng(1)
        return [generator.choice(_ROWS_OF_THE_SUM, m, replace=False) for m, _, _ in self.sizes]

    def operation(self, arrays: Specs) -> partial[Any]:
        a = [arrays.random((m, k), self.dtype) for m, _, k in self.sizes]
        b = [arrays.random((k, n), self.dtype) for _, n, k in self.sizes]
        if not self.scatter_add:
            return partial(grouped_gemm, a, b, out=[arrays.random((m, n), self.dtype) for m, n, _ in self.sizes])
        rows, total = [arrays.put(x) for x in self._picked], arrays.random((_ROWS_OF_THE_SUM, self.largest), self.dtype)
        return partial(grouped_gemm, a, b, scatter=rows, out=total, accumulate=True, deterministic=self.deterministic)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        (a, b), out, rows = ours.args, ours.keywords["out"], ours.keywords.get("scatter")
        products = [arena.random((m, n), self.dtype) for m, n, _ in self.sizes] if rows else out
        if rows:
            out[...] = 0

        def loop() -> None:
            for x, y, product, where in zip(a, b, products, rows or [None] * self.count, strict=True):
                if arena.on_gpu:
                    arena.torch.mm(x, y, out=product)
                    if self.scatter_add:
                        out[:, : y.shape[1]].index_add_(0, where, product)
                elif self.scatter_add:
                    out[where, : y.shape[1]] += x @ y
                else:
                    np.matmul(x, y, out=product)

        def check(_: Any) -> None:
            if self.scatter_add:
                self._check_one_row(arena, a, b, self._picked, out)
                return
            for group in range(0, self.count, max(1, self.count // 16)):
                reference = Reference.of(arena.wide(a[group]), arena.wide(b[group]))
                reference.check(arena.wide(products[group]), widened(self.dtype), self.dtype, str(self))

        peers = {"cuBLAS loop, as a graph": _as_graph(arena.torch, loop)} if arena.on_gpu else {"NumPy loop": loop}
        arrays = {"out": out, "scatter": rows} if rows else {"out": out}
        return Contest(plan(grouped_gemm, a, b, **ours.keywords).bind(a, b, **arrays), {**peers}, check)

    def _check_one_row(self, arena: Arena, a: list[Any], b: list[Any], picked: list[Any], total: Any) -> None:
        """Checks one row of the scattered sum: the first that the first group adds to."""
        row, terms = int(picked[0][0]), 0
        expected, magnitude, partial_sums = np.zeros((3, self.largest))
        for x, y, where in zip(a, b, picked, strict=True):
            for position in np.flatnonzero(where == row).tolist():
                term, n = Reference.of(arena.wide(x[position]), arena.wide(y)), y.shape[1]
                expected[:n] += term.value
                magnitude[:n] += term.magnitude
                partial_sums[:n] += abs(term.value)
                terms += 1
        # Each product has its own error, and each addition rounds a partial sum to the output's type.
        accumulator_eps, out_eps = limits(widened(self.dtype))[0], limits(self.dtype)[0]
        allowed = (self.largest + 8) * accumulator_eps * magnitude + terms * out_eps * partial_sums
        found = arena.wide(total[row])
        require(abs(found - expected) <= allowed, found, expected, str(self))
        # For many 16-bit terms that worst case exceeds the sum itself, so the row's typical error is bounded too.
        relative = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not relative <= 4 * self.largest**0.5 * accumulator_eps + terms**0.5 * out_eps:
            raise Failure(f"{self}: the relative error of row {row} is {relative:.3g}")

    def __str__(self) -> str:
        how = (", scatter-add" if self.scatter_add else "") + (", deterministic" if self.deterministic else "")
        return f"{self.count} ragged to {self.largest} {self.dtype}{how}"


def _as_graph(torch: Any, function: Run) -> Run:
    """Captures a function as a CUDA graph on its first call, so that launching costs it nothing."""

    @cache
    def captured() -> Any:
        function()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph

    return lambda: captured().replay()


@dataclass(frozen=True)
class Experts(Workload):
    """Stacked groups of one size, with each weight matrix stored as (N, K)."""

    groups: int
    m: int
    n: int
    k: int
    dtype: DType
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.m * self.n * self.k

    def operation(self, arrays: Specs) -> partial[Any]:
        a = arrays.random((self.groups * self.m, self.k), self.dtype)
        b = arrays.by_columns((self.groups, self.k, self.n), self.dtype)
        return partial(grouped_gemm, a, b, offsets=arrays.put(self.m * np.arange(1, self.groups + 1, dtype=np.int32)))

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        (a, b), offsets = ours.args, ours.keywords["offsets"]

        def check(result: Any) -> None:
            rows = slice(-min(64, self.m), None)
            reference = Reference.of(arena.wide(a, rows), arena.wide(b[-1]))
            reference.check(arena.wide(result, rows), widened(self.dtype), self.dtype, str(self))

        peers: dict[str, Run] = {"NumPy": lambda: a.reshape(self.groups, self.m, self.k) @ b}
        if arena.on_gpu:
            peers = {"torch._grouped_mm": partial(arena.torch._grouped_mm, a, b, offsets)}
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        return f"{self.groups} stacked {self.m}x{self.n}x{self.k} {self.dtype}"
