"""Describes a matrix to the tensor memory accelerator."""

import math
import struct

from anygemm.plugin import WORKSPACE, Field, Matrix, Slot, dtypes, rows_among, words

_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
"""The CUtensorMapDataType for each size of element. A plain copy needs to know only the size."""
_TF32 = 11
"""The type with which a load rounds f32 to tf32. The matrix units alone would truncate it."""
_SWIZZLE = {16: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_TO_128_BYTES = 2
"""What L2 fetches at a time. 256 costs up to 14% where lines are not aligned to it."""
_COORDINATE_LIMIT = 2**31 - 2**10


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
    if lines.access * size < 16 or size > 8:
        return "its lines must be contiguous, and its address and strides multiples of 16 bytes"
    strides = (lines.row_stride, *lines.batch_strides)
    if min(strides) < 0 or max(strides) * size >= 2**40 or (lines.rows > 1 and not lines.row_stride):
        return "its strides must be positive and under 2**40 bytes"
    if max(lines.rows, lines.cols, _outer_axis(lines, batch, 1)[1]) > _COORDINATE_LIMIT:
        return "its extents must be under 2**31"
    return None


def unwritable(lines: Matrix, batch: tuple[int, ...]) -> str | None:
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
    multiplied: bool = False,
) -> Field:
    """A `TmaTensor` for a `SwizzledTile` of `box`: so many lines, of so many elements."""
    size = lines.dtype.size
    swizzle = math.gcd(128, box[1] * size)
    unit, extent, steps = _outer_axis(lines, batch, slices)
    recipe = struct.pack(
        "=5Q3I3i",
        *(lines.cols, lines.rows, extent),
        *(lines.row_stride * size or 16, unit * size),
        *(swizzle // size, box[0], 1),
        _TF32 if multiplied and lines.dtype is dtypes.F32 else _UNSIGNED[size],
        _SWIZZLE[swizzle],
        _PROMOTE_TO_128_BYTES,
    )
    slot = Slot(lines.argument, lines.offset, recipe=recipe, rows_at=rows_among(lines.cols, lines.rows))
    return Field(name, f"sm90::TmaTensor<{len(batch)}>", bytes(128) + words(box[0], streamed, *steps), 128, (slot,))
