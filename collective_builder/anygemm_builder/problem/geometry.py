"""The shape of a convolution, and where its input and weights are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import merged
from anygemm_builder.model.tensors import dense_strides

from .fields import Field, Slot, words
from .matrix import WORKSPACE, Matrix
from .problem import Copy
from .tiling import divisor
from .workspace import Workspace


@dataclass(frozen=True)
class Axis:
    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def reach(self) -> int:
        """From the filter's first tap to past its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.size + sum(self.padding) - self.reach) // self.stride + 1


@dataclass(frozen=True)
class Source:
    """The input or the weights, as (image or filter, *space, group, channel). Strides are in elements."""

    argument: int
    dtype: DType
    outer: int
    space: tuple[int, ...]
    group: int
    channel: int
    alignment: int = 16
    offset: int = 0

    def matrix(self, rows: tuple[int, int], cols: tuple[int, int], *batch_strides: int) -> Matrix:
        """`rows` and `cols` are each an extent and a stride."""
        strides = (stride if extent > 1 else 0 for extent, stride in (rows, cols))
        return Matrix(
            self.argument,
            self.dtype,
            rows[0],
            cols[0],
            next(strides),
            next(strides),
            batch_strides,
            self.alignment,
            self.offset,
        )


@dataclass(frozen=True)
class Geometry:
    x: Source
    w: Source
    axes: tuple[Axis, ...]
    images: int
    groups: int
    channels: int
    """Of the input, in each group."""
    filters: int
    """In each group."""

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def pixels(self) -> int:
        """Of the output, in all the images."""
        return self.images * math.prod(axis.outputs for axis in self.axes)

    @property
    def input_bytes(self) -> int:
        return (
            self.images * math.prod(axis.size for axis in self.axes) * self.groups * self.channels * self.x.dtype.size
        )

    def weights(self, batch_rank: int) -> Matrix | None:
        """Each group's as a (filters, taps x channels) matrix, if one stride leads through those."""
        w = self.w
        along = merged(
            [*((x.taps, [s]) for x, s in zip(self.axes, w.space, strict=True)), (self.channels, [w.channel])]
        )
        if len(along) > 1 and self.channels:
            return None
        depth = (self.taps * self.channels, along[0][1][0] if along else 0)
        return w.matrix((self.filters, w.outer), depth, w.group * (self.groups > 1), *[0] * (batch_rank - 1))

    def with_dense_input(self, dtype: DType, channels: int, workspace: Workspace) -> tuple["Geometry", Copy]:
        """With x copied to channels-last order. The channels that are added are zeros."""
        extents = (self.images, *(axis.size for axis in self.axes), self.groups)
        outer, *space, group, _ = dense_strides((*extents, channels), 1)
        room = workspace.reserve(math.prod(extents) * channels * dtype.size)
        dense = Source(WORKSPACE, dtype, outer, tuple(space), group, 1, offset=room)
        return replace(self, x=dense), _copy("repack x", self.x, dense, extents, (self.channels, channels))

    def with_dense_weights(self, dtype: DType, channels: int, workspace: Workspace) -> tuple["Geometry", Copy]:
        extents, taps = (
            (self.filters, *(axis.taps for axis in self.axes), self.groups),
            [axis.taps for axis in self.axes],
        )
        pitch = -(-self.taps * channels // 16) * 16
        room = workspace.reserve(self.groups * self.filters * pitch * dtype.size)
        dense = Source(
            WORKSPACE, dtype, pitch, dense_strides((*taps, channels), 1)[:-1], self.filters * pitch, 1, offset=room
        )
        return replace(self, w=dense), _copy("repack w", self.w, dense, extents, (self.channels, channels))

    def __str__(self) -> str:
        def each(name: str) -> str:
            return "x".join(str(getattr(axis, name)) for axis in self.axes)

        unusual = "".join(
            f" {name} {each(name)}" for name in ("stride", "dilation") if set(each(name).split("x")) != {"1"}
        )
        groups = f"{self.groups} groups of " if self.groups > 1 else ""
        channels = f"{groups}{self.channels} to {self.filters} channels"
        return f"{self.images} of {each('size')} by {each('taps')} taps{unusual}, {channels}"


def _copy(purpose: str, old: Source, new: Source, extents: tuple[int, ...], channels: tuple[int, int]) -> Copy:
    """The channels are the columns, and the longest of the other axes the rows."""
    strides = zip(*((each.outer, *each.space, each.group) for each in (old, new)), strict=True)
    axes = merged(zip(extents, map(list, strides), strict=True)) or [(1, [0, 0])]
    rows, row_strides = axes.pop(max(range(len(axes)), key=lambda index: axes[index][0]))
    axes = axes or [(1, [0, 0])]
    source, destination = (
        each.matrix((rows, row_strides[i]), (channels[i], each.channel), *(axis[1][i] for axis in axes))
        for i, each in enumerate((old, new))
    )
    return Copy(purpose, source, destination, tuple(axis[0] for axis in axes))


@dataclass(frozen=True, kw_only=True)
class Windows(Matrix):
    """The input as the left operand, with a row for each output pixel; see `conv/windows.hpp`."""

    geometry: Geometry

    irregularity = "its rows are a convolution's windows"
    indirect = True

    @staticmethod
    def of(geometry: Geometry, rows: int, batch_rank: int) -> "Windows":
        x, channels = geometry.x, geometry.channels
        # A run must not cross from one tap to the next, wherever it starts.
        aligned = math.gcd(16, x.outer, *x.space, x.group * (geometry.groups > 1), channels)
        plain = x.matrix((rows, 16 + aligned), (geometry.taps * channels, 0), *[0] * batch_rank)
        described: dict[str, Any] = plain.description() | {
            "row_stride": 16 + aligned,
            "col_stride": x.channel if channels > 1 else 1,
        }
        return Windows(**described, geometry=geometry)

    @property
    def _joins_taps(self) -> bool:
        x, last = self.geometry.x, self.geometry.axes[-1]
        return last.dilation == 1 and x.space[-1] == self.geometry.channels * self.col_stride

    @property
    def run(self) -> int:
        return max(1, self.geometry.channels * (self.geometry.axes[-1].taps if self._joins_taps else 1))

    @property
    def row_words(self) -> int:
        return 2 + len(self.geometry.axes)

    def footprint(self, batch: Sequence[int]) -> int:
        return self.geometry.input_bytes

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        geometry, x = self.geometry, self.geometry.x
        data = words(0, x.outer, x.group, self.col_stride, self.rows, geometry.pixels, self._joins_taps)
        data += divisor(geometry.channels)
        for axis, pitch in zip(geometry.axes, x.space, strict=True):
            data += words(axis.size, axis.stride, axis.dilation, axis.padding[0], pitch)
            data += divisor(axis.outputs) + divisor(axis.taps)
        wide = max(geometry.pixels, self.cols, *(axis.size + sum(axis.padding) for axis in geometry.axes)) >= 2**30
        options = (self.compiled_access(widest), len(geometry.axes), str(wide).lower(), len(self.batch_strides))
        cpp_type = f"WindowOperand<{x.dtype.cpp}, {', '.join(map(str, options))}>"
        return Field(name, cpp_type, data, slots=(Slot(x.argument, x.offset),))
