"""The part of a back end that is the same for CUDA and for HIP, whose streams and graphs mirror CUDA's."""

import numbers
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from anygemm import PlacementError, Target
from anygemm.plugin import Backend, Device, Stream, is_instance

_LEGACY, _PER_THREAD = 1, 2


def stream_from(handle: int, source: object = None) -> Stream:
    """The stream of a handle. The legacy default stream's handle 1 becomes 0, which every library takes."""
    return Stream() if handle in (0, _LEGACY) else Stream(handle, source)


def _handle_of(given: Any) -> Any:
    if hasattr(given, "__cuda_stream__"):
        return given.__cuda_stream__()[1]
    if is_instance(given, "cuda.bindings.driver", "CUstream"):
        return int(given)
    return getattr(given, "cuda_stream", getattr(given, "ptr", given))  # PyTorch's name for it, then CuPy's


class GpuBackend(Backend):
    """The base of the CUDA and HIP back ends. PyTorch and CuPy say "cuda" in their builds for ROCm too."""

    kinds = ("gpu",)

    @abstractmethod
    def find_targets(self) -> Sequence[Target]:
        """A target for each device, in the order of the driver's ordinals."""

    @abstractmethod
    def is_capturing(self, handle: int) -> bool:
        """Whether a graph is being captured on a stream, which is not the default one."""

    @abstractmethod
    def synchronize(self, ordinal: int) -> bool:
        """Waits for every stream of a device. False if the driver refuses, because one is being captured."""

    def find_devices(self) -> Sequence[Device]:
        return [
            Device(self, ordinal, each.name, each, (self.memory_type, ordinal), token=ordinal)
            for ordinal, each in enumerate(self.find_targets())
        ]

    def stream(self, given: Any, device: Device) -> Stream:
        torch = sys.modules.get("torch")
        if torch and type(given) is getattr(torch, "Stream", None) and given.device.type == "cuda":
            given = torch.cuda.Stream(
                stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type
            )
        handle = _handle_of(given)
        # Any handle but those of the default streams is a pointer.
        if (
            isinstance(handle, bool)
            or not isinstance(handle, numbers.Integral)
            or not (0 <= int(handle) <= _PER_THREAD or 4096 <= int(handle) < 2**64)
        ):
            wanted = f"a {self.name.upper()} stream or its handle"
            raise PlacementError(f"the work is on {device!r}, so stream must be {wanted}, not {given!r}")
        ordinal = getattr(given, "device_index", getattr(given, "device_id", -1))
        if ordinal not in (-1, device.index):
            raise PlacementError(f"the work is on {device!r}, but the stream is on {self.name}:{ordinal}")
        return stream_from(int(handle), given)

    def capturing(self, device: Device, stream: Stream) -> bool:
        return stream.handle not in (0, _LEGACY) and self.is_capturing(stream.handle)

    def drain(self, device: Device) -> bool:
        """Waits for every stream of a device, as `cudaFree` does, unless that would end a capture."""
        if any(self.capturing(device, Stream(handle)) for handle in _current_streams(device)):
            return False
        return self.synchronize(device.index)


def _current_streams(device: Device) -> list[int]:
    # An array may be freed while one of these is being imported. Its `cuda` appears only once that part is whole.
    torch_cuda, cupy_cuda = (getattr(sys.modules.get(name), "cuda", None) for name in ("torch", "cupy"))
    handles = []
    if torch_cuda and torch_cuda.is_initialized():
        handles.append(torch_cuda.current_stream(device.index).cuda_stream)
    if cupy_cuda:
        handles.append(cupy_cuda.get_current_stream(device.index).ptr)
    return handles
