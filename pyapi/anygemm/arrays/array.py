"""`Array`: memory on any device, for data that should stay there without another array library."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import HOST, PER_THREAD_STREAM, Device, Library, Stream
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.tensors import TensorSpec

from . import inflight, transfer


@dataclass(eq=False)
class _Shared:
    """What an array, its transposes and the libraries that it was exported to have in common."""

    event: _core.Event | None = None
    """Follows the last kernel that wrote the array."""
    stream: int = 0
    exported: bool = False

    def wait(self) -> None:
        if event := self.event:
            event.poll(True)


@dataclass(frozen=True)
class Readers:
    """Stands for other libraries' pending work on exported memory, which may be on any stream of the device."""

    device: Device

    def poll(self, block: bool) -> bool:
        return self.device.plugin.drain(self.device)

    def free_after(self, memory: object) -> None:
        """Keeps `memory` alive until that work has ended."""
        if not self.poll(True):
            inflight.hold(self, memory)


class Exporter:
    """Offers a view through DLPack."""

    def __init__(self, view: _core.View) -> None:
        self._exported = view

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exported.memory

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        return self._exported.to_dlpack(_is_versioned(max_version))


def _is_versioned(max_version: tuple[int, int] | None) -> bool:
    return max_version is not None and max_version[0] >= 1


class Viewed:
    """The base of `Array` and `Packed`: a view of memory, and the device that uses it."""

    device: Device
    _view: _core.View

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._view.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements, as NumPy names it."""
        return BY_CODE[self._view.dtype].numpy

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes, as in NumPy. It leaves out the rearranged copies that a `Packed` keeps."""
        return transfer.spec_of(self._view).nbytes

    def _transposed_view(self) -> _core.View:
        view = self._view
        return _core.View(view.address, view.dtype, view.shape[::-1], view.strides[::-1], view.memory, owner=view)

    def __repr__(self) -> str:
        return f"<anygemm.{type(self).__name__} of {BY_CODE[self._view.dtype]}, shape {self.shape}, on {self.device}>"


class Array(Viewed):
    """An array on any device, for keeping data there without another array library.

    `to_device` and `from_pointer` make one, and an operation on such arrays returns one. Do not construct it directly.
    It has no arithmetic and no indexing: pass it to anygemm, copy it to the host with `numpy`, or hand it to another
    library through DLPack. Its `device` attribute says where it is.

    Example:
        >>> x = ag.to_device(np.float32([[1, 2], [3, 4]]), "cpu")
        >>> x.shape, x.dtype
        ((2, 2), dtype('float32'))
        >>> x.T.numpy()
        array([[1., 3.],
               [2., 4.]], dtype=float32)
    """

    __module__ = "anygemm"  # the name that signatures show

    def __init__(self, view: _core.View, device: Device, last_write: _Shared | None = None) -> None:
        self.device = device
        self._view = view
        self._shared = last_write or _Shared()

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The distance in bytes between neighbouring elements, along each axis."""
        return self._view.strides

    @property
    def address(self) -> int:
        """The address of the first element."""
        return self._view.address

    @property
    def T(self) -> "Array":
        """The same memory with the axes reversed."""
        return Array(self._transposed_view(), self.device, self._shared)

    def numpy(self) -> np.ndarray[Any, Any]:
        """Returns a copy in host memory. It first waits for any kernel that is writing the array."""
        self._shared.wait()
        return transfer.to_numpy(self._view, self.device, Stream())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("an anygemm.Array becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST if self.device.kind == "cpu" and self.device.reads_host_memory else self._view.memory

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        own = self.__dlpack_device__()
        wanted = own if dl_device is None else tuple(dl_device)
        if wanted not in (own, HOST):
            raise BufferError(f"an anygemm.Array on {self.device} can go to the host, but not to {wanted}")
        if wanted != own and copy is False:
            raise BufferError(f"an anygemm.Array on {self.device} reaches the host only by a copy")
        if wanted == own and not copy:
            return self._share().to_dlpack(_is_versioned(max_version))
        host = self.numpy()
        view = _core.View(host.ctypes.data, self._view.dtype, host.shape, host.strides, HOST, owner=host)
        if wanted != HOST:  # a back end copies only between the host and its device
            view = Array(transfer.upload(view, self.device, Stream()), self.device)._share()
        return view.to_dlpack(_is_versioned(max_version), copied=True)

    def _share(self) -> _core.View:
        """A view for another library. The memory now outlives that library's work on it."""
        shared = self._shared
        shared.wait()
        if not shared.exported:
            shared.exported = True
            weakref.finalize(shared, Readers(self.device).free_after, self._view).atexit = False
        view = self._view
        return _core.View(view.address, view.dtype, view.shape, view.strides, self.__dlpack_device__(), owner=shared)


class OwnArrays(Library):
    """The library of `Array`."""

    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return isinstance(array, Array)

    def view(self, array: Array) -> _core.View:
        return array._view

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return Array(transfer.allocate(spec, device, stream), device)

    def names_stream(self, array: Array) -> bool:
        return False

    def acquire(self, array: Array, device: Device, stream: Stream, chosen: bool) -> None:
        if array._shared.stream != stream.handle or stream.handle == PER_THREAD_STREAM:
            array._shared.wait()

    def release(self, array: Array, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if device.kind == "cpu":  # the memory may be the caller's own, which they can touch at any moment
            device.native.wait(stream.handle)
        elif written:
            array._shared.event, array._shared.stream = _core.Event(device.native, stream.handle), stream.handle
