"""From the arguments of `nearest` to a problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from anygemm_builder.epilogue.graph import Graph, GraphBuilder
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, FP8, I32, I64, DType, promote
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.results import Out, check_outputs
from anygemm_builder.problem.fields import Field, Slot, words
from anygemm_builder.problem.matrix import KEPT, WORKSPACE, Matrix, matrix_of
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.reductions import NEAREST, Reduction
from anygemm_builder.problem.sinks import Sink
from anygemm_builder.problem.tiling import Cut, Tiling
from anygemm_builder.problem.workspace import Workspace

from .shortlists import shortlist_sink

METRICS = {
    "euclidean": "kEuclidean",
    "sqeuclidean": "kSqeuclidean",
    "cosine": "kCosine",
    "inner_product": "kInnerProduct",
}
MOST_NEIGHBOURS = 1024
_LARGEST = 2**31 - 2**20


class PaddedLine(Matrix):
    """One value for each column, in a line so long that a kernel never tests for its end."""

    def field(self, name: str, widest: int = 1) -> Field:
        return Field(name, f"PaddedLine<{self.dtype.cpp}>", words(0), slots=(Slot(self.argument, self.offset),))


@dataclass(frozen=True, kw_only=True)
class NearestProblem(Problem):
    """A search for each row of x among the rows of y.

    `a` is x, and `b` is y or its centred copy. The output is each row's best candidates in each patch of y.
    """

    metric: str
    y: Matrix
    results: tuple[Matrix, Matrix]
    """The caller's indices and distances."""
    neighbours: int = 1

    @property
    def kind(self) -> str:
        return f"nearest by {self.metric}" if self.neighbours == 1 else f"{self.neighbours} nearest by {self.metric}"

    @property
    def keyed_outputs(self) -> Sequence[Matrix]:
        """A score and an index for each row. Users' stores hold these, so they must not change."""
        return [Matrix(WORKSPACE, dtype, self.m, 1, 1, 1, (0,)) for dtype in (self.accumulator, I32)]

    @property
    def headers(self) -> tuple[str, ...]:
        return *super().headers, "operands/padded_line.hpp"

    @property
    def k(self) -> int:
        return max(1, self.a.cols)

    @property
    def centred(self) -> bool:
        return self.b.matrix.argument in (WORKSPACE, KEPT)

    @cached_property
    def epilogue_work(self) -> int:
        return 4 if self.neighbours == 1 else 8

    def constrain(self, request: Config, target: Target) -> Config:
        request = super().constrain(request, target).fixed("where rows are reduced", swap=False)
        return request if self.a.cols else request.completed(repack=(False, False))

    def may_repack(self, side: int) -> bool:
        return side == 1  # a copy of x would take memory in proportion to M x K

    def tiling(self, cut: Cut) -> Tiling:
        """The plain tiling. With no features `k` is 1, but the kernel must be given the true K of zero."""
        return Tiling((self.m, self.n, self.a.cols), self.batch, cut)

    def __str__(self) -> str:
        precision = "" if self.precision == "ieee" else f", {self.precision} allowed"
        return (
            f"{self.kind} for {self.m} rows of {self.a.dtype} among {self.n} of {self.y.dtype}, "
            f"with {self.a.cols} features, scored in {self.accumulator}{precision}"
        )


def _points(name: str, array: ArrayArgument) -> Matrix:
    shape, dtype = array.spec.shape, array.spec.dtype
    if len(shape) != 2:
        hint = f"for one point pass {name}[None, :], and for one feature {name}[:, None]"
        raise ShapeError(
            f"{name} has shape {shape}, but must be (points, features); {hint if len(shape) == 1 else 'reshape it'}"
        )
    if dtype.kind == "complex":
        raise ArgumentTypeError(f"{name} is {dtype}, but nearest takes real numbers; make features of the two parts")
    return matrix_of(array)


def _score(metric: str, accumulator: DType) -> Graph:
    """The epilogue that scores a row of y, so that the nearest scores lowest. Its input is that row's term."""
    graph = GraphBuilder(double=accumulator is F64)
    dot = graph.add("acc", accumulator)
    term = graph.add("input", accumulator, detail=0)
    if metric == "cosine":
        return graph.finish([graph.apply("multiply", graph.apply("negative", dot), term)])
    return graph.finish([graph.apply("subtract", term, dot)])


def _results(outs: Sequence[Out], shape: tuple[int, ...], accumulator: DType) -> list[ArrayArgument]:
    check_outputs(outs, [shape, shape])
    indices, distances = (
        out if isinstance(out, ArrayArgument) else ArrayArgument(out, TensorSpec(shape, dtype))
        for out, dtype in zip(outs, (I64, accumulator), strict=True)
    )
    if indices.spec.dtype is not I64 or distances.spec.dtype.kind != "float":
        raise ArgumentTypeError(
            f"out is ({indices.spec.dtype}, {distances.spec.dtype}), but must be int64 indices and then float distances"
        )
    return [indices, distances]


def _result_matrix(result: ArrayArgument, rows: int, k: int | None) -> Matrix:
    """A result as `rows` by k. With no `k` it has one axis, and becomes a column."""
    strides = result.strides(1)
    layout = (rows, k, strides[0], strides[-1]) if k else (rows, 1, strides[0], 1)
    return Matrix(result.position, result.spec.dtype, *layout, (0,), result.alignment)


def nearest_problem(
    x_array: ArrayArgument,
    y_array: ArrayArgument,
    metric: str,
    outs: Sequence[Out],
    precision: str,
    aliased: bool,
    k: int | None = None,
) -> tuple[NearestProblem, list[TensorSpec]]:
    x, y = _points("x", x_array), _points("y", y_array)
    if x.cols != y.cols:
        hint = "did you mean to transpose y?" if x.cols == y.rows else "both are (points, features)"
        raise ShapeError(
            f"x has shape {x_array.spec.shape}, so {x.cols} features, but y has shape {y_array.spec.shape}, "
            f"so {y.cols}; {hint}"
        )
    if not y.rows:
        raise ArgumentError(f"y has shape {y_array.spec.shape}, so there is no candidate; it needs at least one row")
    if max(y.rows, y.cols) > _LARGEST:
        raise ShapeError(
            f"y has shape {y_array.spec.shape}, but can have at most {_LARGEST} each way; search it in parts"
        )

    common = promote(x.dtype, y.dtype)
    accumulator = F64 if common is F64 or (common.is_integer and common.size > 2) else F32
    results, workspace = _results(outs, (x.rows, k) if k else (x.rows,), accumulator), Workspace()
    # A difference of narrow floats would have to be rounded, and their products are exact as they are.
    centred = metric.endswith("euclidean") and common not in (F16, BF16, *FP8) and x.cols > 0
    b = workspace.matrix(y, accumulator, (1,), row_major=True) if centred else y
    indices, distances = (_result_matrix(each, x.rows, k) for each in results)
    problem = NearestProblem(
        a=Operand(x),
        b=Operand(b),
        batch=(1,),
        accumulator=accumulator,
        epilogue=_score(metric, accumulator),
        inputs=(PaddedLine(WORKSPACE, accumulator, x.rows, y.rows, 0, 1, (0,)),),
        outputs=(),
        precision=precision,
        aliased=aliased,
        sink=Sink(takes_partial_sums=False),
        metric=metric,
        y=y,
        results=(indices, distances),
        reserved=workspace.size,
    )
    if k and k > 1:
        lists = Matrix(WORKSPACE, accumulator, x.rows, k, k, 1, (0,))
        problem = replace(problem, outputs=(lists,), sink=shortlist_sink(accumulator, k), neighbours=k)
    else:
        positions = Matrix(WORKSPACE, I32, x.rows, y.rows, 0, 1, (0,))
        problem = problem.reducing([Reduction(NEAREST, accumulator, indices, positions)])
    return problem, [each.spec for each in results]
