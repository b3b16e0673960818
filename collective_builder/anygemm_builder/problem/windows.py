"""A convolution's input as an operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from anygemm_builder.model.dtypes import DType

from .border import FILL, Border
from .fields import Field, Slot, composite, instance, words
from .geometry import Geometry
from .matrix import Matrix
from .operands import Operand
from .tiling import divisor


@dataclass(frozen=True)
class Windows(Operand):
    """A row is the window of one output pixel; see `operands/windows.hpp`. The matrix is never built.

    So `matrix` has x's address, but its strides tell only how the runs of a window are aligned.
    """

    geometry: Geometry

    header = "operands/windows.hpp"
    indirect = True
    irregularity = "its rows are a convolution's windows"

    @staticmethod
    def of(geometry: Geometry, rows: int, batch_rank: int) -> "Windows":
        x, channels = geometry.x, geometry.channels
        # An aligned run must not cross from one tap to the next, so the number of channels counts too.
        aligned = math.gcd(32, x.outer, *x.space, x.group if geometry.groups > 1 else 0, channels)
        shape = rows, geometry.taps * channels, aligned, x.channel if channels > 1 else 1
        return Windows(Matrix(x.argument, x.dtype, *shape, (0,) * batch_rank, x.alignment, x.offset), geometry)

    @property
    def _joins_taps(self) -> bool:
        """Whether the taps along the last axis follow on from each other in memory."""
        x, last = self.geometry.x, self.geometry.axes[-1]
        return last.dilation == 1 and x.space[-1] == self.geometry.channels * self.matrix.col_stride

    @property
    def run(self) -> int:
        return max(1, self.geometry.channels * (self.geometry.axes[-1].taps if self._joins_taps else 1))

    @property
    def row_words(self) -> int:
        return 2 + len(self.geometry.axes)

    @property
    def is_wide(self) -> bool:
        """Whether its coordinates need 64 bits."""
        geometry = self.geometry
        return max(geometry.pixels, self.cols, *(axis.size + sum(axis.padding) for axis in geometry.axes)) >= 2**30

    def footprint(self, batch: Sequence[int]) -> int:
        return self.geometry.input_bytes

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        geometry, x, matrix = self.geometry, self.geometry.x, self.matrix
        data = words(0, x.outer, x.group, matrix.col_stride, self.rows, geometry.pixels, self._joins_taps)
        data += divisor(geometry.channels)
        for axis, pitch in zip(geometry.axes, x.space, strict=True):
            data += words(axis.size, axis.stride, axis.dilation, axis.padding[0], pitch)
            data += divisor(axis.outputs) + divisor(axis.taps)
        options = matrix.compiled_access(widest), len(geometry.axes), self.is_wide, len(matrix.batch_strides)
        return Field(name, instance("WindowOperand", x.dtype.cpp, *options), data, slots=(Slot(x.argument, x.offset),))


@dataclass(frozen=True)
class BorderedWindows(Windows):
    """Windows whose padding is a `Border`; see `operands/bordered_windows.hpp`. They have no adjacent elements."""

    header = "operands/bordered_windows.hpp"

    @staticmethod
    def around(windows: Windows, accumulator: DType) -> "BorderedWindows":
        """A fill value need not fit the image's type, so with one the elements are converted as they are loaded."""
        is_filled = cast(Border, windows.geometry.border).boundary == FILL
        matrix = replace(windows.matrix, dtype=accumulator if is_filled else windows.dtype, row_stride=0, col_stride=0)
        return BorderedWindows(matrix, windows.geometry)

    @property
    def run(self) -> int:
        return 1

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        plain = Windows.of(self.geometry, self.rows, len(self.matrix.batch_strides)).operand_field(name, along_k, 1)
        border = cast(Border, self.geometry.border).field(self.dtype)
        return composite(name, "BorderedWindows", [plain], self.dtype.cpp, tail=border.data)


@dataclass(frozen=True)
class TurnedWindows(Operand):
    """The transpose of some windows: a row is one channel of one tap, and K counts the pixels.

    Only a copy engine that walks through the pixels by itself can load it, so it has no field of its own.
    """

    windows: Windows

    irregularity = "its columns are a convolution's windows"

    @property
    def row_major(self) -> bool:
        return False

    def footprint(self, batch: Sequence[int]) -> int:
        return self.windows.footprint(batch)
