"""`Packed`: a constant operand, which keeps what calls derive from it."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import HOST, Device, Library, Stream
from anygemm_builder.model.dtypes import BY_CODE, as_dtype
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .array import Array, Readers, Viewed
from .pickles import check_format

FORMAT = 1
"""The version of a pickle's state: {"format": 1, "dtype": name, "shape": (...), "data": row-major bytes}."""


@dataclass(eq=False)
class Store:
    """What a packed operand and its transpose have in common."""

    derived: dict[Hashable, _core.View] = field(default_factory=dict)
    """Device memory that has been filled from the operand, by the launches that filled it."""


class Packed(Viewed):
    """A snapshot of a constant operand, such as a layer's weight, to pass as `b`, `w` or `y`.

    `pack` makes one; do not construct it directly. The first call of each kind rearranges the values for its kernel,
    and later calls reuse that. It can be pickled. Its `device` attribute says where it is.

    Example:
        >>> packed = ag.pack(np.float32([[1, 2], [3, 4]]))
        >>> packed.T.numpy()
        array([[1., 3.],
               [2., 4.]], dtype=float32)
    """

    __module__ = "anygemm"  # the name that pickles use

    def __init__(self, view: _core.View, device: Device, store: Store | None = None) -> None:
        """The caller promises that the view's memory has been written, and will not change."""
        self.device = device
        self._view = _core.View(
            view.address, view.dtype, view.shape, view.strides, view.memory,
            writable=False, owner=view, digest=str(device).encode(),
        )  # fmt: skip
        self._store = store or Store()
        if store is None and device.kind != "cpu":  # kernels on any stream may still be reading it when it is dropped
            weakref.finalize(self._store, Readers(device).free_after, (view, self._store.derived)).atexit = False

    @property
    def T(self) -> "Packed":
        """The same snapshot with the axes reversed."""
        return Packed(self._transposed_view(), self.device, self._store)

    def numpy(self) -> np.ndarray[Any, Any]:
        """Returns a copy of the values, in host memory."""
        if self._view.memory == HOST:
            return transfer.host_array(self._view).copy(order="K")
        return transfer.to_numpy(self._view, self.device, Stream())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ArgumentError("a packed operand can only be copied to a NumPy array")
        return np.asarray(self.numpy(), dtype)

    def __copy__(self) -> "Packed":
        return self  # it cannot change

    def __deepcopy__(self, memo: object) -> "Packed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        import anygemm

        dtype = BY_CODE[self._view.dtype]
        state = {"format": FORMAT, "dtype": dtype.name, "shape": self.shape, "data": self.numpy().tobytes()}
        return anygemm.unpickle_packed, (state,)  # type: ignore[attr-defined]


def values_in(state: dict[str, Any]) -> np.ndarray[Any, Any]:
    """The array in a pickle's state."""
    check_format("operand", state, FORMAT)
    return np.frombuffer(state["data"], as_dtype(state["dtype"]).numpy).reshape(state["shape"])


class PackedOperands(Library):
    """The library of `Packed`. A packed operand has no pending work, and so no stream."""

    allocates_channels_last = True

    def __init__(self, on_host: Library) -> None:
        self._on_host = on_host

    def owns(self, array: object) -> bool:
        return isinstance(array, Packed)

    def view(self, array: Packed) -> _core.View:
        return array._view

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        if like._view.memory == HOST:
            return self._on_host.empty(spec, like, device, stream)
        return Array(transfer.allocate(spec, device, stream), device)

    def names_stream(self, array: Packed) -> bool:
        return False

    def acquire(self, array: Packed, device: Device, stream: Stream, chosen: bool) -> None:
        return

    def release(self, array: Packed, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        return
