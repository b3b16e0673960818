"""The arena for PyTorch's GPU tensors. It measures device time, with the L2 cache flushed before each call."""

import statistics
import timeit
from typing import Any

from anygemm import Device
from anygemm.conformance.accuracy import Array
from anygemm_builder.model.dtypes import DType

from .contest import EVERY, Arena, Run, installed

_SAMPLES_A_ROUND = 8
_QUEUED_CALLS = 200
"""How many calls are timed at once: few enough that the launch queue never fills and holds the host up."""
_FLUSH_BYTES = 512 * 2**20
"""The flush is several times any L2 cache, and lasts long enough for the host to queue the timed call behind it."""


def torch_device(device: Device) -> Any:
    """Returns PyTorch's name for a device, or None if PyTorch cannot reach it."""
    torch = installed("torch")
    if torch is None or not torch.cuda.is_available():
        return None
    for index in range(torch.cuda.device_count()):
        probe = torch.empty(1, device=f"cuda:{index}")
        if tuple(probe.__dlpack_device__()) == device.memory:
            return probe.device
    return None


class DeviceArena(Arena):
    on_gpu = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._where = torch_device(device)
        self._generator = self.torch.Generator(self._where).manual_seed(0)

    def random(self, shape: tuple[int, ...], dtype: DType) -> Any:
        torch, source = self.torch, {"device": self._where, "generator": self._generator}
        wanted = getattr(torch, dtype.numpy_name)
        if dtype.is_inexact:
            return torch.randn(shape, dtype=wanted if dtype.size > 4 else torch.float32, **source).to(wanted)
        return torch.randint(-128 if dtype.kind == "int" else 0, 128, shape, **source).to(wanted)

    def put(self, array: Array) -> Any:
        return self.torch.as_tensor(array, device=self._where)

    def wide(self, array: Any, rows: Any = EVERY, cols: Any = None) -> Array:
        array = array.float() if array.dtype.itemsize == 1 else array
        array = array[rows] if cols is None else array[rows][:, cols]
        part: Array = array.to(self.torch.complex128 if array.is_complex() else self.torch.float64).cpu().numpy()
        return part

    def time(self, runs: list[Run], rounds: int, host_time: bool) -> list[float]:
        if host_time:
            samples = [[self._host_seconds(run) for run in runs] for _ in range(rounds * _SAMPLES_A_ROUND)]
            return [statistics.median(taken) for taken in zip(*samples, strict=True)]
        cuda = self.torch.cuda
        flush = self.torch.empty(_FLUSH_BYTES, dtype=self.torch.int8, device=self._where)
        spans: list[list[tuple[Any, Any]]] = [[] for _ in runs]
        turns = list(zip(runs, spans, strict=True))
        with cuda.device(self._where):
            for _ in range(rounds * _SAMPLES_A_ROUND):
                for run, taken in turns:
                    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
                    flush.zero_()
                    start.record()
                    run()
                    end.record()
                    taken.append((start, end))
                turns.reverse()  # what ran just before affects the clock speed, so the order alternates
            cuda.synchronize()
        return [statistics.median(start.elapsed_time(end) for start, end in taken) / 1e3 for taken in spans]

    def _host_seconds(self, run: Run) -> float:
        self.torch.cuda.synchronize(self._where)
        return timeit.timeit(run, number=_QUEUED_CALLS) / _QUEUED_CALLS
