"""Copies the host entries of a list to a device in one piece, and back."""

import ctypes

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import HOST, Device, Stream
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .lists import ArrayList
from .overlap import merged


class Mirror:
    """A list's copy on a device. Entries keep their strides and alignment, and those that overlap still do."""

    def __init__(self, original: ArrayList, device: Device, stream: Stream, with_contents: bool) -> None:
        self._original, self._device, self._stream = original, device, stream
        moved = original.on_host & original.filled
        low, high = merged((original.spans[0][moved], original.spans[1][moved]))
        rooms = (high - low + 31) // 16 * 16
        starts = np.cumsum(rooms) - rooms + low % 16
        self._packed = np.empty(rooms.sum(), np.uint8)
        self._copy = transfer.allocate(TensorSpec(self._packed.size, "uint8"), device, stream)
        if with_contents:
            base = self._packed.ctypes.data
            for start, source, size in np.stack([starts, low, high - low], 1).tolist():
                ctypes.memmove(base + start, source, size)
            device.native.copy(stream.handle, self._copy.address, base, self._packed.size)
        self.addresses = original.addresses.copy()
        piece = np.searchsorted(low, self.addresses[moved], side="right") - 1
        self.addresses[moved] += self._copy.address + starts[piece] - low[piece]

    def copy_back(self) -> None:
        """Writes only the elements, because the memory between them may be another array's."""
        original, base = self._original, self._packed.ctypes.data
        self._device.native.copy(self._stream.handle, base, self._copy.address, self._packed.size)
        for group in original.distinct[original.on_host[original.distinct]].tolist():
            view, address = original.entry(group), base + int(self.addresses[group]) - self._copy.address
            copy = _core.View(address, view.dtype, view.shape, view.strides, HOST)
            transfer.host_array(view)[...] = transfer.host_array(copy)
