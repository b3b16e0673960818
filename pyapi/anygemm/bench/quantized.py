"""Times `gemm` with quantised operands against cuBLAS, PyTorch, ONNX Runtime and ggml."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, TensorSpec, gemm, quantize
from anygemm.conformance.quantized import require_close
from anygemm.operations.quantized.parts import unpacked
from anygemm_builder.model.dtypes import BF16, DType
from anygemm_builder.model.quantized import FORMATS, QuantizedSpec

from . import quantized_peers
from .contest import Arena, Contest, Run, Specs, Workload


@dataclass(frozen=True)
class QuantizedProduct(Workload):
    m: int
    n: int
    k: int
    dtype: DType
    format: str
    block: int | None = None
    precision: str = "ieee"
    both: bool = False
    """Whether `a` is quantised too. The blocks of `b` are then square."""
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def operation(self, arrays: Specs) -> partial[Any]:
        def quantized(values: Any, rows: int, turned: bool) -> Any:
            block = (rows, self.block) if self.block else FORMATS[self.format].block
            if isinstance(values, TensorSpec):
                return QuantizedSpec(replace(FORMATS[self.format], block=block), values.shape, turned)
            codes = quantize(values, self.format, block=block)
            return codes.T if turned else codes

        a, b = (arrays.random((rows, self.k), self.dtype) for rows in (self.m, self.n))
        b = quantized(b, self.block if self.both and self.block else 1, turned=True)
        return partial(gemm, quantized(a, 1, turned=False) if self.both else a, b, precision=self.precision)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        a, b = ours.args

        def check(result: Any) -> None:
            rows, cols = (np.unique(np.linspace(0, extent - 1, 64).astype(int)) for extent in (self.m, self.n))
            left, right = arena.wide(a.dequantize() if self.both else a, rows), arena.wide(b.T.dequantize(), cols)
            found = arena.wide(result, rows, cols)
            require_close(found, left, right.T, BF16 if self.both else self.dtype, self.precision, str(self))

        return Contest(ours, dict(self._peers(arena, a, b.T)), check)

    def _peers(self, arena: Arena, a: Any, weights: Any) -> Iterator[tuple[str, Run]]:
        torch = arena.torch
        if self.both:
            if arena.on_gpu:
                yield "cuBLAS", self._both_quantized(arena, a.arguments(), weights.arguments())
            return
        if arena.on_gpu:
            yield "cuBLAS", partial(torch.mm, a, weights.dequantize(self.dtype).T)
        if self.format == "int4":
            parts = weights.arguments()
            codes = unpacked(parts["codes"], 4) ^ 8
            if not arena.on_gpu:
                yield from quantized_peers.on_host(a, codes, parts["scale"], self.precision == "int8")
            elif self.dtype is BF16:
                yield "PyTorch", quantized_peers.pytorch(torch, a, codes, parts["scale"])
        elif not arena.on_gpu:
            yield "NumPy", partial(np.matmul, a, weights.dequantize().T)

    def _both_quantized(self, arena: Arena, a: dict[str, Any], b: dict[str, Any]) -> Run:
        torch = arena.torch
        if self.format == "int8":  # which leaves the scales out
            return partial(torch._int_mm, *(arena.put(a["codes"].view("i1")), arena.put(b["codes"].view("i1")).T))
        left, right = (arena.put(each["codes"]).view(torch.float8_e4m3fn) for each in (a, b))
        scales = arena.put(a["scale"].T.copy()).T if self.block else arena.put(a["scale"]), arena.put(b["scale"]).T
        return partial(torch._scaled_mm, left, right.T, *scales, out_dtype=torch.bfloat16)

    def __str__(self) -> str:
        a = self.format if self.both else f"{self.dtype} as int8" if self.precision == "int8" else self.dtype
        return f"{self.m}x{self.n}x{self.k} {a} x {self.format}" + (f"/{self.block}" if self.block else "")
