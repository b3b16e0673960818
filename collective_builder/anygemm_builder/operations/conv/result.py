"""The result of a convolution, and the ways in which a kernel may see it as a batch of matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from anygemm_builder.epilogue.evaluation import checked_axis
from anygemm_builder.epilogue.graph import GraphBuilder
from anygemm_builder.model.dtypes import I64
from anygemm_builder.model.errors import ShapeError
from anygemm_builder.model.shapes import Shape, ceil_div, merged
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec, channels_last_strides
from anygemm_builder.operations.fusion import Fused, Fusion, fuse
from anygemm_builder.operations.results import Out
from anygemm_builder.problem.geometry import Geometry
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Scalar
from anygemm_builder.problem.sinks import Sink

Order = Sequence[int]
"""Some of the result's logical axes, the slowest first: image, each axis of space, group, and filter."""


@dataclass(frozen=True)
class Arrangement:
    """Which logical axes a kernel counts as each batch axis, as the rows, and as the columns."""

    batch: Sequence[Order]
    rows: Order
    cols: Order


@dataclass(frozen=True)
class Form:
    """Which axes the caller's result has, beside those of space."""

    has_images: bool
    """Whether its first axis counts images, as a layer's does. A filter's result is a single image."""
    channel_axis: int | None
    """Where its channels are, or None if it has no such axis."""


def _with_channels_last(array: ArrayArgument) -> ArrayArgument:
    shape, dtype = array.spec.shape, array.spec.dtype
    return replace(array, spec=TensorSpec(shape, dtype, byte_strides=channels_last_strides(shape, dtype.size)))


class Result:
    """The outputs of a convolution and the inputs of its epilogue, over the logical axes."""

    def __init__(
        self, geometry: Geometry, form: Form, fusion: Fusion, outs: Sequence[Out], channels_last: bool = False
    ) -> None:
        """With `channels_last`, new outputs in PyTorch's order have their channels last in memory."""
        self.geometry, self._form = geometry, form
        space, channels = tuple(axis.outputs for axis in geometry.axes), geometry.groups * geometry.filters
        self.extents = (geometry.images, *space, geometry.groups, geometry.filters)
        self.pixel_axes, self.group, self.filter = list(range(len(space) + 1)), len(space) + 1, len(space) + 2
        self._visible = [[axis] for axis in self.pixel_axes[0 if form.has_images else 1 :]]
        """The logical axes that make up each axis of the caller's result."""
        if form.channel_axis is not None:
            self._visible.insert(form.channel_axis, [self.group, self.filter])
        self.shape: Shape = tuple(map(self.extent, self._visible))

        fusion = replace(fusion, bias=self._per_channel(fusion.bias, channels))
        fusion.check(outs, self.shape)
        self._fusion = fusion.settled(outs, self.shape)
        any_way = self._fuse(Arrangement((), self.pixel_axes, [self.group, self.filter]))
        results = any_way.results(outs, self.shape)
        if channels_last:
            outs = [_with_channels_last(x) if x in results.stored and x not in outs else x for x in results.arrays]
            results = any_way.results(outs, self.shape)
        self.outputs, self._stored, self._reduced = results
        reduced = [array for each in self._reduced for array in (each.destination, each.positions)]
        self._arrays = [*fusion.named_arrays().values(), *self._stored, *reduced]

    def _per_channel(self, bias: Any, channels: int) -> Any:
        if not isinstance(bias, ArrayArgument) or len(bias.spec.shape) != 1 or self._form.channel_axis is None:
            return bias
        if bias.spec.shape[0] not in (1, channels):
            raise ShapeError(
                f"bias has {bias.spec.shape[0]} entries, but needs one for each of the {channels} output channels"
            )
        after = len(self.shape) - 1 - self._form.channel_axis  # the axes that follow the channels
        spec = TensorSpec(
            (*bias.spec.shape, *[1] * after), bias.spec.dtype, byte_strides=(*bias.spec.byte_strides, *[0] * after)
        )
        return replace(bias, spec=spec)

    def _strides(self, array: ArrayArgument) -> list[int]:
        """The array's stride along each logical axis."""
        strides = [0] * len(self.extents)
        for axes, stride in zip(self._visible, array.strides(len(self.shape)), strict=True):
            for place, axis in enumerate(axes):
                strides[axis] = stride * self.extent(axes[place + 1 :])
        return strides

    def in_even_runs(self, axes: Order) -> list[Order]:
        """The axes, cut wherever some array's stride does not carry on from one to the next."""
        strides = [self._strides(array) for array in self._arrays]
        runs: list[list[int]] = [[]]
        for axis in axes:
            if len(merged((self.extents[i], [each[i] for each in strides]) for i in (*runs[-1], axis))) > 1:
                runs.append([])
            runs[-1].append(axis)
        return list(runs)

    def extent(self, axes: Order) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def _matrix(self, array: ArrayArgument, way: Arrangement) -> Matrix:
        strides = self._strides(array)

        def stride(axes: Order) -> int:
            return next((strides[axis] for axis in reversed(axes) if self.extents[axis] != 1), 0)

        shape = self.extent(way.rows), self.extent(way.cols)
        batch = tuple(map(stride, way.batch))
        return Matrix(
            array.position, array.spec.dtype, *shape, stride(way.rows), stride(way.cols), batch, array.alignment
        )

    def _coordinate(self, way: Arrangement, graph: GraphBuilder, which: str | int) -> int:
        """An epilogue's coordinate, from the kernel's."""
        space, channel = self.pixel_axes[1:], [self.group, self.filter]
        if not isinstance(which, str):
            wanted = self._visible[checked_axis(which, len(self.shape))]
        elif self._form.has_images:
            wanted = {"batch": [0], "row": space, "col": channel}[which]
        else:
            wanted = {"batch": channel, "row": space[:1], "col": space[1:]}[which]

        counters = {"batch": [axis for run in way.batch for axis in run], "row": list(way.rows), "col": list(way.cols)}
        counters = {name: [axis for axis in axes if self.extents[axis] > 1] for name, axes in counters.items()}
        total = None
        for axis in (axis for axis in wanted if self.extents[axis] > 1):
            name, axes = next((name, axes) for name, axes in counters.items() if axis in axes)
            digit, inner = graph.add(name, I64), self.extent(axes[axes.index(axis) + 1 :])
            digit = graph.apply("floor_divide", digit, graph.constant(inner)) if inner > 1 else digit
            digit = graph.apply("remainder", digit, graph.constant(self.extents[axis])) if axis != axes[0] else digit
            if total is not None:
                digit = graph.apply("add", graph.apply("multiply", total, graph.constant(self.extents[axis])), digit)
            total = digit
        return graph.convert(graph.constant(0), I64) if total is None else total

    def _fuse(self, way: Arrangement) -> Fused:
        geometry, x, w = self.geometry, self.geometry.x, self.geometry.w
        terms = geometry.taps * geometry.channels
        if geometry.border and isinstance(fill := geometry.border.fill, int) and not x.dtype.is_inexact:
            # To the bound on an integer sum, a fill value that is larger than any pixel counts as several pixels.
            terms *= max(1, ceil_div(abs(fill), x.dtype.highest))
        return fuse(x.dtype, w.dtype, terms, self._fusion, partial(self._coordinate, way))

    def arranged(self, way: Arrangement) -> dict[str, Any]:
        """The fields of a `Problem` that have to do with its result."""
        fused, as_matrix = self._fuse(way), partial(self._matrix, way=way)
        reductions = [each.seen(as_matrix) for each in self._reduced]
        return {
            "batch": tuple(map(self.extent, way.batch)),
            "accumulator": fused.accumulator,
            "epilogue": fused.graph,
            "inputs": tuple(each if isinstance(each, Scalar) else self._matrix(each, way) for each in fused.inputs),
            "outputs": (*map(as_matrix, self._stored), *(each.stand_in() for each in reductions)),
            "sink": Sink().reducing(reductions, len(self._stored)),
        }
