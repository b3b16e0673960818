"""Arranges a convolution for each atom of the `stencil` mainloop that can take it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from anygemm_builder.mainloops.stencil.views import (
    CHANNELS,
    DEPTHWISE,
    GROUPS,
    PLANES,
    WIDEST_GROUP,
    View,
    tap_stride,
    three_axes,
)
from anygemm_builder.model.shapes import round_up
from anygemm_builder.model.tensors import dense_strides
from anygemm_builder.problem.geometry import Axis, Geometry, Source
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.workspace import Workspace

from .result import Arrangement, Result


def _suits_lines(result: Result) -> bool:
    """Whether whole lines of the result are evenly spaced rows, and offsets in an image and in w fit in 32 bits."""
    geometry, x, w = result.geometry, result.geometry.x, result.geometry.w
    if len(geometry.axes) > 2 or tap_stride(geometry) is None or len(result.in_even_runs(result.pixel_axes[1:])) > 1:
        return False

    def span(source: Source, extents: Iterable[int], filters: int) -> int:
        strides = source.outer, *source.space, source.group, source.channel
        counts = filters, *extents, geometry.groups, geometry.channels
        return sum(count * abs(stride) for count, stride in zip(counts, strides, strict=True))

    sizes, taps = [axis.size for axis in geometry.axes], [axis.taps for axis in geometry.axes]
    padded = math.prod(axis.size + sum(axis.padding) + axis.stride + axis.dilation for axis in geometry.axes)
    return (
        all(sizes)
        and max(span(x, sizes, 0), span(w, taps, geometry.filters), padded, geometry.groups * geometry.filters) < 2**30
    )


def _is_one_plane(result: Result) -> bool:
    """Whether one filter serves all channels, and the channels of a line's pixels are evenly spaced in every array."""
    geometry, x, along = result.geometry, result.geometry.x, result.geometry.axes[-1]
    shares_filter = geometry.groups > 1 and geometry.channels == geometry.filters == 1 and geometry.w.group == 0
    is_even = x.space[-1] == geometry.groups * x.group and along.stride == 1
    return shares_filter and is_even and len(result.in_even_runs([result.pixel_axes[-1], result.group])) == 1


def _as_one_plane(geometry: Geometry) -> Geometry:
    """A colour image as a wider grey one, whose filter has a whole pixel between its taps."""
    *leading, along = geometry.axes
    count, (before, after) = geometry.groups, along.padding
    wide = Axis(along.size * count, along.taps, 1, along.dilation * count, (before * count, after * count))
    x = replace(geometry.x, space=(*geometry.x.space[:-1], geometry.x.group), group=0)
    return replace(geometry, x=x, axes=(*leading, wide), groups=1)


def views(result: Result, aliased: bool) -> Iterator[tuple[str, Problem]]:
    geometry = result.geometry
    if not (geometry.channels and all(result.extents)):
        return

    def view(way: Arrangement, weights: Matrix, workspace: Workspace, *preparation: Copy) -> View:
        a, b = (
            Operand(Matrix(0, source.dtype, result.extent(axes), geometry.taps * geometry.channels, 0, 0, ()))
            for source, axes in ((geometry.x, way.rows), (geometry.w, way.cols))
        )
        extra: dict[str, Any] = {"aliased": aliased, "reserved": workspace.size, "preparation": preparation}
        return View(a=a, b=b, **result.arranged(way) | extra, geometry=geometry, weights=weights)

    # A tile is a rectangle of the last two axes of space. A convolution of lower rank lacks the first ones.
    w, (_, height, width) = geometry.w, three_axes(geometry)
    down, along = (0, *w.space)[-2:]
    space = [[axis] for axis in result.pixel_axes[1:]]
    depth, rows, cols = ([], [], *space)[-3:]
    weights = w.matrix((height.taps, down), (width.taps, along), 0, 0, w.group, w.outer)
    if _is_one_plane(result):
        plane = view(Arrangement([[0], depth, [], []], rows, [*cols, result.group]), weights, Workspace())
        yield PLANES, replace(plane, geometry=_as_one_plane(geometry), interleaved=geometry.groups)
    else:
        yield PLANES, view(Arrangement([[0], depth, [result.group], [result.filter]], rows, cols), weights, Workspace())
    if geometry.border:  # the other atoms pad only with zeros
        return

    depthwise = geometry.groups > 1 and geometry.channels == geometry.filters == 1
    if depthwise and geometry.x.group == 1:
        # The weights are copied so that each tap's are adjacent, as the channels of x are.
        workspace, taps, pitch = Workspace(), tuple(axis.taps for axis in geometry.axes), round_up(geometry.groups, 16)
        workspace.reserve(geometry.taps * pitch * w.dtype.size)
        source = w.matrix((1, 0), (geometry.groups, w.group), *w.space)
        copy = Matrix(WORKSPACE, w.dtype, 1, geometry.groups, 0, 1, dense_strides(taps, pitch))
        *leading, pixels = result.in_even_runs(result.pixel_axes)
        weights = replace(copy, rows=geometry.taps, row_stride=pitch, batch_strides=(0,) * (1 + len(leading)))
        way = Arrangement([[], *leading], pixels, [result.group])
        yield CHANNELS, view(way, weights, workspace, Copy("repack w", source, copy, taps))

    if geometry.groups > 1 and _suits_lines(result):
        way = Arrangement([[0]], result.pixel_axes[1:], [result.group, result.filter])
        if depthwise and max(geometry.x.dtype.size, w.dtype.size) <= 4:
            yield DEPTHWISE, view(way, weights, Workspace())
        elif geometry.channels % 2 == 0 and geometry.channels <= WIDEST_GROUP:
            yield GROUPS, view(way, weights, Workspace())
