"""CuPy's arrays."""

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from anygemm import TensorSpec
from anygemm.plugin import Device, DType, Lender, Library, Shortcut, Stream, View, as_dtype, is_instance

CUDA, ROCM = 2, 10
"""DLPack's device types."""

Memory = tuple[int, int]


def device_view(
    array: Any, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], memory: Memory, writable: bool
) -> View:
    aligned = not any(offset % dtype.size for offset in (address, *strides))
    return View(address, dtype.code, shape, strides, memory, writable=writable, native=aligned, owner=array)


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _on_stream(stream: Stream | None, device: Device) -> Any:
    """A context in which CuPy allocates for `stream`. It reuses a freed block only for that stream."""
    import cupy

    if stream is None or stream.handle == cupy.cuda.get_current_stream(device.index).ptr:
        return contextlib.nullcontext()
    if stream.handle in (0, cupy.cuda.Stream.ptds.ptr):
        return cupy.cuda.Stream.ptds if stream.handle else cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_ForeignStream(stream.handle))
    return cupy.cuda.ExternalStream(stream.handle)


class Cupy(Library):
    """The adapter for CuPy. A build of CuPy is for either CUDA or ROCm, and its arrays belong to that back end."""

    def __init__(self, memory_type: int) -> None:
        self._memory_type = memory_type

    def owns(self, array: Any) -> bool:
        if not is_instance(array, "cupy", "ndarray"):
            return False
        return self._memory_type == (ROCM if sys.modules["cupy"].cuda.runtime.is_hip else CUDA)

    def view(self, array: Any) -> View:
        dtype, memory = as_dtype(array.dtype, "it"), (self._memory_type, array.device.id)
        return device_view(array, array.data.ptr, dtype, array.shape, array.strides, memory, writable=True)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        import cupy

        with like.device, _on_stream(stream, device):
            return cupy.empty(spec.shape, spec.dtype.numpy)

    def lender(self, size: int, like: Any, device: Device, stream: Stream | None) -> Lender:
        import cupy

        def lend() -> tuple[int, object] | None:
            with cupy.cuda.Device(device.index), _on_stream(stream, device):
                if device.plugin.capturing(device, Stream(cupy.cuda.get_current_stream().ptr)):
                    return None  # its pool keeps nothing back for a graph
                memory = cupy.cuda.alloc(size)
            return memory.ptr, memory

        return lend

    def free_idle_memory(self, device: Device) -> None:
        if cupy := sys.modules.get("cupy"):
            with cupy.cuda.Device(device.index):
                cupy.get_default_memory_pool().free_all_blocks()

    def shortcut(self, like: Any, specs: Sequence[TensorSpec]) -> Shortcut:
        import cupy

        device = like.device

        def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
            with cupy.cuda.Device(device.id):
                return cupy.empty(shape, dtype)

        allocators = [partial(allocate, spec.shape, spec.dtype.numpy) for spec in specs]
        return Shortcut(allocators, lambda: cupy.cuda.get_current_stream(device.id).ptr)

    def current_stream(self, array: Any, device: Device) -> Stream:
        import cupy

        return Stream(cupy.cuda.get_current_stream(array.device.id).ptr)
