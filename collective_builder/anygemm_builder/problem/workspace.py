"""The device memory that a call needs beside its arrays."""

from functools import cached_property

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import round_up

from .matrix import KEPT, WORKSPACE, Matrix


class Workspace:
    """Hands out room in a call's scratch memory, and collects the constant tables that its launches read."""

    def __init__(self, reserved: int = 0, argument: int = WORKSPACE) -> None:
        self.size, self.argument = reserved, argument
        self.tables = bytearray()

    @cached_property
    def kept(self) -> "Workspace":
        """The room for what is derived from a constant B alone. It outlives the call."""
        return Workspace(argument=KEPT)

    def reserve(self, size: int) -> int:
        """Sets so many bytes of scratch memory aside, and returns their offset."""
        offset = self.size
        self.size += round_up(size, 256)
        return offset

    def table(self, contents: bytes) -> int:
        """Adds a table, and returns its offset among the tables."""
        offset = len(self.tables)
        self.tables += contents.ljust(round_up(len(contents), 16), b"\0")
        return offset

    def matrix(
        self, like: Matrix, dtype: DType, batch: tuple[int, ...], row_major: bool, slices: int = 1, pitch: int = 0
    ) -> Matrix:
        """Reserves room for matrices of `like`'s shape. A batch axis that `like` broadcasts stays broadcast.

        Unless `pitch` is given, lines are padded to 16 elements, and long ones to 128 bytes.
        """
        lines = like.lines(row_major)
        pitch = pitch or round_up(lines.cols, max(16, 128 // dtype.size) if lines.cols > 64 else 16)
        elements = lines.rows * pitch
        strides = []
        for extent, stride in zip(reversed(batch), reversed(like.batch_strides), strict=True):
            strides.append(elements if stride else 0)
            elements *= extent if stride else 1
        result = Matrix(
            self.argument, dtype, lines.rows, lines.cols, pitch, 1, tuple(reversed(strides)),
            offset=self.reserve(elements * slices * dtype.size), slice_stride=elements if slices > 1 else 0,
        )  # fmt: skip
        return result.lines(row_major)
