"""Contests on PyTorch's GPU tensors, against cuBLAS, by device time with the L2 cache flushed."""

import statistics
import timeit
from collections.abc import Iterator
from typing import Any

from anygemm_builder.dtypes import E4M3, E5M2, I8

from ..backend import Device
from ..conformance.accuracy import Array
from .contest import Contest, Run, installed, torch_run
from .workloads import Workload

_SAMPLES_A_ROUND = 8
_QUEUED_CALLS = 200
"""Few enough that the launch queue never fills and holds the host up."""
_FLUSH_BYTES = 512 * 2**20
"""Several times any L2 cache. Writing it also takes long enough for the host to queue the timed call behind it."""


def torch_device(device: Device) -> Any:
    """PyTorch's name for the device, if it can reach it."""
    torch = installed("torch")
    if torch is None or not torch.cuda.is_available():
        return None
    named = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return next(
        (each for each in named if tuple(torch.empty(1, device=each).__dlpack_device__()) == device.memory), None
    )


class DeviceContest(Contest):
    def __init__(self, workload: Workload, device: Device) -> None:
        self.torch, self._where = installed("torch"), torch_device(device)
        self._generator = self.torch.Generator(self._where).manual_seed(0)
        super().__init__(workload, device)

    def random(self, shape: tuple[int, ...]) -> Any:
        torch, dtype, source = self.torch, self.workload.dtype, {"device": self._where, "generator": self._generator}
        values = (
            torch.randn(shape, **source)
            if dtype.is_inexact
            else torch.randint(-128 if dtype.kind == "int" else 0, 128, shape, **source)
        )
        return values.to(getattr(torch, dtype.numpy_name))

    def peers(self) -> Iterator[tuple[str, Run]]:
        torch, workload, a, b = self.torch, self.workload, self.a, self.b
        plain_2d = workload.layout == "nt" and workload.batch == 1 and not workload.epilogue
        if workload.dtype is E4M3 and plain_2d:
            one = torch.ones((), device=self._where)
            yield "cuBLAS", lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
        elif workload.dtype is I8 and plain_2d:
            yield "cuBLAS", lambda: torch._int_mm(a, b)
        elif workload.dtype.is_inexact and workload.dtype not in (E4M3, E5M2):
            torch.backends.cuda.matmul.allow_tf32 = workload.precision == "tf32"
            name = {None: "cuBLAS", "gelu_tanh": "cuBLASLt", "regions": "PyTorch"}[workload.epilogue]
            yield name, torch_run(torch, workload, a, b, self.bias)

    def to_numpy(self, array: Any, rows: Any, cols: Any) -> Array:
        matrix = array[-1] if array.ndim == 3 else array
        matrix = matrix.float() if matrix.dtype.itemsize == 1 else matrix
        part: Array = (
            matrix[rows][:, cols].to(self.torch.complex128 if matrix.is_complex() else self.torch.float64).cpu().numpy()
        )
        return part

    def time(self, runs: list[Run], rounds: int) -> list[float]:
        if self.workload.call:
            samples = [[self._host_seconds(run) for run in runs] for _ in range(rounds * _SAMPLES_A_ROUND)]
            return [statistics.median(taken) for taken in zip(*samples, strict=True)]
        cuda = self.torch.cuda
        flush = self.torch.empty(_FLUSH_BYTES, dtype=self.torch.int8, device=self._where)
        spans: list[list[tuple[Any, Any]]] = [[] for _ in runs]
        with cuda.device(self._where):
            for sample in range(rounds * _SAMPLES_A_ROUND):
                # What ran just before affects the clock speed, so the order alternates.
                for run, taken in list(zip(runs, spans, strict=True))[:: -1 if sample % 2 else 1]:
                    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
                    flush.zero_()
                    start.record()
                    run()
                    end.record()
                    taken.append((start, end))
            cuda.synchronize()
        return [statistics.median(start.elapsed_time(end) for start, end in taken) / 1e3 for taken in spans]

    def _host_seconds(self, run: Run) -> float:
        self.torch.cuda.synchronize(self._where)
        return timeit.timeit(run, number=_QUEUED_CALLS) / _QUEUED_CALLS
