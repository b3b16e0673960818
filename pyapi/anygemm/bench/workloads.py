"""What is timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from anygemm_builder.config import Config
from anygemm_builder.dtypes import BF16, E4M3, F16, F32, F64, I8, DType
from anygemm_builder.tensors import TensorSpec

from .. import epilogue as ep
from ..backend import Device
from ..matmul import gemm
from ..plans import Plan

LAYOUTS = {"nn": "A @ B", "nt": "A @ B.T", "tn": "A.T @ B", "tt": "A.T @ B.T"}
EPILOGUES = ("gelu_tanh", "regions")


def gates(acc: Any, split: Any) -> Any:
    return ep.regions(acc, [split], [ep.sigmoid, ep.tanh])


@dataclass(frozen=True)
class Workload:
    m: int
    n: int
    k: int
    dtype: DType
    layout: str = "nn"
    batch: int = 1
    epilogue: str | None = None
    """After a bias: "gelu_tanh", or "regions" for sigmoid on the first three quarters of the columns and tanh after."""
    precision: str = "ieee"
    config: Config | None = None
    call: str | None = None
    """Set to time the host's part of a call in place of the device's: through "gemm", or through a "plan"."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def split(self) -> int:
        return 3 * self.n // 4

    def specs(self) -> tuple[TensorSpec, TensorSpec]:
        batch = (self.batch,) if self.batch > 1 else ()

        def spec(rows: int, cols: int, order: str) -> TensorSpec:
            strides = (*[rows * cols] * len(batch), *((1, rows) if order == "t" else (cols, 1)))
            return TensorSpec(
                (*batch, rows, cols), self.dtype, byte_strides=[each * self.dtype.size for each in strides]
            )

        return spec(self.m, self.k, self.layout[0]), spec(self.k, self.n, self.layout[1])

    def keywords(self, bias: Any) -> dict[str, Any]:
        """For `gemm`. `bias` is used only with an epilogue."""
        keywords = {"config": self.config, "precision": self.precision}
        if self.epilogue == "regions":
            return keywords | {"bias": bias, "epilogue": gates, "epilogue_inputs": {"split": self.split}}
        return keywords | {"bias": bias, "epilogue": self.epilogue} if self.epilogue else keywords

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        """Nothing is compiled yet."""
        return Plan(gemm, self.specs(), self.keywords(TensorSpec(self.n, self.dtype)) | {"device": device}, target)

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        parts = (
            f"{batch}{self.m}x{self.n}x{self.k}",
            str(self.dtype) if self.precision == "ieee" else self.precision,
            self.layout,
            self.epilogue,
            self.config and self.config.mainloop,
            self.call and f"host time of {self.call}",
        )
        return " ".join(str(part) for part in parts if part)


_ALIGNED = (
    *((side, side, side) for side in (1024, 2048, 4096, 8192)),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (1, 4096, 4096),
    (16, 14336, 4096),
    (128, 4096, 4096),
    (256, 256, 65536),
    (8192, 8192, 128),
)


def _cube(side: int, dtype: DType, layout: str = "nt") -> Workload:
    return Workload(side, side, side, dtype, layout)


def _squares(gpu: bool) -> list[Workload]:
    if gpu:
        return [_cube(side, BF16) for side in (4096, 8192)] + [_cube(4096, F32, layout) for layout in ("nn", "nt")]
    return [_cube(side, *rest) for *rest, side in product((F32, F64), ("nn", "nt", "tn"), (512, 1024, 2048, 4096))]  # type: ignore[arg-type]


def _shapes(gpu: bool) -> list[Workload]:
    if gpu:
        return [
            Workload(*shape, dtype, layout) for dtype, layout, shape in product((BF16, F16), ("nt", "nn"), _ALIGNED)
        ]
    shapes = ((1, 4096, 4096), (16, 4096, 4096), (4096, 16, 4096), (64, 64, 65536))
    skinny = [Workload(*shape, dtype, layout) for dtype, layout, shape in product((F32, F64), ("nn", "nt"), shapes)]
    return [*skinny, *(Workload(32, 32, 32, dtype, batch=4096) for dtype in (F32, F64))]


def _types(gpu: bool) -> list[Workload]:
    if not gpu:
        return [_cube(side, dtype, layout) for dtype, side, layout in product((F16, BF16), (1024, 4096), ("nn", "nt"))]
    return [
        *(_cube(4096, dtype) for dtype in (E4M3, I8, F64)),
        *(replace(_cube(4096, F32), precision=precision) for precision in ("tf32", "tf32x3")),
        replace(_cube(4096, BF16), config=Config(mainloop="sm80")),
    ]


def _odd(gpu: bool) -> list[Workload]:
    shapes = ((4097, 4095, 4093), (2048, 50257, 768)) if gpu else ((1025, 1023, 1021), (256, 50257, 768))
    return [Workload(*shape, BF16 if gpu else F32, layout) for shape, layout in product(shapes, ("nt", "nn"))]


def _epilogues(gpu: bool) -> list[Workload]:
    base = Workload(8192, 4096, 1024, BF16, "nt") if gpu else Workload(4096, 2048, 256, F32, "nt")
    return [replace(base, epilogue=epilogue) for epilogue in (None, *EPILOGUES)]


def _random(gpu: bool) -> list[Workload]:
    """Extents that are multiples of 8, spread evenly on a logarithmic scale from 16 up."""
    generator = np.random.default_rng(2026)
    shapes = 8 * np.rint(np.exp2(generator.uniform(4, 14 if gpu else 12, (40, 3))) / 8).astype(int)
    return [Workload(m, n, k, BF16 if gpu else F32, ("nt", "nn")[i % 2]) for i, (m, n, k) in enumerate(shapes.tolist())]


SUITES: dict[str, Callable[[bool], list[Workload]]] = {
    "quick": lambda gpu: [_cube(side, BF16 if gpu else F32, "nn") for side in ((2048, 4096) if gpu else (1024, 2048))],
    "squares": _squares,
    "shapes": _shapes,
    "types": _types,
    "odd": _odd,
    "epilogues": _epilogues,
    "random": _random,
    "calls": lambda gpu: [Workload(64, 64, 64, BF16 if gpu else F32, call=call) for call in ("gemm", "plan")],
}


def suite(name: str, kind: str) -> list[Workload]:
    """A suite's workloads for a "cpu" or a "gpu"."""
    return SUITES[name](kind == "gpu")
