"""CUDA streams: reading the one that a caller gives, and waiting without harm to a graph that is being captured."""

import numbers
import sys
from typing import Any

from anygemm import PlacementError
from anygemm.plugin import Device, Stream, is_instance

from .driver import bindings, checked

_LEGACY, _PER_THREAD = 1, 2


def from_handle(handle: int, source: object = None) -> Stream:
    """The legacy default stream has two handles, 0 and 1. Not every library takes the second."""
    return Stream() if handle in (0, _LEGACY) else Stream(handle, source)


def _handle_of(given: Any) -> Any:
    if hasattr(given, "__cuda_stream__"):
        return given.__cuda_stream__()[1]
    if is_instance(given, "cuda.bindings.driver", "CUstream"):
        return int(given)
    return getattr(given, "cuda_stream", getattr(given, "ptr", given))  # PyTorch's name for it, then CuPy's


def read(given: Any, device: Device) -> Stream:
    """What the caller passed as `stream=`."""
    torch = sys.modules.get("torch")
    if torch and type(given) is torch.Stream and given.device.type == "cuda":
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
        raise PlacementError(f"the work is on {device!r}, so stream must be a CUDA stream or its handle, not {given!r}")
    ordinal = getattr(given, "device_index", getattr(given, "device_id", -1))
    if ordinal not in (-1, device.index):
        raise PlacementError(f"the work is on {device!r}, but the stream is on cuda:{ordinal}")
    return from_handle(int(handle), given)


def capturing(handle: int) -> bool:
    if handle in (0, _LEGACY):  # it cannot be captured
        return False
    failed, status = bindings("driver").cuStreamIsCapturing(handle)
    return bool(failed == 0 and status != 0)  # a thread that has no context yet is capturing nothing


def _a_library_is_capturing(ordinal: int) -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and capturing(torch.cuda.current_stream(ordinal).cuda_stream):
        return True
    return cupy is not None and capturing(cupy.cuda.get_current_stream(ordinal).ptr)


def drain(ordinal: int) -> bool:
    """Waits for every stream of a device, as `cudaFree` does. It returns False instead if that would end a capture."""
    cuda = bindings("driver")
    failed, device = cuda.cuDeviceGet(ordinal)
    if failed != 0:  # the process has forked, and nothing runs in this one
        return True
    if _a_library_is_capturing(ordinal):
        return False
    checked(cuda.cuCtxPushCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device))))
    (status,) = cuda.cuCtxSynchronize()
    cuda.cuCtxPopCurrent()
    cuda.cuDevicePrimaryCtxRelease(device)
    return bool(status != cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
