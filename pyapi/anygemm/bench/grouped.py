"""Times `grouped_gemm` against a loop of products, and against PyTorch's grouped product."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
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
        row, terms = int(picked[0][0]), []
        for x, y, where in zip(a, b, picked, strict=True):
            if len(positions := np.flatnonzero(where == row)):
                terms.append(Reference.of(arena.wide(x, positions), arena.wide(y)))
        _check_sum(arena.wide(total[row]), terms, self.largest, self.dtype, f"{self}, row {row}")

    def __str__(self) -> str:
        how = (", scatter-add" if self.scatter_add else "") + (", deterministic" if self.deterministic else "")
        return f"{self.count} ragged to {self.largest} {self.dtype}{how}"


def _check_sum(found: Any, terms: list[Reference], k: int, dtype: DType, what: str) -> None:
    """Checks a row to whose first columns all the rows of `terms` were added. None has a K of more than `k`."""
    expected, magnitude, partial_sums = np.zeros((3, len(found)))
    for term in terms:
        n = term.value.shape[1]
        expected[:n] += term.value.sum(0)
        magnitude[:n] += term.magnitude.sum(0)
        partial_sums[:n] += abs(term.value).sum(0)
    # Each product has its own error, and each addition rounds a partial sum to the output's type.
    count, accumulator_eps, out_eps = sum(len(x.value) for x in terms), limits(widened(dtype))[0], limits(dtype)[0]
    allowed = (k + 8) * accumulator_eps * magnitude + count * out_eps * partial_sums
    require(abs(found - expected) <= allowed, found, expected, what)
    # For many 16-bit terms that worst case exceeds the sum itself, so the row's typical error is bounded too.
    relative = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not relative <= 4 * k**0.5 * accumulator_eps + count**0.5 * out_eps:
        raise Failure(f"{what}: the relative error is {relative:.3g}")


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


@dataclass(frozen=True)
class Routed(Workload):
    """A mixture of experts. It gathers `rows` rows, multiplies each by one expert, and adds it to one of `tokens` rows.

    The routes are drawn at random, except that the share `crowding` of the rows all go to one token.
    """

    experts: int
    rows: int
    tokens: int
    n: int
    k: int
    dtype: DType
    deterministic: bool = False
    crowding: float = 0
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def _sources(self) -> int:
        """The rows of `a`. Each is gathered about four times."""
        return max(1, self.rows // 4)

    @cached_property
    def _routes(self) -> dict[str, Any]:
        generator = np.random.default_rng(2)
        gather, scatter = (generator.integers(0, most, self.rows, np.int32) for most in (self._sources, self.tokens))
        scatter[generator.random(self.rows) < self.crowding] = self.tokens // 2
        counts = generator.multinomial(self.rows, [1 / self.experts] * self.experts)
        return {"offsets": np.cumsum(counts, dtype=np.int32), "gather": gather, "scatter": scatter}

    @property
    def _groups(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise([0, *self._routes["offsets"].tolist()])]

    def operation(self, arrays: Specs) -> partial[Any]:
        a, out = arrays.random((self._sources, self.k), self.dtype), arrays.random((self.tokens, self.n), self.dtype)
        b = arrays.by_columns((self.experts, self.k, self.n), self.dtype)
        routes = {name: arrays.put(each) for name, each in self._routes.items()}
        return partial(grouped_gemm, a, b, **routes, out=out, accumulate=True, deterministic=self.deterministic)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        (a, b), (gather, scatter, out) = ours.args, (ours.keywords[name] for name in ("gather", "scatter", "out"))
        out[...] = 0

        def loop() -> None:
            for group, weights in zip(self._groups, b, strict=True):
                if arena.on_gpu:
                    out.index_add_(0, scatter[group], a[gather[group]] @ weights)
                else:
                    np.add.at(out, scatter[group], a[gather[group]] @ weights)

        peers = {"cuBLAS loop, as a graph": _as_graph(arena.torch, loop)} if arena.on_gpu else {"NumPy loop": loop}
        return Contest(ours, {**peers}, lambda _: self._check_one_row(arena, a, b, out))

    def _check_one_row(self, arena: Arena, a: Any, b: Any, total: Any) -> None:
        """Checks the last columns of the token that has the most terms."""
        gather, scatter = self._routes["gather"], self._routes["scatter"]
        token, cols, terms = int(np.bincount(scatter).argmax()), slice(-256, None), []
        for group, weights in zip(self._groups, b, strict=True):
            if len(picked := gather[group][scatter[group] == token]):
                terms.append(Reference.of(arena.wide(a, picked), arena.wide(weights[:, cols])))
        _check_sum(arena.wide(total[token, cols]), terms, self.k, self.dtype, f"{self}, row {token}")

    def __str__(self) -> str:
        how = (f", {self.crowding:.0%} to one" if self.crowding else "") + ", deterministic" * self.deterministic
        return f"{self.experts} stacked {self.rows}x{self.n}x{self.k} {self.dtype} into {self.tokens} rows{how}"
