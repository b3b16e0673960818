"""Arrays that have only `__cuda_array_interface__`."""

from typing import Any

from anygemm import TensorSpec
from anygemm.plugin import OWN_ARRAYS, Device, Library, Stream, View, dense_strides, interface_dtype
from anygemm_gpu.backend import stream_from
from anygemm_gpu.cupy_arrays import CUDA, device_view

from .driver import ordinal_holding


class CudaArrayInterface(Library):
    """The adapter for such arrays. The interface has no way to allocate, so results are `anygemm.Array`."""

    def owns(self, array: object) -> bool:
        return not hasattr(array, "__dlpack__") and hasattr(array, "__cuda_array_interface__")

    def view(self, array: Any) -> View:
        interface = array.__cuda_array_interface__
        dtype, shape = interface_dtype(interface), interface["shape"]
        address, read_only = interface["data"]
        strides = interface.get("strides") or dense_strides(shape, dtype.size)
        memory = CUDA, ordinal_holding(address) if address else 0
        return device_view(array, address, dtype, shape, strides, memory, not read_only)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return OWN_ARRAYS.empty(spec, like, device, stream)

    def current_stream(self, array: Any, device: Device) -> Stream:
        return stream_from(array.__cuda_array_interface__.get("stream") or 0)

    def names_stream(self, array: Any) -> bool:
        return array.__cuda_array_interface__.get("stream") is not None

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        if self._needs_order(array, device, stream):
            super().acquire(array, device, stream, chosen)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if written or self._needs_order(array, device, stream):
            super().release(array, device, stream, chosen, written)

    def _needs_order(self, array: Any, device: Device, stream: Stream) -> bool:
        """A stream of None says that no work is pending. Older versions have no stream, and suggest the default one."""
        if "stream" in array.__cuda_array_interface__:
            return self.names_stream(array)
        return not device.plugin.capturing(device, stream)
