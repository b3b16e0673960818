"""Copies the host entries of some lists to a device in one piece, and back."""

import ctypes
from collections.abc import Sequence

import numpy as np

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.backends.protocol import HOST, Device, Stream
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.grouped.problem import Integers

from .columns import Column
from .overlap import merged


class Mirror:
    """Arrays keep their strides and alignment, and those that overlap still do."""

    def __init__(self, columns: Sequence[Column], device: Device, stream: Stream, with_contents: bool) -> None:
        self._columns, self._device, self._stream = columns, device, stream
        low, high = np.concatenate([np.stack(each.spans)[:, each.on_host & each.filled] for each in columns], 1)
        self._low, high = merged((low, high))
        rooms = (high - self._low + 31) // 16 * 16
        self._starts = np.cumsum(rooms) - rooms + self._low % 16
        self._bytes = np.empty(rooms.sum(), np.uint8)
        self._copy = transfer.allocate(TensorSpec(self._bytes.size, "uint8"), device, stream)
        if with_contents:
            base = self._bytes.ctypes.data
            for start, source, size in np.stack([self._starts, self._low, high - self._low], 1).tolist():
                ctypes.memmove(base + start, source, size)
            device.native.copy(stream.handle, self._copy.address, base, self._bytes.size)

    def _moved(self, column: Column, base: int) -> Integers:
        if not len(self._low):
            return column.addresses
        piece = np.searchsorted(self._low, column.addresses, side="right") - 1
        return np.where(
            column.on_host, column.addresses - self._low[piece] + self._starts[piece] + base, column.addresses
        )

    def addresses(self, column: Column) -> Integers:
        return self._moved(column, self._copy.address)

    def copy_back(self) -> None:
        """The elements alone: what lies between them is not ours to write."""
        base = self._bytes.ctypes.data
        self._device.native.copy(self._stream.handle, base, self._copy.address, self._bytes.size)
        for column in self._columns:
            moved, distinct = self._moved(column, base), column.identities[0]
            for group in distinct[column.on_host[distinct]].tolist():
                view = column.view(group)
                copy = _core.View(int(moved[group]), view.dtype, view.shape, view.strides, HOST)
                transfer.host_array(view)[...] = transfer.host_array(copy)
