"""From the arguments of `gemm` to a `Problem`, under the shape rules of `numpy.matmul`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygemm_builder.epilogue.evaluation import checked_axis
from anygemm_builder.epilogue.graph import GraphBuilder
from anygemm_builder.model.dtypes import I64
from anygemm_builder.model.errors import ShapeError
from anygemm_builder.model.quantized import QuantizedArgument
from anygemm_builder.model.shapes import Shape, broadcast, merged
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.quantized import Codes
from anygemm_builder.problem.reductions import Reduction

from .fusion import Fusion, fuse
from .pairs import common_type, multiplied_pair, with_one_layout
from .quantized import in_stored_order, with_scales_apart
from .results import Out


@dataclass(frozen=True)
class Product:
    """The shape of `a @ b`. A 1-D operand leaves its axis out of the result."""

    batch: Shape
    m: int
    n: int
    k: int
    has_rows: bool
    has_cols: bool

    @staticmethod
    def of(a: Shape, b: Shape) -> "Product":
        for name, shape in (("a", a), ("b", b)):
            if not shape:
                raise ShapeError(
                    f"{name} has no axes, but an operand needs at least one; to scale by a number, use alpha"
                )
        m, k = (1, *a)[-2:]
        b_k, n = b[-2:] if len(b) > 1 else (b[0], 1)
        if k != b_k:
            hint = "did you mean to transpose b?" if n == k and len(b) > 1 else "(M, K) @ (K, N) gives (M, N)"
            raise ShapeError(f"a has shape {a}, so K is {k}, but b has shape {b}, so K is {b_k}; {hint}")
        batch = broadcast(a[:-2], b[:-2])
        if batch is None:
            raise ShapeError(
                f"a has shape {a} and b has shape {b}, whose batch axes {a[:-2]} and {b[:-2]} do not broadcast; "
                "counted from the right, each pair must be equal or hold a 1"
            )
        return Product(batch, m, n, k, len(a) > 1, len(b) > 1)

    @property
    def shape(self) -> Shape:
        rows = (self.m,) if self.has_rows else ()
        cols = (self.n,) if self.has_cols else ()
        return self.batch + rows + cols

    def coordinate(self, graph: GraphBuilder, which: str | int) -> int:
        """The epilogue's value for "row", "col" or "batch", or for an axis of the result by its number."""
        if isinstance(which, str):
            return graph.add(which, I64)
        axis = checked_axis(which, len(self.shape))
        if axis >= len(self.batch):
            return graph.add("row" if axis == len(self.batch) and self.has_rows else "col", I64)
        inner = graph.apply("floor_divide", graph.add("batch", I64), graph.constant(math.prod(self.batch[axis + 1 :])))
        return graph.apply("remainder", inner, graph.constant(self.batch[axis]))

    def operand(self, array: ArrayArgument, rows: int, k_is_last: bool) -> Operand:
        """An array as an operand of so many rows. `k_is_last` says which of its last two axes is K."""
        *batch, first, last = array.strides(len(self.batch) + 2)
        along_rows, along_k = (first, last) if k_is_last or len(array.spec.shape) == 1 else (last, first)
        if isinstance(array, QuantizedArgument):
            return Operand(Codes.of(array, batch).lines(k_is_last))
        shape = rows, self.k, along_rows, along_k
        return Operand(Matrix(array.position, array.spec.dtype, *shape, tuple(batch), array.alignment, array.offset))

    def right_operand(self, b: ArrayArgument, second: ArrayArgument | None) -> Operand:
        first, *others = (self.operand(each, self.n, k_is_last=False).matrix for each in (b, second) if each)
        return Operand(first, second=others[0] if others else None)

    def elementwise(self, array: ArrayArgument) -> Matrix:
        """The M x N matrices of an array that broadcasts against the result."""
        strides = array.strides(len(self.shape))
        col = strides.pop() if self.has_cols else 0
        row = strides.pop() if self.has_rows else 0
        layout = self.m, self.n, row, col, tuple(strides)
        return Matrix(array.position, array.spec.dtype, *layout, array.alignment, array.offset)


def gemm_problem(
    a: ArrayArgument,
    b: ArrayArgument,
    fusion: Fusion,
    outs: Sequence[Out],
    precision: str = "ieee",
    aliased: bool = False,
    batch_invariant: bool = False,
    second: ArrayArgument | None = None,
) -> tuple[Problem, list[TensorSpec]]:
    """Poses the problem of a `gemm` call. Also returns the layout of each result. `second` makes `b` half of a pair."""
    a, b, second = multiplied_pair(a, b, second)
    product = Product.of(a.spec.shape, b.spec.shape)
    if not second and (apart := with_scales_apart(a, b)):
        (a, scale_a), (b, scale_b) = apart
        fusion = replace(fusion, scales=(scale_a, scale_b))
    shape = product.shape
    fusion.check(outs, shape)
    fused = fuse(a.spec.dtype, common_type(b, second), product.k, fusion.settled(outs, shape), product.coordinate)
    results = fused.results(outs, shape)
    problem = Problem(
        a=product.operand(a, product.m, k_is_last=True),
        b=product.right_operand(b, second),
        batch=product.batch,
        accumulator=fused.accumulator,
        epilogue=fused.graph,
        inputs=tuple(product.elementwise(each) if isinstance(each, ArrayArgument) else each for each in fused.inputs),
        outputs=tuple(map(product.elementwise, results.stored)),
        precision=precision,
        aliased=aliased,
        batch_invariant=batch_invariant,
    )
    problem = _with_simplest_batch(problem, [each.seen(product.elementwise) for each in results.reduced])
    return with_one_layout(problem) if second else in_stored_order(problem), results.specs


def _with_simplest_batch(problem: Problem, reductions: Sequence[Reduction]) -> Problem:
    """Merges batch axes that memory does not tell apart, and turns the last into more rows if it shares one `b`."""
    inputs = [each for each in problem.inputs if isinstance(each, Matrix)]
    reduced = [matrix for each in reductions for matrix in (each.destination, each.positions)]
    bs = [each for each in (problem.b.matrix, problem.b.second) if each]
    with_rows = [problem.a.matrix, *problem.outputs, *inputs, *reduced]  # the matrices that have M rows
    axes = merged(
        (extent, [x.batch_strides[axis] for x in bs + with_rows]) for axis, extent in enumerate(problem.batch)
    )
    if axes and not problem.epilogue.uses("row", "batch") and not problem.a.codes:
        extent, all_strides = axes[-1]
        b_strides, strides = all_strides[: len(bs)], all_strides[len(bs) :]
        rows_carry_on = problem.m == 1 or strides == [matrix.row_stride * problem.m for matrix in with_rows]
        if not any(b_strides) and rows_carry_on:
            axes.pop()
            with_rows = [
                replace(matrix, rows=problem.m * extent, row_stride=stride if problem.m == 1 else matrix.row_stride)
                for matrix, stride in zip(with_rows, strides, strict=True)
            ]
    matrices = bs + with_rows
    axes = axes or [(1, [0] * len(matrices))]
    batch_strides = zip(*(strides for _, strides in axes), strict=True)
    simpler = (replace(x, batch_strides=strides) for x, strides in zip(matrices, batch_strides, strict=True))

    # The matrices are put back in the order in which they were listed above.
    b = Operand(next(simpler), second=next(simpler) if problem.b.second else None)
    a = Operand(next(simpler))
    outputs = tuple(next(simpler) for _ in problem.outputs)
    new_inputs = tuple(next(simpler) if isinstance(each, Matrix) else each for each in problem.inputs)
    reductions = [replace(each, destination=next(simpler), positions=next(simpler)) for each in reductions]
    batch = tuple(extent for extent, _ in axes)
    return replace(problem, a=a, b=b, batch=batch, outputs=outputs, inputs=new_inputs).reducing(reductions)
