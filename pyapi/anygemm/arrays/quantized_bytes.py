"""Converts between the parts of a quantised array, as NumPy holds them, and the bytes that kernels read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.quantized import INT4, PANEL, Storage

from .transfer import NumpyArray

_GLOBAL_SCALE_AT = 64


@dataclass
class Parts:
    """The arrays that make up a quantised array. Each starts with the stack's axes, or broadcasts to them."""

    codes: NumpyArray
    """(..., rows, cols), a byte for each. Signed ones are in two's complement, in the lowest bits."""
    planes: list[NumpyArray | None]
    """The scales, zeros and offsets, (..., blocks down, blocks across), in the types that the encoding names."""
    table: NumpyArray | None = None
    global_scale: NumpyArray | None = None
    order: NumpyArray | None = None
    """(..., cols): the columns, block by block."""


class _Views:
    """The sections of some bytes as arrays that can be read and written. The stack has one axis."""

    def __init__(self, raw: NumpyArray, storage: Storage) -> None:
        self.storage, self.count = storage, math.prod(storage.shape[:-2])
        self._matrices = raw.reshape(self.count, storage.sections.end)
        self.panel = PANEL if storage.in_panels else 1

    def section(self, start: int, dtype: Any, *shape: int) -> NumpyArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        section: NumpyArray = self._matrices[:, start : start + size].view(dtype)
        return section.reshape(self.count, *shape)

    def words(self) -> NumpyArray:
        """(matrix, panel, row in the panel, word)"""
        storage = self.storage
        shape = storage.padded_rows // self.panel, storage.words, self.panel
        return self.section(storage.sections.codes, np.uint32, *shape).swapaxes(2, 3)

    def plane(self, index: int, dtype: DType) -> NumpyArray:
        """(matrix, panel, row in the panel, block). Without panels, all the rows count as one."""
        storage = self.storage
        panels, height = (storage.padded_rows // PANEL, PANEL) if storage.in_panels else (1, storage.padded_rows)
        return self.section(storage.sections[1 + index], dtype.numpy, panels, storage.blocks, height).swapaxes(2, 3)

    def nibbles(self) -> list[tuple[int, int]]:
        """For each byte of a word, which of the word's eight codes is in its low half, and which in its high half."""
        return [(0, 4), (1, 5), (2, 6), (3, 7)] if self.storage.in_panels else [(0, 2), (4, 6), (1, 3), (5, 7)]


def _padded(array: NumpyArray, storage: Storage, cols: int) -> NumpyArray:
    """The stack's matrices along one axis, with zeros added up to the padded rows and `cols`."""
    padded = np.zeros((*storage.shape[:-2], storage.padded_rows, cols), array.dtype)
    padded[..., : array.shape[-2], : array.shape[-1]] = array
    return padded.reshape(math.prod(storage.shape[:-2]), storage.padded_rows, cols)


def to_bytes(parts: Parts, storage: Storage) -> NumpyArray:
    """Lays the parts out as `storage` says."""
    room = np.zeros(storage.nbytes + 64, np.uint8)
    raw = room[-room.ctypes.data % 64 :][: storage.nbytes]  # a CPU reads it a cache line at a time
    views, encoding, batch = _Views(raw, storage), storage.encoding, storage.shape[:-2]
    if parts.table is not None:
        views.section(0, np.float32, 16)[...] = parts.table
    if parts.global_scale is not None:
        views.section(_GLOBAL_SCALE_AT, np.float32)[...] = np.broadcast_to(parts.global_scale, batch).reshape(-1)

    codes = parts.codes
    if parts.order is not None:
        order = np.broadcast_to(parts.order, (*batch, storage.cols))
        codes = np.take_along_axis(codes, order[..., None, :], -1)
        for start, indices in ((storage.sections.places, np.argsort(order)), (storage.sections.order, order)):
            views.section(start, np.uint32, storage.cols)[...] = indices.reshape(views.count, storage.cols)
    codes = _padded(codes, storage, storage.padded_cols)
    if encoding.element.bits == 4:
        eights, packed = codes.reshape(-1, 8), np.empty((codes.size // 8, 4), np.uint8)
        for byte, (low, high) in enumerate(views.nibbles()):
            packed[:, byte] = eights[:, low] | eights[:, high] << 4
        codes = packed ^ 0x88 if encoding.element is INT4 else packed
    views.words()[...] = codes.reshape(-1).view(np.uint32).reshape(views.words().shape)

    block_of_row = np.arange(storage.rows) // encoding.block[0]
    for index, (plane, dtype) in enumerate(zip(parts.planes, encoding.planes, strict=True)):
        if plane is not None and dtype:
            stored = views.plane(index, dtype)
            stored[...] = _padded(plane[..., block_of_row, :], storage, storage.blocks).reshape(stored.shape)
    return raw


def from_bytes(raw: NumpyArray, storage: Storage) -> Parts:
    """The inverse of `to_bytes`."""
    views, encoding, batch = _Views(raw, storage), storage.encoding, storage.shape[:-2]
    codes = np.ascontiguousarray(views.words()).reshape(-1).view(np.uint8)
    if encoding.element.bits == 4:
        packed = codes.reshape(-1, 4) ^ (0x88 if encoding.element is INT4 else 0)
        codes = np.empty((len(packed), 8), np.uint8)
        for byte, (low, high) in enumerate(views.nibbles()):
            codes[:, low], codes[:, high] = packed[:, byte] & 15, packed[:, byte] >> 4
    codes = codes.reshape(*batch, storage.padded_rows, storage.padded_cols)[..., : storage.rows, : storage.cols]

    def plane(index: int, dtype: DType) -> NumpyArray:
        by_rows = views.plane(index, dtype).reshape(*batch, storage.padded_rows, storage.blocks)
        return by_rows[..., : storage.rows : encoding.block[0], :]

    parts = Parts(codes, [plane(index, dtype) if dtype else None for index, dtype in enumerate(encoding.planes)])
    if encoding.element.cpp == "kTable":
        parts.table = views.section(0, np.float32, 16)[0] if views.count else np.zeros(16, np.float32)
    if encoding.has_global_scale:
        parts.global_scale = views.section(_GLOBAL_SCALE_AT, np.float32).reshape(batch)
    if encoding.reordered:
        starts = storage.sections.places, storage.sections.order
        places, parts.order = (
            views.section(at, np.uint32, storage.cols).reshape(*batch, storage.cols) for at in starts
        )
        parts.codes = np.take_along_axis(codes, places[..., None, :], -1)
    return parts


def has_finite_scales(raw: NumpyArray, storage: Storage) -> bool:
    return bool(np.isfinite(_Views(raw, storage).plane(0, storage.encoding.scale)).all())


def typical_bytes(storage: Storage) -> NumpyArray:
    """Random codes with scales of one, for timing a kernel."""
    codes = np.random.default_rng(0).integers(0, 16 if storage.encoding.element.bits == 4 else 120, storage.shape, "u1")
    planes = [np.ones((storage.rows, storage.blocks), each.numpy) if each else None for each in storage.encoding.planes]
    order = np.random.default_rng(1).permutation(storage.cols) if storage.encoding.reordered else None
    return to_bytes(Parts(codes, planes, np.arange(16, dtype=np.float32), np.ones(()), order), storage)
