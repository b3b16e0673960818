"""The arena for NumPy arrays. It times by the wall clock."""

import statistics
import time
from typing import Any

import numpy as np

from anygemm import Device
from anygemm.conformance.accuracy import Array, wide
from anygemm_builder.model.dtypes import DType

from .contest import EVERY, Arena, Run

_IDLE_SECONDS = 0.21
"""A library's threads spin for a while after a call, and would take cores from the next contender."""
_BURST_SECONDS = 0.05


class HostArena(Arena):
    on_gpu = False

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._generator = np.random.default_rng(0)

    def random(self, shape: tuple[int, ...], dtype: DType) -> Any:
        values = self._generator.standard_normal(shape) if dtype.is_inexact else self._generator.integers(0, 100, shape)
        if dtype.kind == "complex":
            values = values + 1j * self._generator.standard_normal(shape)
        return values.astype(dtype.numpy)

    def put(self, array: Array) -> Any:
        return array

    def wide(self, array: Any, rows: Any = EVERY, cols: Any = None) -> Array:
        return wide(array[rows] if cols is None else array[rows][:, cols])

    def time(self, runs: list[Run], rounds: int, host_time: bool) -> list[float]:
        samples = [[_burst(run) for run in runs] for _ in range(rounds)]
        return [statistics.median(taken) for taken in zip(*samples, strict=True)]


def _burst(run: Run) -> float:
    time.sleep(_IDLE_SECONDS)
    times: list[float] = []
    while sum(times) < _BURST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
