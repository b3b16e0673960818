"""One workload's data, and the contenders that compute it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..backend import Device
from ..conformance.accuracy import Array
from ..matmul import gemm
from ..plans import plan
from .workloads import Workload

Run = Callable[[], Any]


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


class Contest(ABC):
    a: Any
    b: Any
    bias: Any

    def __init__(self, workload: Workload, device: Device) -> None:
        self.workload, self.device = workload, device
        batch = (workload.batch,) if workload.batch > 1 else ()
        self.a = self._operand((*batch, workload.m, workload.k), workload.layout[0] == "t")
        self.b = self._operand((*batch, workload.k, workload.n), workload.layout[1] == "t")
        self.bias = self.random((workload.n,)) if workload.epilogue else None

    def _operand(self, shape: tuple[int, ...], transposed: bool) -> Any:
        return self.random((*shape[:-2], shape[-1], shape[-2])).swapaxes(-1, -2) if transposed else self.random(shape)

    def keywords(self) -> dict[str, Any]:
        return self.workload.keywords(self.bias) | {"device": self.device}

    def ours(self) -> Run:
        a, b, keywords = self.a, self.b, self.keywords()
        if self.workload.call:
            return partial(plan(gemm, a, b) if self.workload.call == "plan" else gemm, a, b)
        return partial(gemm, a, b, **keywords)

    @abstractmethod
    def random(self, shape: tuple[int, ...]) -> Any:
        """Normal numbers, or integers over an 8-bit range."""

    @abstractmethod
    def peers(self) -> Iterator[tuple[str, Run]]: ...

    @abstractmethod
    def to_numpy(self, array: Any, rows: Any, cols: Any) -> Array:
        """Some rows and columns of the last matrix of a batch, in double precision."""

    @abstractmethod
    def time(self, runs: list[Run], rounds: int) -> list[float]:
        """The median seconds of each, interleaved."""


def torch_run(torch: Any, workload: Workload, a: Any, b: Any, bias: Any) -> Run:
    if workload.epilogue is None:
        return partial(torch.mm if a.ndim == 2 else torch.bmm, a, b)
    if workload.epilogue == "gelu_tanh" and a.is_cuda:  # cuBLASLt's fused kernel
        return lambda: torch._addmm_activation(bias, a, b, use_gelu=True)
    if workload.epilogue == "gelu_tanh":
        return lambda: torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh")

    def regions() -> Any:
        result = torch.addmm(bias, a, b)
        result[:, : workload.split].sigmoid_()
        result[:, workload.split :].tanh_()
        return result

    return regions
