"""`Array`: memory on any device, for data that should stay there without another array library."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import HOST, Device, Library, Stream
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.tensors import TensorSpec

from . import transfer


@dataclass
class _LastWrite:
    """The last kernel that wrote an array. The array's transposes share this record."""

    event: _core.Event | None = None
    stream: int = 0

    def wait(self) -> None:
        if event := self.event:
            event.poll(True)


class Exporter:
    """Offers a view through DLPack."""

    def __init__(self, view: _core.View) -> None:
        self._exported = view

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exported.memory

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self._exported.memory):
            raise BufferError("an anygemm.Array is shared through DLPack only as it is; for a host copy, call .numpy()")
        return self._exported.to_dlpack(max_version is not None and max_version[0] >= 1)


class Array(Exporter):
    """An array on any device. `to_device` and `from_pointer` make one, and so does an operation on such arrays."""

    def __init__(self, view: _core.View, device: Device, last_write: _LastWrite | None = None) -> None:
        shared = HOST if device.kind == "cpu" and device.reads_host_memory else view.memory
        super().__init__(_core.View(view.address, view.dtype, view.shape, view.strides, shared, owner=view))
        self.device = device
        self._view = view
        self._last_write = last_write or _LastWrite()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return BY_CODE[self._view.dtype].numpy

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return self._view.strides

    @property
    def address(self) -> int:
        """The address of the first element."""
        return self._view.address

    @property
    def T(self) -> "Array":
        """The same memory with the axes reversed."""
        view = self._view
        turned = _core.View(view.address, view.dtype, view.shape[::-1], view.strides[::-1], view.memory, owner=view)
        return Array(turned, self.device, self._last_write)

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy in host memory, once pending work on the array has ended."""
        self._last_write.wait()
        return transfer.to_numpy(self._view, self.device, Stream())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("an anygemm.Array becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> object:
        self._last_write.wait()
        return super().__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<anygemm.Array of {BY_CODE[self._view.dtype]}, shape {self.shape}, on {self.device}>"


class OwnArrays(Library):
    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return isinstance(array, Array)

    def view(self, array: Array) -> _core.View:
        return array._view

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return Array(transfer.allocate(spec, device, stream), device)

    def acquire(self, array: Array, device: Device, stream: Stream, chosen: bool) -> None:
        if array._last_write.stream != stream.handle:
            array._last_write.wait()

    def release(self, array: Array, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if device.kind == "cpu":  # the memory may be the caller's own, which they can touch at any moment
            device.native.wait(stream.handle)
        elif written:
            array._last_write.event, array._last_write.stream = _core.Event(device.native, stream.handle), stream.handle
