"""Device arrays in any layout, with poison in every byte around and between their elements."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm import Device, from_pointer, to_device

from .accuracy import Array, Failure, require_equal

_GUARD_BYTES = 1024
_POISON = 0xFF
"""An element made of this byte is a NaN in every float type."""


@dataclass(frozen=True)
class Layout:
    column_major: bool = False
    multiple: int = 16
    extra: int = 0
    """A line is padded to a multiple of `multiple` elements, and then by `extra` more."""
    offset: int = 0
    """How many elements the array starts past an aligned address."""
    step: int = 1
    """The distance between the elements of a line."""
    reversed: bool = False
    """Whether the lines run backwards through memory."""

    def __repr__(self) -> str:
        unusual = (f"{name}={value}" for name, value in vars(self).items() if value != getattr(Layout, name))
        return f"Layout({', '.join(unusual)})"


ROWS, COLUMNS, DENSE = Layout(), Layout(column_major=True), Layout(multiple=1)
ODD = Layout(multiple=2, extra=1, offset=1, reversed=True)
EACH_ORDER = [(a, b, ROWS) for a in (ROWS, COLUMNS) for b in (ROWS, COLUMNS)]


class Guarded:
    def __init__(self, values: Array, layout: Layout, device: Device, poisoned: bool = False) -> None:
        """Copies `values` to the device. If `poisoned`, it only makes room for them."""
        turned = layout.column_major and values.ndim >= 2
        *outer, length = values.swapaxes(-1, -2).shape if turned else values.shape
        pitch = -(-length * layout.step // layout.multiple) * layout.multiple + layout.extra
        start = _GUARD_BYTES + layout.offset * values.itemsize
        size = math.prod(outer) * pitch * values.itemsize
        self._bytes = np.full(start + size + _GUARD_BYTES, _POISON, np.uint8)

        view = self._bytes[start : start + size].view(values.dtype).reshape(*outer, pitch)
        view = view[..., : length * layout.step : layout.step]
        view = view[..., ::-1, :] if layout.reversed and outer else view
        self._view = view.swapaxes(-1, -2) if turned else view
        if not poisoned:
            self._view[...] = values

        self._storage = to_device(self._bytes, device)
        address = self._storage.address + (self._view.ctypes.data - self._bytes.ctypes.data if size else 0)
        self.array = from_pointer(
            address, values.shape, values.dtype, byte_strides=self._view.strides, device=device, owner=self._storage
        )

    def read(self, what: str) -> Array:
        """Returns the elements as they are now, after checking that no byte outside them has changed."""
        self.array.numpy()  # waits for the kernel
        self._bytes[...] = self._storage.numpy()
        values = self._view.copy()
        self._view[..., None].view(np.uint8)[...] = _POISON  # every byte of every element
        if (damaged := np.flatnonzero(self._bytes != _POISON)).size:
            first = self._view.ctypes.data - self._bytes.ctypes.data
            *_, pitch, step = (0, *self._view.strides)
            by_rows = self._view.ndim == 2 and pitch > step == values.itemsize
            raise Failure(
                f"{what}: {damaged.size} bytes outside the result were written, from {damaged[0] - first} bytes on",
                np.stack(np.divmod((damaged - first) // step, pitch // step), 1) if by_rows else None,
            )
        return values

    def require(self, expected: Any, what: str) -> None:
        require_equal(self.read(what), expected, what)
