"""From the arguments of the stacked form to a problem."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.dtypes import I64
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, EpilogueError, ShapeError
from anygemm_builder.model.shapes import Shape, broadcast, check_broadcasts
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.fusion import Fusion, fuse
from anygemm_builder.operations.gemm import Product
from anygemm_builder.operations.pairs import common_type, multiplied_pair, with_one_layout
from anygemm_builder.operations.results import Out, check_outputs, out_name
from anygemm_builder.problem.matrix import Matrix, matrix_of
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Scalar

from .problem import Stacked
from .tensors import Gathered, Scatter, Writing


@dataclass(frozen=True)
class Options:
    accumulate: bool = False
    deterministic: bool = False
    precision: str = "ieee"
    aliased: bool = False
    batch_invariant: bool = False

    def writing(self, scatters: bool, has_every_out: bool, fusion: Fusion) -> Writing:
        for reducer in filter(None, fusion.trace.reducers):
            if reducer.axes not in ((-1,), (1,)):
                raise EpilogueError(f"grouped_gemm reduces only along rows, so ep.{reducer.rule} needs axis=-1")
            if scatters or self.accumulate:
                raise EpilogueError(
                    f"ep.{reducer.rule} gives one value for each row of the product, and does not go with scatter or "
                    "accumulate=True; place its result afterwards"
                )
        if (scatters or self.accumulate) and not has_every_out:
            name = "scatter" if scatters else "accumulate=True"
            raise ArgumentError(
                f"{name} leaves or adds to what out holds, so it needs out; start from an array of zeros"
            )
        return Writing.ATOMIC_ADD if self.accumulate else Writing.STORE if scatters else Writing.FILL


@dataclass(frozen=True)
class Indices:
    offsets: ArrayArgument
    gather: ArrayArgument | None
    rows: ArrayArgument | None
    cols: ArrayArgument | None


def _indices(
    name: str, given: ArrayArgument | None, limit: int, length: tuple[int, str] | None = None
) -> Matrix | None:
    if given is None:
        return None
    shape, dtype = given.spec.shape, given.spec.dtype
    if len(shape) != 1:
        hint = "; for rows and columns, pass the tuple (rows, cols)" if name == "scatter" else ""
        raise ShapeError(f"{name} has shape {shape}, but must have one axis{hint}")
    if not dtype.is_integer and shape[0]:  # an empty list has no type of its own
        hint = "; for a mask, pass the positions where it holds" if dtype.kind == "bool" else ""
        raise ArgumentTypeError(f"{name} is {dtype}, but must hold integers{hint}")
    if length and shape[0] != length[0]:
        raise ShapeError(f"{name} has {shape[0]} entries, but needs one for each of {length[1]}")
    dtype = dtype if shape[0] else I64
    return Matrix(given.position, dtype, shape[0], limit, given.strides(1)[0], 1, (0,), given.alignment)


def stacked_extents(a: Shape, b: Shape) -> tuple[int, int, int, int]:
    """The number of groups, the rows of `a`, N and K."""
    if len(a) != 2 or len(b) != 3:
        raise ShapeError(
            f"with offsets, a must be (rows, K) and b (groups, K, N), but they are {a} and {b}; "
            "for matrices of any sizes, pass two lists and no offsets"
        )
    (rows, k), (groups, b_k, n) = a, b
    if k != b_k:
        hint = "did you mean to swap the last two axes of b?" if k == n else "b is (groups, K, N)"
        raise ShapeError(f"a has shape {a}, so K is {k}, but b has shape {b}, so K is {b_k}; {hint}")
    return groups, rows, n, k


def _check_destinations(outs: Sequence[Out], product: Product, indices: Indices, fusion: Fusion) -> tuple[int, ...]:
    """Checks the outputs, and returns the shape that they share."""
    first = outs[0]
    if not indices.rows or not isinstance(first, ArrayArgument):
        check_outputs(outs, fusion.shapes(product.shape))
        return product.shape
    shape = first.spec.shape
    if len(shape) != 2 or (shape[1] != product.n and not indices.cols):
        raise ShapeError(
            f"{out_name(0, len(outs))} has shape {shape}, but must be a matrix, and with only its rows scattered "
            f"have the product's {product.n} columns; pass a slice of it, or scatter=(rows, cols)"
        )
    check_outputs(outs, [shape] * len(outs))
    return shape


def _input(name: str, array: ArrayArgument, per_group: bool, groups: int, product: Product) -> Matrix:
    shape = array.spec.shape
    if not per_group:
        if shape == (groups,) and broadcast(shape, product.shape) != product.shape and groups != product.m:
            raise ShapeError(f"{name} has shape {shape}; for one value a group, pass epilogue.per_group(x)")
        check_broadcasts(name, shape, product.shape)
        return replace(product.elementwise(array), batch_strides=(0,))
    if shape[:1] != (groups,) or broadcast(shape[1:], product.shape) != product.shape:
        raise ShapeError(
            f"{name} has shape {shape}, but must have one entry for each of the {groups} groups, "
            f"which broadcasts to the product's {product.shape}: such as {(groups, product.n)}"
        )
    entry = replace(array, spec=TensorSpec(shape[1:], array.spec.dtype, byte_strides=array.spec.byte_strides[1:]))
    return replace(product.elementwise(entry), batch_strides=(array.strides(len(shape))[0],))


def stacked_problem(
    a: ArrayArgument,
    b: ArrayArgument,
    indices: Indices,
    fusion: Fusion,
    per_group: Collection[int],
    outs: Sequence[Out],
    options: Options,
    second: ArrayArgument | None = None,
) -> tuple[Stacked, list[TensorSpec]]:
    """Poses the problem, and also returns the layout of each result.

    `per_group` holds the positions of the inputs that have an entry for each group. `second` makes `b` half of a pair.
    """
    a, b, second = multiplied_pair(a, b, second)
    groups, a_rows, n, k = stacked_extents(a.spec.shape, b.spec.shape)
    picks = _indices("gather", indices.gather, a_rows)
    product = Product((), picks.rows if picks else a_rows, n, k, has_rows=True, has_cols=True)
    ends = _indices(
        "offsets", indices.offsets, product.m, (groups, f"the {groups} matrices of b: the row where its group ends")
    )
    assert ends is not None
    writing = options.writing(indices.rows is not None, all(isinstance(out, ArrayArgument) for out in outs), fusion)
    shape = _check_destinations(outs, product, indices, fusion)
    rows = _indices("scatter", indices.rows, shape[0], (product.m, f"the product's {product.m} rows"))
    cols = _indices("scatter[1]", indices.cols, shape[1], (n, f"the product's {n} columns"))

    matrices = {}
    for name, array in fusion.named_arrays().items():
        is_bias = array in (fusion.bias, fusion.second_bias)
        bias_for_each = is_bias and len(array.spec.shape) > 1 and array.spec.shape[0] != 1
        matrices[array.position] = _input(name, array, bias_for_each or array.position in per_group, groups, product)
    fused = fuse(a.spec.dtype, common_type(b, second), k, fusion.settled(outs, product.shape), product.coordinate)
    results = fused.results(outs, shape)

    depth = k if groups else 0
    weights = replace(product, batch=(groups,)).right_operand(b, second)
    source = replace(matrix_of(a), cols=depth)
    if not source.row_major:  # it is read down its columns, from whichever row a group starts at
        source = replace(source, alignment=source.dtype.size)
    problem = Stacked(
        a=Gathered.of(source, picks),
        b=Operand(replace(weights.matrix, cols=depth), second=weights.second and replace(weights.second, cols=depth)),
        batch=(groups,),
        accumulator=fused.accumulator,
        epilogue=fused.graph,
        inputs=tuple(each if isinstance(each, Scalar) else matrices[each.position] for each in fused.inputs),
        outputs=tuple(map(matrix_of, results.stored)),
        sink=Scatter(picks=picks, rows=rows, cols=cols, writing=writing),
        precision=options.precision,
        aliased=options.aliased,
        batch_invariant=options.batch_invariant,
        deterministic=options.deterministic,
        ends=ends,
        end_row=product.m,
        with_vacant=writing is Writing.FILL,
    )
    as_matrix = replace(product, batch=(1,)).elementwise
    problem = with_one_layout(problem.reducing([each.seen(as_matrix) for each in results.reduced]))
    if not groups:  # every row is vacant, and a per-group input has no entry to read
        types = (fused.graph.nodes[output].dtype for output in fused.graph.outputs)
        problem = replace(problem.unpaired(), epilogue=Graph.converting(fused.accumulator, *types), inputs=())
    return problem, results.specs
