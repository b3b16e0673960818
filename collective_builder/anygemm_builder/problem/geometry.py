"""The shape of a convolution, and where its input and weights are."""

import math
from dataclasses import dataclass, replace

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import merged, round_up
from anygemm_builder.model.tensors import dense_strides

from .border import Border
from .matrix import WORKSPACE, Matrix
from .operands import Operand
from .problem import Copy
from .workspace import Workspace


@dataclass(frozen=True)
class Axis:
    """One dimension of space: the input's size along it, and how the filter moves."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def reach(self) -> int:
        """How many elements of the input the filter spans."""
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
        """Some of its axes as a matrix. `rows` and `cols` are each an extent and a stride."""
        row_stride, col_stride = (stride if extent > 1 else 0 for extent, stride in (rows, cols))
        shape = rows[0], cols[0], row_stride, col_stride
        return Matrix(self.argument, self.dtype, *shape, batch_strides, self.alignment, self.offset)


@dataclass(frozen=True)
class Geometry:
    x: Source
    w: Source
    axes: tuple[Axis, ...]
    images: int
    groups: int
    channels: int
    """The input channels in each group."""
    filters: int
    """The output channels in each group."""
    border: Border | None = None
    """What the padding holds, if that is not zeros."""

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def pixels(self) -> int:
        """The output pixels of all the images."""
        return self.images * math.prod(axis.outputs for axis in self.axes)

    @property
    def input_bytes(self) -> int:
        return (
            self.images * math.prod(axis.size for axis in self.axes) * self.groups * self.channels * self.x.dtype.size
        )

    def with_dense_input(self, dtype: DType, channels: int, workspace: Workspace) -> tuple["Geometry", Copy]:
        """The geometry on a channels-last copy of x, padded with zeros to so many channels; and that copy."""
        extents = (self.images, *(axis.size for axis in self.axes), self.groups)
        outer, *space, group, _ = dense_strides((*extents, channels), 1)
        room = workspace.reserve(math.prod(extents) * channels * dtype.size)
        dense = Source(WORKSPACE, dtype, outer, tuple(space), group, 1, offset=room)
        return replace(self, x=dense), _copy("repack x", self.x, dense, extents, (self.channels, channels))

    def with_dense_weights(self, dtype: DType, channels: int, workspace: Workspace) -> tuple["Geometry", Copy]:
        """The geometry on a copy of w in which each filter is one line of memory; and that copy."""
        taps = [axis.taps for axis in self.axes]
        pitch = round_up(self.taps * channels, 16)
        room = workspace.reserve(self.groups * self.filters * pitch * dtype.size)
        tap_strides = dense_strides((*taps, channels), 1)[:-1]
        dense = Source(workspace.argument, dtype, pitch, tap_strides, self.filters * pitch, 1, offset=room)
        copy = _copy("repack w", self.w, dense, (self.filters, *taps, self.groups), (self.channels, channels))
        return replace(self, w=dense), copy

    def weights(self, batch_rank: int) -> Operand | None:
        """Each group's weights as a (filters, taps x channels) operand. None if a filter is not evenly strided."""
        w = self.w
        taps = [(axis.taps, [stride]) for axis, stride in zip(self.axes, w.space, strict=True)]
        runs = merged([*taps, (self.channels, [w.channel])])
        if len(runs) > 1 and self.channels:
            return None
        step = runs[0][1][0] if runs else 0
        batch_strides = [w.group if self.groups > 1 else 0] + [0] * (batch_rank - 1)
        return Operand(w.matrix((self.filters, w.outer), (self.taps * self.channels, step), *batch_strides))

    def __str__(self) -> str:
        def each(name: str) -> str:
            return "x".join(str(getattr(axis, name)) for axis in self.axes)

        unusual = [name for name in ("stride", "dilation") if any(getattr(axis, name) != 1 for axis in self.axes)]
        steps = "".join(f" {name} {each(name)}" for name in unusual)
        groups = f"{self.groups} groups of " if self.groups > 1 else ""
        channels = f"{groups}{self.channels} to {self.filters} channels"
        border = ", with a border" if self.border else ""
        return f"{self.images} of {each('size')} by {each('taps')} taps{steps}, {channels}{border}"


def _copy(purpose: str, old: Source, new: Source, extents: tuple[int, ...], channels: tuple[int, int]) -> Copy:
    """A copy whose columns are the channels. Its rows are an axis of adjacent elements, or else the longest."""
    old_strides, new_strides = ((each.outer, *each.space, each.group) for each in (old, new))
    pairs = [list(pair) for pair in zip(old_strides, new_strides, strict=True)]
    no_axis = (1, [0, 0])
    axes = merged(zip(extents, pairs, strict=True))
    adjacent = [axis for axis in axes if axis[1][0] == 1 and axis[0] >= 16 and old.channel != 1]
    rows, row_strides = chosen = max(adjacent or axes, key=lambda axis: axis[0], default=no_axis)
    batch = [axis for axis in axes if axis is not chosen] or [no_axis]

    def matrix(source: Source, side: int) -> Matrix:
        batch_strides = (strides[side] for _, strides in batch)
        return source.matrix((rows, row_strides[side]), (channels[side], source.channel), *batch_strides)

    return Copy(purpose, matrix(old, 0), matrix(new, 1), tuple(extent for extent, _ in batch))
