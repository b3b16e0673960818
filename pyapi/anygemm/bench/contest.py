"""What a benchmark is made of: a workload, and an arena that holds its arrays and times its contenders."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from anygemm.backends.protocol import Device
from anygemm.conformance.accuracy import Array
from anygemm.planning.plans import Plan
from anygemm_builder.model.dtypes import DType

Run = Callable[[], Any]


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


class Arena(ABC):
    on_gpu: bool
    """Whether its arrays are PyTorch's on the device; or else NumPy's."""

    def __init__(self, device: Device) -> None:
        self.device, self.torch = device, installed("torch")

    @abstractmethod
    def random(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Normal numbers, or integers over an 8-bit range."""

    @abstractmethod
    def put(self, array: Array) -> Any: ...

    @abstractmethod
    def wide(self, array: Any, *indices: Any) -> Array:
        """In double precision on the host, after taking each of `indices` along one of the leading axes."""

    @abstractmethod
    def time(self, runs: list[Run], rounds: int, host_time: bool) -> list[float]:
        """The median seconds of each, interleaved."""


class Contest(NamedTuple):
    ours: Run
    peers: dict[str, Run]
    check: Callable[[Any], None]
    """Compares the result of the first run of ours with float64."""
    host_time: bool = False
    """Whether to time the host's part of a call in place of the device's."""


class Workload(Protocol):
    @property
    def flops(self) -> int: ...

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        """Nothing is compiled yet."""

    def contest(self, arena: Arena) -> Contest: ...
