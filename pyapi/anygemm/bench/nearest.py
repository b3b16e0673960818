"""Times `nearest` against a product with `argmin` or `topk` on a GPU, and against faiss and scikit-learn on a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, nearest, pack
from anygemm.conformance.accuracy import require
from anygemm.conformance.nearest import check_distances, distances
from anygemm_builder.model.dtypes import DType

from .contest import Arena, Contest, Run, Specs, Workload, installed


@dataclass(frozen=True)
class Search(Workload):
    m: int
    n: int
    k: int
    dtype: DType
    precision: str = "ieee"
    config: Config | None = None
    neighbours: int | None = None
    packed: bool = False
    worst_first: bool = False
    """Whether the candidates run from the furthest to the nearest, for every query."""

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def operation(self, arrays: Specs) -> partial[Any]:
        x, y = (arrays.random((rows, self.k), self.dtype) for rows in (self.m, self.n))
        return partial(nearest, x, y, k=self.neighbours, metric="sqeuclidean", precision=self.precision)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        x, y = ours.args
        if self.worst_first:
            x = x / 1000
            y = y[(-(y * y).sum(1)).argsort()]
        ours = partial(ours.func, x, pack(y, arena.device) if self.packed else y, **ours.keywords)

        def check(result: Any) -> None:
            rows = np.unique(np.linspace(0, self.m - 1, 1 + 2**16 // self.n).astype(int))
            some, every = arena.wide(x, rows), arena.wide(y)
            indices, measured = (arena.wide(each, rows).reshape(len(rows), -1) for each in result)
            best = np.sort([distances(row, every, "sqeuclidean") for row in some])[:, : self.neighbours or 1]
            require(measured <= best * (1 + 1e-4), measured, best, str(self))
            check_distances(measured, some[:, None], every[indices.astype(int)], "sqeuclidean", self.dtype, str(self))

        return Contest(ours, dict(self._peers(arena, x, y)), check)

    def _peers(self, arena: Arena, x: Any, y: Any) -> Iterator[tuple[str, Run]]:
        if arena.on_gpu:  # the peer is given the norms of y, and need not return distances
            arena.torch.backends.cuda.matmul.allow_tf32 = False
            scores = partial(arena.torch.addmm, (y * y).sum(1), x, y.T, alpha=-2)
            if self.neighbours:
                yield "mm + topk", lambda: (x @ y.T).topk(self.neighbours)
            else:
                yield "addmm + argmin", lambda: scores().argmin(1)
            return
        if faiss := installed("faiss"):
            yield "faiss", partial(faiss.knn, x, y, self.neighbours or 1)
        if self.neighbours and (neighbors := installed("sklearn.neighbors")):
            index = neighbors.NearestNeighbors(n_neighbors=self.neighbours, algorithm="brute").fit(y)
            yield "scikit-learn", partial(index.kneighbors, x)
        elif metrics := installed("sklearn.metrics"):
            yield "scikit-learn", partial(metrics.pairwise_distances_argmin_min, x, y, metric="sqeuclidean")

    def __str__(self) -> str:
        traits = (
            f", k={self.neighbours}" * bool(self.neighbours) + ", packed" * self.packed + ", sorted" * self.worst_first
        )
        return (
            f"nearest {self.m}x{self.n}x{self.k} {self.dtype if self.precision == 'ieee' else self.precision}{traits}"
        )
