"""Times `nearest` against `addmm` and `argmin` on a GPU, and against faiss and scikit-learn on a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, nearest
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

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def operation(self, arrays: Specs) -> partial[Any]:
        x, y = (arrays.random((rows, self.k), self.dtype) for rows in (self.m, self.n))
        return partial(nearest, x, y, metric="sqeuclidean", precision=self.precision)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        x, y = ours.args

        def check(result: Any) -> None:
            rows = np.unique(np.linspace(0, self.m - 1, 1 + 2**16 // self.n).astype(int))
            some, every = arena.wide(x, rows), arena.wide(y)
            indices, measured = (arena.wide(each, rows) for each in result)
            best = np.array([distances(row, every, "sqeuclidean").min() for row in some])
            require(measured <= best * (1 + 1e-4), measured, best, str(self))
            check_distances(measured, some, every[indices.astype(int)], "sqeuclidean", self.dtype, str(self))

        return Contest(ours, dict(self._peers(arena, x, y)), check)

    @staticmethod
    def _peers(arena: Arena, x: Any, y: Any) -> Iterator[tuple[str, Run]]:
        if arena.on_gpu:  # the peer is given the norms of y, and need not return distances
            arena.torch.backends.cuda.matmul.allow_tf32 = False
            norms = (y * y).sum(1)
            yield "addmm + argmin", lambda: arena.torch.addmm(norms, x, y.T, alpha=-2).argmin(1)
            return
        if faiss := installed("faiss"):
            yield "faiss", partial(faiss.knn, x, y, 1)
        if metrics := installed("sklearn.metrics"):
            yield "scikit-learn", partial(metrics.pairwise_distances_argmin_min, x, y, metric="sqeuclidean")

    def __str__(self) -> str:
        return f"nearest {self.m}x{self.n}x{self.k} {self.dtype if self.precision == 'ieee' else self.precision}"
