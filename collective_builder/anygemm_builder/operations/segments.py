"""A product for each run of rows that two matrices share: `out[g] = a[rows of g].T @ b[rows of g]`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.problem.fields import Field, joined
from anygemm_builder.problem.matrix import Matrix, matrix_of
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Layout, Problem
from anygemm_builder.problem.tiling import Cut, Tiling
from anygemm_builder.problem.workspace import Workspace

from .fusion import Fusion, fuse
from .gemm import Product
from .results import Out


@dataclass(frozen=True)
class SegmentTiling(Tiling):
    """The Python half of `SegmentScheduler`. The K in its `shape` is that of a typical group."""

    ends: Matrix

    scheduler = "SegmentScheduler"
    header = "schedulers/segments.hpp"
    ragged_k = True

    def field(self) -> Field:
        ends = self.ends.field("")
        return joined("tiling", f"Segments<{ends.cpp_type}>", [super().field(), ends])

    def constants(self) -> dict[str, int | DType]:
        return super().constants() | {"Offset": self.ends.dtype, "kSplitsK": self.slices > 1}


@dataclass(frozen=True, kw_only=True)
class Segments(Problem):
    """A batch of groups that share A and B. Each has its own range of K, which stops at its entry of `ends`."""

    ends: Matrix

    ragged_k = True

    @property
    def kind(self) -> str:
        return "groups along K"

    @property
    def k(self) -> int:
        return max(1, self.a.cols // max(1, self.count))

    def constrain(self, request: Config, target: Target) -> Config:
        request = super().constrain(request, target)
        return request if self.a.cols else request.completed(repack=(False, False))

    def repacked(self, layouts: Sequence[Layout | None], workspace: Workspace) -> tuple[Problem, list[Copy]]:
        """Repacks with the lines running across K, because only then is every group's start aligned."""
        return super().repacked([each and (each[0], False) for each in layouts], workspace)

    def tiling(self, cut: Cut) -> Tiling:
        return SegmentTiling((self.m, self.n, self.k), self.batch, cut, self.ends)


def _columns(array: ArrayArgument) -> Operand:
    """The operand whose rows are the array's columns. A group may start at any k, so runs along K are not aligned."""
    matrix = matrix_of(array).transposed()
    return Operand(replace(matrix, alignment=matrix.dtype.size) if matrix.row_major else matrix)


def segments_problem(
    a: ArrayArgument, b: ArrayArgument, offsets: ArrayArgument, fusion: Fusion, outs: Sequence[Out], precision: str
) -> tuple[Problem, list[TensorSpec]]:
    shapes = [each.spec.shape for each in (a, b, offsets)]
    if [*map(len, shapes)] != [2, 2, 1] or shapes[0][0] != shapes[1][0]:
        raise ShapeError(f"a, b and offsets must be (rows, M), (rows, N) and (groups,), but they are {shapes}")
    (rows, m), (_, n), (groups,) = shapes
    if not offsets.spec.dtype.is_integer:
        raise ArgumentTypeError(f"offsets is {offsets.spec.dtype}, but must hold integers")
    product = Product((groups,), m, n, rows, has_rows=True, has_cols=True)
    fusion.check(outs, product.shape)
    fused = fuse(a.spec.dtype, b.spec.dtype, rows, fusion.settled(outs, product.shape), product.coordinate)
    results = fused.results(outs, product.shape)
    problem = Segments(
        a=_columns(a),
        b=_columns(b),
        batch=(groups,),
        accumulator=fused.accumulator,
        epilogue=fused.graph,
        inputs=(),
        outputs=tuple(map(product.elementwise, results.stored)),
        precision=precision,
        ends=Matrix(offsets.position, offsets.spec.dtype, groups, rows, offsets.strides(1)[0], 1, (0,)),
    )
    return problem, results.specs
