"""The result of a program, and the clock that gives it."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anygemm import Device
from anygemm.bench.contest import Run, installed
from anygemm.bench.device import torch_device

_QUEUEING_CYCLES = 10**7


class Timing(NamedTuple):
    program: str
    seconds: float
    peer: str
    peer_seconds: float
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


class Stage:
    """The device that a program runs on, as PyTorch knows it, and a clock that waits for that device."""

    def __init__(self, device: Device, rounds: int) -> None:
        self.device, self.rounds, self.on_gpu = device, rounds, device.kind == "gpu"
        self.torch = installed("torch")
        self.where = torch_device(device) if self.on_gpu else "cpu"
        self.wait: Callable[[], Any] = self.torch.cuda.synchronize if self.on_gpu and self.where else lambda: None

    def seconds(self, run: Run, times: int = 1) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(times):
            run()
        self.wait()
        return (time.perf_counter() - start) / times

    def in_turns(self, runs: Sequence[Run], warm_up_seconds: float, burst_seconds: float = 0.1) -> list[float]:
        """The median time of each run. The warm-up lets kernels be compiled, in the background too."""
        for run in runs:
            run()
        deadline, each = time.monotonic() + warm_up_seconds, [self.seconds(run) for run in runs]
        while time.monotonic() < deadline:
            each = [self.seconds(run) for run in runs]
        times = max(1, round(burst_seconds / max(each)))
        turns: list[tuple[Run, list[float]]] = [(run, []) for run in runs]
        for number in range(2 * self.rounds):  # what ran just before affects the clock speed, so the order alternates
            for run, taken in turns[:: -1 if number % 2 else 1]:
                taken.append(self.seconds(run, times))
        return [statistics.median(taken) for _, taken in turns]

    def device_seconds(self, run: Run) -> float:
        """The median time of a run on a GPU. It is queued behind a long kernel, so the host's time does not count."""
        cuda, taken = self.torch.cuda, []
        for _ in range(3 * self.rounds):
            start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            cuda._sleep(_QUEUEING_CYCLES)
            start.record()
            run()
            end.record()
            end.synchronize()
            taken.append(float(start.elapsed_time(end)) / 1e3)
        return statistics.median(taken)
