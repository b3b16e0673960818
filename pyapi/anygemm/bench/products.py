"""Times `gemm` against cuBLAS, or NumPy (OpenBLAS), PyTorch and dpnp (oneMKL). Each allocates its own result."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, TensorSpec, gemm, plan
from anygemm import epilogue as ep
from anygemm.arrays.arguments import stand_in
from anygemm.conformance.accuracy import Reference, atom_of, limits, require, require_equal
from anygemm_builder.model.dtypes import BF16, C64, C128, E4M3, F32, F64, FP8, I8, DType, as_dtype, widened

from .contest import Arena, Contest, Run, Specs, Workload, installed, transposed

LAYOUTS = {"nn": "A @ B", "nt": "A @ B.T", "tn": "A.T @ B", "tt": "A.T @ B.T"}
EPILOGUES = ("gelu_tanh", "regions")
_INSTRUCTIONS = {BF16: {"avx512_bf16", "bf16"}, I8: {"avx512_vnni", "avx_vnni", "asimddp"}}
"""The CPU features for each type. Without one, PyTorch's large products can take hours."""
_WITHOUT_BLAS_FLOPS = 2**30
"""The largest product that NumPy is given in a type that BLAS lacks. Its plain loops would take minutes for more."""


def gates(acc: Any, split: Any) -> Any:
    return ep.regions(acc, [split], [ep.sigmoid, ep.tanh])


@dataclass(frozen=True)
class Product(Workload):
    m: int
    n: int
    k: int
    dtype: DType
    layout: str = "nn"
    batch: int = 1
    epilogue: str | None = None
    """What follows a bias: "gelu_tanh", or "regions" (sigmoid on three quarters of the columns, then tanh)."""
    precision: str = "ieee"
    config: Config | None = None
    gram: bool = False
    """Whether B is A's own transpose."""
    call: str | None = None
    """If this is "gemm" or "plan", the host's part of such a call is timed in place of the device's."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def split(self) -> int:
        return 3 * self.n // 4

    def operation(self, arrays: Specs) -> partial[Any]:
        batch, make = (self.batch,) if self.batch > 1 else (), {"n": arrays.random, "t": arrays.by_columns}
        a = make[self.layout[0]]((*batch, self.m, self.k), self.dtype)
        b = make[self.layout[1]]((*batch, self.k, self.n), self.dtype)
        if self.gram:  # a spec has no address, so it must be told to lie where a does
            b = stand_in(transposed(a), position=0) if isinstance(a, TensorSpec) else transposed(a)
        fused: dict[str, Any] = {}
        if self.epilogue:
            fused = {"bias": arrays.random((self.n,), self.dtype), "epilogue": self.epilogue}
        if self.epilogue == "regions":
            fused |= {"epilogue": gates, "epilogue_inputs": {"split": self.split}}
        return partial(gemm, a, b, precision=self.precision, **fused)

    def contest(self, arena: Arena) -> Contest:
        return _Operands(self, arena).contest()

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        parts = (
            f"{batch}{self.m}x{self.n}x{self.k}",
            str(self.dtype) if self.precision == "ieee" else self.precision,
            self.layout,
            self.gram and "Gram",
            self.epilogue,
            self.config and self.config.mainloop,
            self.call and f"host time of {self.call}",
        )
        return " ".join(str(part) for part in parts if part)


class _Operands:
    def __init__(self, work: Product, arena: Arena) -> None:
        self.work, self.arena, self.ours = work, arena, work.ours(arena)
        self.a, self.b = self.ours.args
        self.bias: Any = self.ours.keywords.get("bias")

    def contest(self) -> Contest:
        a, b, call = self.a, self.b, self.work.call
        ours = partial(plan(gemm, a, b) if call == "plan" else gemm, a, b) if call else self.ours
        peers = self._gpu_peers() if self.arena.on_gpu else self._host_peers()
        return Contest(ours, dict(peers), self._check, host_time=call is not None)

    def _gpu_peers(self) -> Iterator[tuple[str, Run]]:
        torch, work, a, b = self.arena.torch, self.work, self.a, self.b
        plain_2d = work.layout == "nt" and work.batch == 1 and not work.epilogue
        if work.dtype is E4M3 and plain_2d:
            one = torch.ones((), device=a.device)
            yield "cuBLAS", lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
        elif work.dtype is I8 and plain_2d:
            yield "cuBLAS", lambda: torch._int_mm(a, b)
        elif work.dtype.is_inexact and work.dtype not in FP8:
            torch.backends.cuda.matmul.allow_tf32 = work.precision == "tf32"
            name = {None: "cuBLAS", "gelu_tanh": "cuBLASLt", "regions": "PyTorch"}[work.epilogue]
            yield name, self._torch(a, b, self.bias)

    def _host_peers(self) -> Iterator[tuple[str, Run]]:
        work, a, b = self.work, self.a, self.b
        if work.dtype not in (F32, F64, C64, C128):
            yield "anygemm f32", partial(gemm, a.astype(np.float32), b.astype(np.float32), **self.ours.keywords)
            if work.flops <= _WITHOUT_BLAS_FLOPS and work.dtype.size > 1:
                yield "NumPy", self._numpy
            has_instruction = not _INSTRUCTIONS.get(work.dtype, set()).isdisjoint(self.arena.device.target.features)
            is_quick = has_instruction or work.flops <= _WITHOUT_BLAS_FLOPS
            if (torch := self.arena.torch) and is_quick and work.batch == 1 and not work.epilogue:
                if work.dtype is BF16:
                    yield (
                        "PyTorch",
                        partial(torch.mm, *(torch.from_numpy(x.view("i2")).view(torch.bfloat16) for x in (a, b))),
                    )
                elif work.dtype is I8:
                    yield "PyTorch", partial(torch._int_mm, torch.from_numpy(a), torch.from_numpy(b))
            return
        yield "NumPy", self._numpy if work.epilogue else partial(operator.matmul, a, b)
        if torch := self.arena.torch:
            bias = None if self.bias is None else torch.from_numpy(self.bias)
            yield "PyTorch", self._torch(torch.from_numpy(a), torch.from_numpy(b), bias)
        if self.arena.device.kind == "cpu" and not work.epilogue and (dpnp := installed("dpnp")):
            usm_a, usm_b = (dpnp.asarray(each, device="cpu") for each in (a, b))
            yield "oneMKL", lambda: (usm_a @ usm_b).sycl_queue.wait()

    def _torch(self, a: Any, b: Any, bias: Any) -> Run:
        torch, work = self.arena.torch, self.work
        if work.epilogue is None:
            return partial(torch.mm if a.ndim == 2 else torch.bmm, a, b)
        if work.epilogue == "gelu_tanh" and a.is_cuda:  # cuBLASLt's fused kernel
            return lambda: torch._addmm_activation(bias, a, b, use_gelu=True)
        if work.epilogue == "gelu_tanh":
            return lambda: torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh")

        def regions() -> Any:
            result = torch.addmm(bias, a, b)
            result[:, : work.split].sigmoid_()
            result[:, work.split :].tanh_()
            return result

        return regions

    def _numpy(self) -> Any:
        result, work = self.a @ self.b, self.work
        if work.epilogue:
            result += self.bias
        if work.epilogue == "gelu_tanh":
            return 0.5 * result * (1 + np.tanh(0.7978845608 * (result + 0.044715 * result * result * result)))
        if work.epilogue == "regions":
            left, right = result[..., : work.split], result[..., work.split :]
            with np.errstate(over="ignore"):
                np.exp(np.negative(left, out=left), out=left)
            np.reciprocal(np.add(left, 1, out=left), out=left)
            np.tanh(right, out=right)
        return result

    def _check(self, result: Any) -> None:
        """Checks up to 64 rows and 64 columns of the last matrix, spread from its first to its last."""
        work, wide = self.work, self.arena.wide
        rows, cols = (np.unique(np.linspace(0, extent - 1, 64).astype(int)) for extent in (work.m, work.n))
        a, b, result = (each[-1] if each.ndim == 3 else each for each in (self.a, self.b, result))
        bias = wide(self.bias, cols) if work.epilogue else 0
        reference = Reference.of(wide(a, rows), wide(b, cols=cols), added=bias)
        found, out = wide(result, rows, cols), as_dtype(result.dtype)
        if not out.is_inexact:  # sums wrap, and those of bools are logical
            require_equal(found, reference.value.astype(np.int64).astype(out.numpy), str(work))
            return
        if not work.epilogue:
            reference.check(found, widened(work.dtype), out, str(work), atom_of(work.plan(self.arena.device)).error)
            return
        # These activations have a slope of at most 1.13, and add a few roundings of their own.
        inherited = 1.2 * (work.k + 16) * limits(widened(work.dtype))[0] * reference.magnitude
        if work.epilogue == "regions":
            expected = ep.evaluate(gates, reference.value, split=int(np.searchsorted(cols, work.split)))
            # With a long K that bound exceeds the range of sigmoid and tanh. Beyond 10 both are flat to within 1e-4.
            inherited = np.where(abs(reference.value) - inherited > 10, np.minimum(inherited, 1e-3), inherited)
        else:
            expected = ep.evaluate(work.epilogue, reference.value)
        out_eps, out_tiny = limits(out)
        allowed = inherited + out_eps * abs(expected) + out_tiny
        require(abs(found - expected) <= allowed, found, expected, str(work))
