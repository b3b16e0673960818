"""What a benchmark is made of: a workload, and an arena that holds its arrays and times its contenders."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from anygemm import Device, Plan
from anygemm.conformance.accuracy import Array
from anygemm_builder.model.dtypes import DType

Run = Callable[[], Any]
EVERY = slice(None)


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


class Arena(ABC):
    on_gpu: bool
    """Whether the arrays are PyTorch's, on the device. Otherwise they are NumPy's."""

    def __init__(self, device: Device) -> None:
        self.device, self.torch = device, installed("torch")

    @abstractmethod
    def random(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Makes an array of normally distributed floats, or of integers within an 8-bit range."""

    @abstractmethod
    def put(self, array: Array) -> Any: ...

    @abstractmethod
    def wide(self, array: Any, rows: Any = EVERY, cols: Any = None) -> Array:
        """Copies an array, or the chosen rows and columns of it, to the host in double precision."""

    @abstractmethod
    def time(self, runs: list[Run], rounds: int, host_time: bool) -> list[float]:
        """Times the runs in turns, and returns the median seconds of each."""


class Contest(NamedTuple):
    ours: Run
    peers: dict[str, Run]
    check: Callable[[Any], None]
    """Compares our first result with a float64 reference, and raises if it is wrong."""
    host_time: bool = False
    """Whether to time the host's part of a call in place of the device's."""


class Workload(Protocol):
    @property
    def flops(self) -> int: ...

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        """Plans the workload without compiling it."""

    def contest(self, arena: Arena) -> Contest: ...
