"""A convolution as each atom of the `stencil` mainloop sees it."""

from dataclasses import dataclass

from anygemm_builder.problem.geometry import Axis, Geometry
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Problem

PLANES, CHANNELS = "planes", "channels"


@dataclass(frozen=True, kw_only=True)
class View(Problem):
    """A convolution with its result arranged as one atom writes it. `a` and `b` give only extents and types."""

    geometry: Geometry
    weights: Matrix


def three_axes(geometry: Geometry) -> tuple[Axis, ...]:
    """Depth, height and width. A convolution of lower rank gains axes of one element."""
    return (Axis(1, 1), Axis(1, 1), *geometry.axes)[-3:]
