"""A convolution as a problem: a matrix product whose left operand is the input's windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anygemm_builder.mainloops.contract import Mainloop
from anygemm_builder.mainloops.stencil.mainloop import Stencil
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import merged, round_up
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.fusion import Fusion
from anygemm_builder.operations.results import Out
from anygemm_builder.problem.geometry import Geometry
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Layout, Problem
from anygemm_builder.problem.windows import BorderedWindows, Windows
from anygemm_builder.problem.workspace import Workspace

from .across import read_across
from .result import Arrangement, Form, Result
from .views import views


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """A convolution. The first batch axis is the group, and the others are axes of pixels that cannot join the rows."""

    geometry: Geometry
    direct: tuple[tuple[str, Problem], ...] = field(repr=False)
    """The same convolution as each atom of the stencil mainloop sees it."""

    is_convolution = True

    @property
    def kind(self) -> str:
        return f"conv {self.geometry}{self.fused_traits}:"

    def own_mainloops(self) -> Sequence[Mainloop]:
        return [Stencil(dict(self.direct))]

    def constrain(self, request: Config, target: Target) -> Config:
        request = super().constrain(request, target)
        return request if self.flops else request.completed(repack=(False, False))

    def may_repack(self, side: int) -> bool:
        return not isinstance((self.a, self.b)[side], BorderedWindows)

    def repacked(self, layouts: Sequence[Layout | None], workspace: Workspace) -> tuple[Problem, list[Copy]]:
        """Copies x to channels-last order, never as windows. If its channels are padded for alignment, so are w's."""
        if self.b.indirect:
            turned, copies = self.transposed().repacked(layouts[::-1], workspace)
            return turned.transposed(), copies
        if not self.may_repack(0):
            return super().repacked([None, layouts[1]], workspace)
        if not (layouts[0] and self.a.indirect):
            return super().repacked(layouts, workspace)
        dtype, channels = layouts[0][0], self.geometry.channels
        size = channels * dtype.size
        padded = round_up(size, 4 if size <= 4 else 8 if size <= 8 else 16) // dtype.size
        geometry, copy = self.geometry.with_dense_input(dtype, padded, workspace)
        if padded == channels:
            rest, copies = super().repacked([None, layouts[1]], workspace)
            return replace(rest, a=Windows.of(geometry, self.m, len(self.batch))), [copy, *copies]
        geometry, weights = geometry.with_dense_weights(
            layouts[1][0] if layouts[1] else self.b.dtype, padded, self.room_for(1, workspace)
        )
        geometry = replace(geometry, channels=padded)
        b = geometry.weights(len(self.batch))
        assert b is not None
        return replace(self, a=Windows.of(geometry, self.m, len(self.batch)), b=b, preparation=()), [copy, weights]

    def read_across(self, workspace: Workspace) -> Problem | None:
        if self.b.indirect:
            turned = self.transposed().read_across(workspace)
            return turned and turned.transposed()
        return read_across(self, self.geometry, workspace) if self.a.indirect else None

    def __str__(self) -> str:
        return f"{self.kind} {super().__str__()}"


def _pixels(geometry: Geometry, result: Result, way: Arrangement) -> Operand | None:
    """Where each window is one pixel, and those are evenly spaced in each run of the result's, x is a plain matrix."""
    x, axes = geometry.x, geometry.axes
    if not geometry.channels or any(axis.taps > 1 or any(axis.padding) for axis in axes):
        return None
    strides = [x.outer, *(pitch * axis.stride for pitch, axis in zip(x.space, axes, strict=True)), x.group]
    runs = [merged((result.extents[i], [strides[i]]) for i in run) for run in (*way.batch, way.rows)]
    if any(len(each) > 1 for each in runs):
        return None
    *batch, step = (each[0][1][0] if each else 0 for each in runs)
    return Operand(x.matrix((result.extent(way.rows), step), (geometry.channels, x.channel), *batch))


def conv_problem(
    geometry: Geometry,
    form: Form,
    fusion: Fusion,
    outs: Sequence[Out],
    precision: str,
    aliased: bool,
    channels_last: bool = False,
) -> tuple[ConvProblem, list[TensorSpec]]:
    result, workspace = Result(geometry, form, fusion, outs, channels_last), Workspace()
    *leading, rows = result.in_even_runs(result.pixel_axes)
    way = Arrangement([[result.group], *leading], rows, [result.filter])
    preparation: tuple[Copy, ...] = ()
    if (b := geometry.weights(len(way.batch))) is None:
        dense, copy = geometry.with_dense_weights(geometry.w.dtype, geometry.channels, workspace)
        b, preparation = dense.weights(len(way.batch)), (copy,)
    assert b is not None
    arranged, windows = result.arranged(way), Windows.of(geometry, result.extent(rows), len(way.batch))
    if geometry.border:
        windows = BorderedWindows.around(windows, arranged["accumulator"])
    problem = ConvProblem(
        a=_pixels(geometry, result, way) or windows,
        b=b,
        **arranged,
        precision=precision,
        aliased=aliased,
        reserved=workspace.size,
        preparation=preparation,
        geometry=geometry,
        direct=tuple(views(result, aliased)),
    )
    return problem, [each.spec for each in result.outputs]
