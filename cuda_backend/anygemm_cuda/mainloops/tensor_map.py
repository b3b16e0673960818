"""Describes a matrix to the tensor memory accelerator."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from anygemm.plugin import (
    WORKSPACE,
    DType,
    Field,
    Matrix,
    Problem,
    Slot,
    TurnedWindows,
    Windows,
    composite,
    rows_among,
    words,
)

_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4, 16: 4}
"""The CUtensorMapDataType for each size of element. A plain copy needs to know only the size."""
_TF32 = 11
"""The type with which a load rounds f32 to tf32. The matrix units alone would truncate it."""
_SWIZZLE = {16: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_TO_128_BYTES = 2
"""What L2 fetches at a time. 256 costs up to 14% where lines are not aligned to it."""
_COORDINATE_LIMIT = 2**31 - 2**10


def _elements(size: int) -> int:
    """A map's elements have at most 8 bytes, so it counts a complex128 as two."""
    return 2 if size == 16 else 1


def _recipe(
    extents: Sequence[int],
    strides: Sequence[int],
    box: tuple[int, int],
    dtype: DType,
    rounds: bool,
    axes: Sequence[Any] = (),
) -> bytes:
    """A C++ `TensorMapRecipe` for a box of so many lines, each of so many bytes. `axes` are those of im2col."""

    def padded(values: Iterable[int], length: int) -> list[int]:
        return [*values, *[1] * length][:length]

    return struct.pack(
        "=9Q8I10i",
        *padded(extents, 5),
        *padded((each * dtype.size or 16 for each in strides), 4),
        *(box[1] // min(8, dtype.size), box[0], 1),
        *padded((1, *(axis.stride for axis in axes)), 5),
        *padded((_corners(axis)[0] for axis in axes), 3),
        *padded((_corners(axis)[1] for axis in axes), 3),
        len(axes),
        _TF32 if rounds else _UNSIGNED[dtype.size],
        _SWIZZLE[box[1]],
        _PROMOTE_TO_128_BYTES,
    )


def _outer_axis(lines: Matrix, batch: tuple[int, ...], slices: int) -> tuple[int, int, list[int]]:
    """Folds the slices and batch axes onto one axis. Returns its stride and extent, and each one's step along it."""
    strides = (lines.slice_stride, *lines.batch_strides)
    unit = math.gcd(*strides) or 16
    steps = [stride // unit for stride in strides]
    return unit, 1 + sum(step * (extent - 1) for step, extent in zip(steps, (slices, *batch), strict=True)), steps


def unreachable(lines: Matrix, batch: tuple[int, ...]) -> str | None:
    """Why TMA cannot move the rows of `lines`, if it cannot."""
    size = lines.dtype.size
    if not (lines.rows and lines.cols):
        return "it is empty"
    if lines.irregularity:
        return lines.irregularity
    if lines.access * size < 16:
        return "its lines must be contiguous, and its address and strides multiples of 16 bytes"
    if size > 8 and rows_among(lines.cols):
        return "a complex128's lines are counted in halves, so their length cannot be left open"
    strides = (lines.row_stride, *lines.batch_strides)
    if min(strides) < 0 or max(strides) * size >= 2**40 or (lines.rows > 1 and not lines.row_stride):
        return "its strides must be positive and under 2**40 bytes"
    if max(lines.rows, lines.cols * _elements(size), _outer_axis(lines, batch, 1)[1]) > _COORDINATE_LIMIT:
        return "its extents must be under 2**31"
    return None


def unwritable(lines: Matrix, batch: tuple[int, ...]) -> str | None:
    """Why TMA cannot store the rows of `lines`, or None if it can."""
    if lines.cols * lines.dtype.size % 16 and lines.argument != WORKSPACE:  # whose lines are padded
        return "its lines must be whole multiples of 16 bytes, or the bytes after each would be overwritten"
    return unreachable(lines, batch)


def tma_field(
    name: str,
    lines: Matrix,
    batch: tuple[int, ...],
    box: tuple[int, int],
    streamed: bool,
    *,
    slices: int = 1,
    rounds: bool = False,
) -> Field:
    """A `TmaTensor` for a `SwizzledTile` of `box`: so many lines, of so many elements. It `rounds` f32 to tf32."""
    size = lines.dtype.size
    unit, extent, steps = _outer_axis(lines, batch, slices)
    length = lines.cols if size <= 8 else lines.cols * _elements(size)
    block = box[0], math.gcd(128, box[1] * size)
    recipe = _recipe((length, lines.rows, extent), (lines.row_stride, unit), block, lines.dtype, rounds)
    slot = Slot(lines.argument, lines.offset, recipe=recipe, rows_at=rows_among(length, lines.rows))
    return Field(name, f"sm90::TmaTensor<{len(batch)}>", bytes(128) + words(box[0], streamed, *steps), 128, (slot,))


def _corners(axis: Any) -> tuple[int, int]:
    """The offsets of the first window from the input's first element, and of the last window from its last."""
    return -axis.padding[0], axis.padding[1] - (axis.reach - 1)


def window_block_bytes(windows: Windows) -> int:
    """How much of a stage's line is sure to lie within one tap."""
    return math.gcd(128, windows.geometry.channels * windows.dtype.size)


def turned_block_bytes(windows: Windows, rows: int) -> int:
    """The same for a stage whose lines run across so many rows of the turned windows."""
    return math.gcd(window_block_bytes(windows), rows * windows.dtype.size)


def has_turned_windows(problem: Problem) -> bool:
    return isinstance(problem.a, TurnedWindows) or isinstance(problem.b, TurnedWindows)


def unreachable_windows(windows: Windows) -> str | None:
    """Why TMA's im2col mode cannot load a convolution's windows, if it cannot."""
    geometry, x, size = windows.geometry, windows.geometry.x, windows.dtype.size
    is_dense = geometry.groups == 1 or x.group == geometry.channels
    if not (is_dense and windows.access_along(True) * size >= 16 and window_block_bytes(windows) >= 32 and size <= 8):
        return "its channels must be adjacent and aligned, and those of a group a multiple of 32 bytes"
    extents = geometry.images, *(axis.size for axis in geometry.axes)
    if not all(
        0 < stride * size < 2**40 or (extent, stride) == (1, 0)
        for extent, stride in zip(extents, (x.outer, *x.space), strict=True)
    ):
        return "its strides must be positive and under 2**40 bytes"
    if not (windows.cols and all(extents)) or windows.is_wide or geometry.groups * geometry.channels >= 2**30:
        return "its extents must lie between 1 and 2**30"
    limit = 1 << 16 // len(geometry.axes)  # the axes share 16 bits
    for axis in geometry.axes:
        if axis.stride > 8 or axis.reach > limit or not all(-limit <= 2 * each < limit for each in _corners(axis)):
            return f"the stride must be at most 8, and the padding and the filter's reach under {limit // 2}"
    return None


def im2col_field(name: str, windows: Windows, box: tuple[int, int], rounds: bool) -> Field:
    """An `Im2colTensor` that loads a `box` at a time: so many pixels, and so many bytes of each."""
    geometry, x = windows.geometry, windows.geometry.x
    axes, channels = geometry.axes[::-1], geometry.groups * geometry.channels
    extents, strides = (channels, *(axis.size for axis in axes), geometry.images), (*x.space[::-1], x.outer)
    recipe = _recipe(extents, strides, box, x.dtype, rounds, axes)
    tensor_map = Field("map", "TensorMap", bytes(128), 128, (Slot(x.argument, x.offset, recipe=recipe),))
    plain = windows.operand_field(name, True, 1)
    both = composite(name, "", [tensor_map, plain], tail=words(channels))
    return replace(both, cpp_type=f"sm90::Im2colTensor<{plain.cpp_type}>", alignment=128)
