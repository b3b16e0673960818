"""Arrays in CUDA memory other than PyTorch's: CuPy's, and any with `__cuda_array_interface__`."""

import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from anygemm import TensorSpec
from anygemm.plugin import (
    OWN_ARRAYS,
    Device,
    DType,
    Lender,
    Library,
    Shortcut,
    Stream,
    View,
    as_dtype,
    dense_strides,
    interface_dtype,
    is_instance,
)

from . import streams
from .driver import ordinal_holding

CUDA = 2
"""DLPack's device type."""


def _view(
    array: Any, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], ordinal: int, writable: bool
) -> View:
    aligned = not any(offset % dtype.size for offset in (address, *strides))
    return View(address, dtype.code, shape, strides, (CUDA, ordinal), writable=writable, native=aligned, owner=array)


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
    def owns(self, array: object) -> bool:
        return is_instance(array, "cupy", "ndarray")

    def view(self, array: Any) -> View:
        return _view(
            array, array.data.ptr, as_dtype(array.dtype, "it"), array.shape, array.strides, array.device.id, True
        )

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        import cupy

        with like.device, _on_stream(stream, device):
            return cupy.empty(spec.shape, spec.dtype.numpy)

    def lender(self, size: int, like: Any, device: Device, stream: Stream | None) -> Lender:
        import cupy

        def lend() -> tuple[int, object] | None:
            with cupy.cuda.Device(device.index), _on_stream(stream, device):
                if streams.capturing(cupy.cuda.get_current_stream().ptr):  # its pool keeps nothing back for a graph
                    return None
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


class CudaArrayInterface(Library):
    """Nothing says how to make more of such arrays, so results are `anygemm.Array`."""

    def owns(self, array: object) -> bool:
        return not hasattr(array, "__dlpack__") and hasattr(array, "__cuda_array_interface__")

    def view(self, array: Any) -> View:
        interface = array.__cuda_array_interface__
        dtype, shape = interface_dtype(interface), interface["shape"]
        address, read_only = interface["data"]
        strides = interface.get("strides") or dense_strides(shape, dtype.size)
        return _view(array, address, dtype, shape, strides, ordinal_holding(address) if address else 0, not read_only)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return OWN_ARRAYS.empty(spec, like, device, stream)

    def current_stream(self, array: Any, device: Device) -> Stream:
        return streams.from_handle(array.__cuda_array_interface__.get("stream") or 0)

    def names_stream(self, array: Any) -> bool:
        return array.__cuda_array_interface__.get("stream") is not None

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        if self._needs_order(array, stream):
            super().acquire(array, device, stream, chosen)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if written or self._needs_order(array, stream):
            super().release(array, device, stream, chosen, written)

    def _needs_order(self, array: Any, stream: Stream) -> bool:
        """A stream of None says that no work is pending. Older versions have no stream, and suggest the default one."""
        if "stream" in array.__cuda_array_interface__:
            return self.names_stream(array)
        return not streams.capturing(stream.handle)
