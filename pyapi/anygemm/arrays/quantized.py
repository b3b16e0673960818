"""A quantised array as a call sees it: one array of bytes, in some library, and a description of them."""

import json
from functools import lru_cache
from typing import Any, Self

from anygemm import _core
from anygemm.backends.protocol import HOST, Device, Stream
from anygemm_builder.model.dtypes import U8
from anygemm_builder.model.quantized import QuantizedSpec, Storage
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .libraries import NUMPY, library_of


@lru_cache(maxsize=1024)
def description_of(storage: Storage, turned: bool) -> str:
    """All but the bytes of a quantised array, as text."""
    return json.dumps([QuantizedSpec(storage.encoding, storage.shape, turned).to_plain(), storage.in_panels])


@lru_cache(maxsize=1024)
def described(description: str) -> tuple[Storage, bool]:
    """The inverse of `description_of`: the storage, and whether the array is transposed."""
    plain, in_panels = json.loads(description)
    spec = QuantizedSpec.from_plain(plain)
    return Storage(spec.encoding, spec.shape, in_panels), spec.turned


class QuantizedArray:
    """The part of `Quantized` that the path of a call needs. The library of its bytes orders streams for it."""

    def __init__(self, memory: Any, view: _core.View, storage: Storage, turned: bool, device: Any) -> None:
        """`memory` is the array of bytes, and `view` is its view. A plan's stand-in has None for `device`."""
        self.device: Device = device
        self._memory, self._storage, self._turned = memory, storage, turned
        self._description = description_of(storage, turned)
        self._transposed: Self | None = None
        # It has two axes, as the dispatcher shares plans between values of M only beside a matrix.
        self._view = _core.View(
            view.address, U8.code, (1, storage.nbytes), (0, 1), view.memory,
            writable=False, owner=view, digest=f"{self._description}{id(type(memory))}".encode(),
        )  # fmt: skip

    @classmethod
    def _over(cls, memory: Any, view: _core.View, storage: Storage, turned: bool, device: Device) -> Self:
        """Makes an instance over bytes that are laid out already. They must never change."""
        array = object.__new__(cls)
        QuantizedArray.__init__(array, memory, view, storage, turned, device)
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix or the stack, counted in values and not in bytes."""
        shape = self._storage.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._turned else shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._storage.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the array takes, with its scales and its padding."""
        return self._storage.nbytes

    @property
    def T(self) -> Self:
        """The same memory with the last two axes swapped. In a stack, each matrix is transposed."""
        if self._transposed is None:  # it does not refer back, so the memory is freed without the cycle collector
            self._transposed = self._over(self._memory, self._view, self._storage, not self._turned, self.device)
        return self._transposed

    @property
    def mT(self) -> Self:
        """The same as `T`."""
        return self.T

    def __repr__(self) -> str:
        return f"<anygemm.Quantized of {self._storage.encoding}, shape {self.shape}, on {self.device}>"


def memory_of(argument: Any) -> Any:
    """The array that holds an argument's bytes. That is the argument itself, unless it is quantised."""
    return argument._memory if isinstance(argument, QuantizedArray) else argument


def copied_beside(like: Any, contents: transfer.NumpyArray, device: Device) -> tuple[Any, _core.View]:
    """Copies bytes to a new array in the same library and memory as `like`. Returns that array and its view."""
    library = library_of(like)
    if library is NUMPY:
        return contents, NUMPY.view(contents)
    stream = Stream() if library.view(like).memory == HOST else library.current_stream(like, device)
    array = library.empty(TensorSpec(contents.shape, U8), like, device, stream)
    view = library_of(array).view(array)
    if view.memory == HOST:
        transfer.host_array(view)[...] = contents
    else:
        device.native.copy(stream.handle, view.address, contents.ctypes.data, len(contents))
    array = library.deliver(array, like)
    return array, library_of(array).view(array)
