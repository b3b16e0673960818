"""Arrays in CUDA memory other than PyTorch's: CuPy's, and any with `__cuda_array_interface__`."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from anygemm import ArgumentTypeError, TensorSpec
from anygemm.plugin import (
    OWN_ARRAYS,
    Device,
    DType,
    Library,
    Shortcut,
    Stream,
    View,
    as_dtype,
    dense_strides,
    is_instance,
)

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


class Cupy(Library):
    def owns(self, array: object) -> bool:
        return is_instance(array, "cupy", "ndarray")

    def view(self, array: Any) -> View:
        return _view(
            array, array.data.ptr, as_dtype(array.dtype, "it"), array.shape, array.strides, array.device.id, True
        )

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        import cupy

        # CuPy reuses a freed block only for the stream that it was allocated on.
        if stream.handle == self.current_stream(like, device).handle:
            on_stream: Any = contextlib.nullcontext()
        elif hasattr(cupy.cuda.Stream, "from_external"):
            on_stream = cupy.cuda.Stream.from_external(_ForeignStream(stream.handle))
        else:
            on_stream = cupy.cuda.ExternalStream(stream.handle)
        with like.device, on_stream:
            return cupy.empty(spec.shape, spec.dtype.numpy)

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
        if interface.get("mask") is not None or interface["typestr"].startswith(">"):
            raise ArgumentTypeError("it is masked or byte-swapped; pass plain data")
        dtype, shape = as_dtype(interface["typestr"], "it"), interface["shape"]
        address, read_only = interface["data"]
        strides = interface.get("strides") or dense_strides(shape, dtype.size)
        return _view(array, address, dtype, shape, strides, ordinal_holding(address) if address else 0, not read_only)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return OWN_ARRAYS.empty(spec, like, device, stream)

    def current_stream(self, array: Any, device: Device) -> Stream:
        return Stream(array.__cuda_array_interface__.get("stream") or 0)
