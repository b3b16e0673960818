"""Contests on host arrays, against NumPy (OpenBLAS), PyTorch and dpnp (oneMKL), by the wall clock."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from anygemm_builder.dtypes import C64, C128, F32, F64

from ..backend import Device
from ..conformance.accuracy import Array, wide
from ..matmul import gemm
from .contest import Contest, Run, installed, torch_run
from .workloads import Workload

_IDLE_SECONDS = 0.25
"""A library's threads spin for a while after a call, and would take cores from the next contender."""
_BURST_SECONDS = 0.1
_WITHOUT_BLAS_FLOPS = 2**30
"""Peers multiply other types in plain loops, which would take minutes for more than this."""


class HostContest(Contest):
    def __init__(self, workload: Workload, device: Device) -> None:
        self._generator = np.random.default_rng(0)
        super().__init__(workload, device)

    def random(self, shape: tuple[int, ...]) -> Any:
        dtype = self.workload.dtype
        values = self._generator.standard_normal(shape) if dtype.is_inexact else self._generator.integers(0, 100, shape)
        return values.astype(dtype.numpy)

    def peers(self) -> Iterator[tuple[str, Run]]:
        workload, a, b = self.workload, self.a, self.b
        if workload.dtype not in (F32, F64, C64, C128):
            wide_a, wide_b, keywords = a.astype(np.float32), b.astype(np.float32), self.keywords()
            yield "anygemm f32", lambda: gemm(wide_a, wide_b, **keywords)
            if workload.flops <= _WITHOUT_BLAS_FLOPS and workload.dtype.size > 1:
                yield "NumPy", self._numpy
            return
        yield "NumPy", self._numpy
        if torch := installed("torch"):
            tensors = (None if each is None else torch.from_numpy(each) for each in (a, b, self.bias))
            yield "PyTorch", torch_run(torch, workload, *tensors)
        if self.device.kind == "cpu" and not workload.epilogue and (dpnp := installed("dpnp")):
            usm_a, usm_b = (dpnp.asarray(each, device="cpu") for each in (a, b))
            yield "oneMKL", lambda: _finished(usm_a @ usm_b)

    def _numpy(self) -> Any:
        result, split = self.a @ self.b, self.workload.split
        if self.workload.epilogue:
            result += self.bias
        if self.workload.epilogue == "gelu_tanh":
            return 0.5 * result * (1 + np.tanh(0.7978845608 * (result + 0.044715 * result * result * result)))
        if self.workload.epilogue == "regions":
            left, right = result[..., :split], result[..., split:]
            with np.errstate(over="ignore"):
                np.exp(np.negative(left, out=left), out=left)
            np.reciprocal(np.add(left, 1, out=left), out=left)
            np.tanh(right, out=right)
        return result

    def to_numpy(self, array: Any, rows: Any, cols: Any) -> Array:
        return wide((array[-1] if array.ndim == 3 else array)[rows][:, cols])

    def time(self, runs: list[Run], rounds: int) -> list[float]:
        samples: list[list[float]] = [[] for _ in runs]
        for _ in range(rounds):
            for run, taken in zip(runs, samples, strict=True):
                time.sleep(_IDLE_SECONDS)
                taken.append(_burst(run))
        return [statistics.median(taken) for taken in samples]


def _finished(array: Any) -> Any:
    array.sycl_queue.wait()
    return array


def _burst(run: Run) -> float:
    times: list[float] = []
    while sum(times) < _BURST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
