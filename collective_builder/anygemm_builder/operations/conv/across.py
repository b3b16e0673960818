"""A convolution whose images are adjacent in memory, as a product that reads both arrays where they are.

The gradient of a layer's weights is such a convolution. Its images are the layer's input channels, its channels are the
layer's images, and its taps are the layer's output pixels. Seen from the layer, it is the product of the transposed
windows and the gradient of the result.
"""

from dataclasses import replace

from anygemm_builder.model.shapes import merged
from anygemm_builder.problem.geometry import Axis, Geometry
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.windows import TurnedWindows, Windows
from anygemm_builder.problem.workspace import Workspace


def _layer_axis(axis: Axis) -> Axis:
    """Taps and outputs change places, and so do stride and dilation. The last window ends the padding."""
    layer = Axis(axis.size, axis.outputs, axis.dilation, axis.stride)
    before = axis.padding[0]
    return replace(layer, padding=(before, axis.reach - 1 + layer.reach - axis.size - before))


def _layer(geometry: Geometry) -> Geometry:
    x = replace(geometry.x, outer=geometry.x.channel, channel=geometry.x.outer)
    axes = tuple(map(_layer_axis, geometry.axes))
    return replace(geometry, x=x, axes=axes, images=geometry.channels, channels=geometry.images)


def _only_stores(problem: Problem) -> bool:
    """Whether the sink writes one array, with an epilogue that does not care about the order of the rows."""
    is_one_array = len(problem.outputs) == len(problem.stored) == 1 and problem.count == 1
    return is_one_array and not (problem.inputs or problem.epilogue.uses("row", "batch"))


def read_across(problem: Problem, geometry: Geometry, workspace: Workspace) -> Problem | None:
    """The rows count taps and then channels, so the result passes through the workspace on its way to the output."""
    x, w = geometry.x, geometry.w
    if x.outer != 1 or w.outer != 1 or geometry.border or problem.constant_side is not None:
        return None
    taps = [(axis.taps, [stride]) for axis, stride in zip(geometry.axes, w.space, strict=True)]
    runs = merged([(geometry.channels, [w.channel]), *taps])
    if len(runs) != 1 or not problem.flops or not _only_stores(problem):
        return None

    layer, out = _layer(geometry), problem.outputs[0]
    windows = Windows.of(layer, problem.k, 1)
    a = TurnedWindows(windows.matrix.transposed(), windows)
    b = Operand(w.matrix((problem.n, 1), (problem.k, runs[0][1][0]), 0))
    room = workspace.matrix(replace(out, batch_strides=(0,)), out.dtype, (1,), True)
    source = replace(room, rows=layer.channels, batch_strides=(layer.channels * room.row_stride,))
    destination = replace(
        out, rows=layer.channels, row_stride=layer.taps * out.row_stride, batch_strides=(out.row_stride,)
    )
    completion = (Copy("put the rows in order", source, destination, (layer.taps,)),)
    return Problem(a, b, (1,), problem.accumulator, problem.epilogue, (), (room,), completion=completion)
