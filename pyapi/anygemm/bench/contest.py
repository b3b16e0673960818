"""What a benchmark is made of: a workload, and an arena that holds its arrays and times its contenders."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from anygemm import Config, Device, Plan, TensorSpec
from anygemm.conformance.accuracy import Array
from anygemm_builder.model.dtypes import DType

Run = Callable[[], Any]
EVERY = slice(None)


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


class Specs:
    """Makes a `TensorSpec` wherever an arena would make an array, so that a workload can be planned without data."""

    def random(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Makes an array of normally distributed floats, or of integers within an 8-bit range."""
        return TensorSpec(shape, dtype)

    def put(self, array: Array) -> Any:
        return TensorSpec(array.shape, array.dtype)

    def by_columns(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Makes a random matrix, or a stack of them, whose columns are contiguous."""
        *batch, rows, cols = shape
        return transposed(self.random((*batch, cols, rows), dtype))


def transposed(array: Any) -> Any:
    """An array, or its `TensorSpec`, with the last two axes swapped."""
    if not isinstance(array, TensorSpec):
        return array.swapaxes(-1, -2)
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (array.shape, array.byte_strides))
    return TensorSpec(shape, array.dtype, byte_strides=strides)


class Arena(Specs, ABC):
    on_gpu: bool
    """Whether the arrays are PyTorch's, on the device. Otherwise they are NumPy's."""

    def __init__(self, device: Device) -> None:
        self.device, self.torch = device, installed("torch")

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


class Workload(ABC):
    config: Config | None

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def operation(self, arrays: Specs) -> partial[Any]:
        """Returns the operation, with its arguments made by `arrays`."""

    @abstractmethod
    def contest(self, arena: Arena) -> Contest: ...

    def ours(self, arena: Arena) -> partial[Any]:
        return partial(self.operation(arena), config=self.config, device=arena.device)

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        """Plans the workload without compiling it."""
        call = self.operation(Specs())
        return Plan(call.func, call.args, call.keywords | {"config": self.config, "device": device}, target)
