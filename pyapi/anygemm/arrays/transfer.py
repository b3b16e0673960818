"""Copies between host memory of any layout and dense device memory."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import Device, Stream
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import BackendError, OutOfMemoryError
from anygemm_builder.model.tensors import TensorSpec

from . import inflight
from .torch_tensors import TORCH

NumpyArray = np.ndarray[Any, Any]
T = TypeVar("T")


def spec_of(view: _core.View) -> TensorSpec:
    return TensorSpec(view.shape, BY_CODE[view.dtype], byte_strides=view.strides)


def _slowest_first(view: _core.View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def dense_spec(view: _core.View) -> TensorSpec:
    """The view's layout without gaps. Its axes keep their order in memory, and broadcast ones stay so."""
    dtype = BY_CODE[view.dtype]
    strides, stride = [0] * len(view.shape), dtype.size
    for axis in reversed(_slowest_first(view)):
        if view.strides[axis]:
            strides[axis], stride = stride, stride * view.shape[axis]
    return TensorSpec(view.shape, dtype, byte_strides=strides)


def span_bytes(spec: TensorSpec) -> int:
    """The bytes from the lowest element to the end of the highest."""
    reach = sum(abs(stride) * (extent - 1) for extent, stride in zip(spec.shape, spec.byte_strides, strict=True))
    return reach + spec.dtype.size if math.prod(spec.shape) else 0


def bytes_below(spec: TensorSpec) -> int:
    """The bytes from the lowest element to the first, which differ if a stride is negative."""
    return sum(
        -stride * (extent - 1) for extent, stride in zip(spec.shape, spec.byte_strides, strict=True) if stride < 0
    )


def with_room(device: Device, allocating: Callable[[], T]) -> T:
    """Calls a function. If the device is full, it frees the memory that lies idle and calls it once more."""
    try:
        return allocating()
    except OutOfMemoryError:
        for library in (TORCH, *device.plugin.libraries):
            library.free_idle_memory(device)
        return allocating()


def allocate(spec: TensorSpec, device: Device, stream: Stream) -> _core.View:
    """Allocates device memory for an array of this layout, to be used on `stream`."""
    if device.plugin.capturing(device, stream):  # the graph would allocate it again in each replay
        raise BackendError(
            "while a graph is captured, anygemm can neither allocate an anygemm.Array nor copy from the host; "
            "pass out=, move host arrays to the device first, and give lists to plan.bind"
        )
    size = span_bytes(spec)
    inflight.collect()
    try:
        buffer = with_room(device, partial(_core.Buffer, device.native, min(size, 2**63), stream.handle))
    except OutOfMemoryError:
        raise OutOfMemoryError(
            f"{device!r} has no room for {size} bytes, for shape {spec.shape} of {spec.dtype}"
        ) from None
    return _core.View(buffer.address, spec.dtype.code, spec.shape, spec.byte_strides, device.memory, owner=buffer)


def host_bytes(view: _core.View) -> NumpyArray:
    """A NumPy array over a view of host memory. Its elements may be raw bytes; `host_array` gives them a type."""
    if isinstance(view.owner, np.ndarray):
        return view.owner
    interface = {
        "version": 3,
        "data": (view.address or 1, not view.writable),
        "typestr": f"|V{BY_CODE[view.dtype].size}",
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, view=view))


def host_array(view: _core.View) -> NumpyArray:
    """A NumPy array over a view of host memory, with the view's type. Nothing is copied."""
    array = host_bytes(view)
    return array if array is view.owner else array.view(BY_CODE[view.dtype].numpy)


def _in_memory_order(view: _core.View) -> NumpyArray:
    """The view as a NumPy array with its slowest axis first, and each broadcast axis cut to one element."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in view.strides)
    return host_bytes(view)[(*distinct, ...)].transpose(_slowest_first(view))


def dense_copy(view: _core.View) -> NumpyArray:
    """A copy of host memory, laid out as `dense_spec` says, and aligned to a cache line."""
    spec = dense_spec(view)
    raw = np.empty(span_bytes(spec) + 64, np.uint8)
    copy: NumpyArray = np.ndarray(spec.shape, spec.dtype.numpy, raw, -raw.ctypes.data % 64, spec.byte_strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in spec.byte_strides)
    copy[distinct] = host_array(view)[distinct]
    return copy


def upload(view: _core.View, device: Device, stream: Stream) -> _core.View:
    """A copy on the device, laid out as `dense_spec` says."""
    copy = allocate(dense_spec(view), device, stream)
    source = _in_memory_order(view)
    dense = np.ascontiguousarray(source, source.dtype.newbyteorder("="))
    device.native.copy(stream.handle, copy.address, dense.ctypes.data, dense.nbytes)
    return copy


class Staged:
    """A host array's stand-in on a device for the length of one call, laid out as `dense_spec` says."""

    def __init__(self, view: _core.View, device: Device, stream: Stream, with_contents: bool) -> None:
        self._view, self._device, self._stream = view, device, stream
        self.copy = upload(view, device, stream) if with_contents else allocate(dense_spec(view), device, stream)

    def copy_back(self) -> None:
        destination = _in_memory_order(self._view)
        direct = destination.flags.c_contiguous and destination.dtype.isnative
        dense = destination if direct else np.empty(destination.shape, destination.dtype.newbyteorder("="))
        self._device.native.copy(self._stream.handle, dense.ctypes.data, self.copy.address, dense.nbytes)
        if not direct:
            destination[...] = dense


def to_numpy(view: _core.View, device: Device, stream: Stream) -> NumpyArray:
    """Copies device memory of any layout to the host. The gaps between its elements are transferred too."""
    spec = spec_of(view)
    below = bytes_below(spec)
    raw = np.empty(span_bytes(spec), np.uint8)
    device.native.copy(stream.handle, raw.ctypes.data, view.address - below, raw.nbytes)
    array: NumpyArray = np.ndarray(spec.shape, spec.dtype.numpy, raw, below, spec.byte_strides)
    return array if raw.nbytes == spec.nbytes and not below else array.copy()
