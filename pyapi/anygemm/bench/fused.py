"""Times a gated product against the bare one, and against PyTorch's separate steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, Pair, gemm
from anygemm import epilogue as ep
from anygemm.conformance.accuracy import limits, require
from anygemm_builder.model.dtypes import DType

from .contest import Arena, Contest, Specs, Workload


def _gated_silu(gate: Any, up: Any) -> Any:
    return ep.silu(gate) * up


@dataclass(frozen=True)
class Gated(Workload):
    m: int
    n: int
    """That of each half."""
    k: int
    dtype: DType
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.k

    def operation(self, arrays: Specs) -> partial[Any]:
        halves = (arrays.by_columns((self.k, self.n), self.dtype) for _ in range(2))
        return partial(gemm, arrays.random((self.m, self.k), self.dtype), Pair(*halves), epilogue=_gated_silu)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        x, pair = ours.args
        both = (arena.torch.cat if arena.on_gpu else np.concatenate)([half.T for half in pair]).T

        def check(result: Any) -> None:
            rows = np.linspace(0, self.m - 1, 4).astype(int)
            cols = np.linspace(0, self.n - 1, 64).astype(int)
            gate, up = (arena.wide(x, rows) @ arena.wide(half, cols=cols) for half in pair)
            found, expected = arena.wide(result, rows, cols), _gated_silu(gate, up)
            allowed = limits(self.dtype)[0] * abs(expected) + 1e-5 * self.k
            require(abs(found - expected) <= allowed, found, expected, str(self))

        return Contest(ours, {"the bare product": lambda: x @ both}, check)

    def __str__(self) -> str:
        return f"gated SiLU {self.m}x{self.n}x{self.k} {self.dtype}"
