"""A convolution as each atom of the `stencil` mainloop sees it."""

from dataclasses import dataclass

from anygemm_builder.model.shapes import merged
from anygemm_builder.problem.geometry import Axis, Geometry
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Problem

PLANES, CHANNELS, DEPTHWISE, GROUPS = "planes", "channels", "depthwise", "groups"
WIDEST_GROUP = 64
"""The most channels in a group that the `groups` atom takes."""


@dataclass(frozen=True, kw_only=True)
class View(Problem):
    """A convolution with its result arranged as one atom writes it. `a` and `b` give only extents and types."""

    geometry: Geometry
    weights: Matrix
    interleaved: int = 1
    """How many channels of each pixel the last axis of `geometry` runs through."""


def three_axes(geometry: Geometry) -> tuple[Axis, ...]:
    """Depth, height and width. A convolution of lower rank gains axes of one element."""
    return (Axis(1, 1), Axis(1, 1), *geometry.axes)[-3:]


def tap_stride(geometry: Geometry) -> int | None:
    """The distance between a filter's taps, counted line by line. None if they are not evenly spaced."""
    runs = merged((axis.taps, [stride]) for axis, stride in zip(geometry.axes, geometry.w.space, strict=True))
    return None if len(runs) > 1 else runs[0][1][0] if runs else 0
