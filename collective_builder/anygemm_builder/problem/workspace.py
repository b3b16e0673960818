"""A call's scratch memory."""

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import round_up

from .matrix import WORKSPACE, Matrix


class Workspace:
    """Hands out matrices in a call's scratch memory."""

    def __init__(self, reserved: int = 0) -> None:
        self.size = reserved

    def reserve(self, size: int) -> int:
        """The offset of so many bytes."""
        offset, self.size = self.size, self.size + round_up(size, 256)
        return offset

    def matrix(self, like: Matrix, dtype: DType, batch: tuple[int, ...], row_major: bool, slices: int = 1) -> Matrix:
        """Room for `like`, with every line aligned to 128 bytes if it is long. Broadcast batch axes stay so."""
        lines = like.lines(row_major)
        pitch = round_up(lines.cols, max(16, 128 // dtype.size) if lines.cols > 64 else 16)
        elements = lines.rows * pitch
        strides = []
        for extent, stride in zip(reversed(batch), reversed(like.batch_strides), strict=True):
            strides.append(elements if stride else 0)
            elements *= extent if stride else 1
        result = Matrix(
            WORKSPACE, dtype, lines.rows, lines.cols, pitch, 1, tuple(reversed(strides)),
            offset=self.reserve(elements * slices * dtype.size), slice_stride=elements if slices > 1 else 0,
        )  # fmt: skip
        return result.lines(row_major)
