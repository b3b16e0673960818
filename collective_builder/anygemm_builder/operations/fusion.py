"""Builds the typed graph of `epilogue(alpha * acc + beta * c + bias)`, and settles the result's types."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from anygemm_builder.epilogue.graph import BITWISE, COMPARISONS, Graph, GraphBuilder
from anygemm_builder.epilogue.tracing import IDENTITY, Trace, constant_value
from anygemm_builder.epilogue.whole_sums import WholeSumBuilder
from anygemm_builder.model.dtypes import (
    BF16,
    BOOL,
    F32,
    I16,
    I32,
    I64,
    MASK,
    U16,
    U32,
    U64,
    DType,
    product_type,
    widened,
)
from anygemm_builder.model.errors import ArgumentTypeError, EpilogueError, OutOfMemoryError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.problem.problem import Scalar

from .integer_sums import SumUses, whole_sum_type

Input = ArrayArgument | ScalarArgument
Out = ArrayArgument | int
"""An output: the caller's array, or the position among the arguments of one that is yet to be allocated."""


def out_name(index: int, count: int) -> str:
    return f"out[{index}]" if count > 1 else "out"


def check_outputs(outs: Sequence[Out], shape: Shape) -> None:
    if math.prod(shape) >= 2**60:
        raise OutOfMemoryError(f"the result, of shape {shape}, is larger than any memory; compute it in blocks")
    for index, out in enumerate(outs):
        if isinstance(out, ArrayArgument) and out.spec.shape != shape:
            raise ShapeError(
                f"{out_name(index, len(outs))} has shape {out.spec.shape}, but the result has shape {shape}"
            )


@dataclass(frozen=True)
class Fusion:
    """Everything that a call applies to the product: scaling, addends, the epilogue and the output types."""

    alpha: ScalarArgument | None = None
    beta: ScalarArgument | None = None
    """A beta of zero is given as None, so that `c` is not read."""
    c: Input | None = None
    bias: Input | None = None
    trace: Trace = IDENTITY
    inputs: Mapping[str, Input] = field(default_factory=dict)
    out_dtypes: Sequence[DType | None] = (None,)
    scales: tuple[ArrayArgument, ...] = ()
    """Those of two quantised operands whose codes are multiplied as plain arrays. They come before all else."""

    def named_arrays(self) -> dict[str, ArrayArgument]:
        named = {"c": self.c, "bias": self.bias} | {f"epilogue input {k!r}": v for k, v in self.inputs.items()}
        return {name: each for name, each in named.items() if isinstance(each, ArrayArgument)}

    def settled(self, outs: Sequence[Out], shape: object) -> "Fusion":
        """Checks that the epilogue uses every input, and returns a copy with the types of the caller's outputs."""
        used = {step.detail for step in self.trace.steps if step.op == "input"}
        for position, (name, given) in enumerate(self.inputs.items()):
            if position not in used:
                own = given.spec.shape if isinstance(given, ArrayArgument) else ()
                raise EpilogueError(
                    f"epilogue input {name!r} of shape {own} has no effect on the result of shape {shape}; "
                    "use it in the function, or leave it out"
                )
        out_dtypes = list(self.out_dtypes)
        for index, out in enumerate(outs):
            if isinstance(out, ArrayArgument):
                if out_dtypes[index] not in (None, out.spec.dtype):
                    raise ArgumentTypeError(
                        f"{out_name(index, len(outs))} is {out.spec.dtype}, but out_dtype is {out_dtypes[index]}; "
                        "give only one"
                    )
                out_dtypes[index] = out.spec.dtype
        return replace(self, out_dtypes=out_dtypes)


@dataclass(frozen=True)
class Fused:
    """A `Fusion` with its types settled: the graph that a kernel runs, and the arguments that it reads."""

    accumulator: DType
    graph: Graph
    inputs: tuple[ArrayArgument | Scalar, ...]
    out_dtypes: tuple[DType, ...]

    def results(self, outs: Sequence[Out], shape: Shape) -> list[ArrayArgument]:
        return [
            out if isinstance(out, ArrayArgument) else ArrayArgument(out, TensorSpec(shape, dtype))
            for out, dtype in zip(outs, self.out_dtypes, strict=True)
        ]


Coordinate = Callable[[GraphBuilder, str | int], int]
"""Adds the index along an axis of the result to a graph. The axis is "row", "col", "batch" or a number."""


def fuse(a: DType, b: DType, k: int, fusion: Fusion, coordinate: Coordinate) -> Fused:
    """Chooses the accumulator's type, and builds the graph. The rules are those of docs/precision.md."""
    product = product_type(a, b)
    usual = I64 if product is BOOL and k >= 2**31 else widened(product)
    if fusion.scales:
        return _Fuser(BF16, usual, fusion, coordinate).build()
    draft = _Fuser(product, usual, fusion, coordinate)
    fused = draft.build()
    if product.is_inexact:
        return fused

    # The draft shows what becomes of an integer sum, and so how much of it has to be kept.
    results = set(fused.out_dtypes)
    uses = SumUses.of(fusion.trace, draft.step_types, fused.out_dtypes)
    outgrows_product = uses.as_float or uses.highest_integer > product.highest
    fuser = partial(_Fuser, product, fusion=replace(fusion, out_dtypes=fused.out_dtypes), coordinate=coordinate)

    if results == {product} and (product is BOOL or not outgrows_product):
        return fuser(usual).build(narrow_sum=True) if product in (I16, U16, BOOL) else fused

    # Sums and products may wrap on the way to a 32-bit result: it is still right whenever it fits.
    to_32_bits = results == {I32} or (results == {U32} and product is U16)
    if product in (I16, U16, BOOL) and to_32_bits and fusion.trace == IDENTITY and not uses.as_float:
        plain = fuser(fused.out_dtypes[0]).build()
        if all(node.dtype.size <= 4 for node in plain.graph.nodes):
            return plain

    if outgrows_product or max(a.size, b.size) < 4:
        return fuser(whole_sum_type(a, b, k, uses, results), whole=outgrows_product).build()
    return fused


def _is_bool(given: Input) -> bool:
    return given.spec.dtype is BOOL if isinstance(given, ArrayArgument) else given.kind is bool


_KEEP_BOOLS = ("add", "multiply", "minimum", "maximum", "absolute", "where")
"""NumPy gives a bool for these if their operands are bools."""


class _Fuser:
    def __init__(
        self, product: DType, accumulator: DType, fusion: Fusion, coordinate: Coordinate, whole: bool = False
    ) -> None:
        """With `whole`, the integers that are computed from the sum do not wrap at 32 bits."""
        casts = [step.detail for step in fusion.trace.steps if step.op in ("cast", "astype")]
        asked = [accumulator, *casts, *filter(None, fusion.out_dtypes)]
        builder = WholeSumBuilder if whole else GraphBuilder
        self.graph = builder(double=any(dtype.needs_f64 for dtype in asked))
        self.product, self.accumulator, self.fusion, self.coordinate = product, accumulator, fusion, coordinate
        self.inputs: list[ArrayArgument | Scalar] = []
        self.step_types: list[DType] = []
        self.sum_is_logical = product is BOOL and all(_is_bool(each) for each in (fusion.c, fusion.bias) if each)
        self._counts: set[int] = set()
        """The values that NumPy would hold as bools, and that are held here as counts of true terms."""

    def build(self, narrow_sum: bool = False) -> Fused:
        """With `narrow_sum`, the sum takes the product's own type before the epilogue, as it does in NumPy."""
        graph, trace = self.graph, self.fusion.trace
        total = self._scaled_sum()
        if narrow_sum and graph.dtype(total).is_integer:
            total = graph.convert(total, MASK) if self.product is BOOL else graph.wrap(total, self.product)
        if self.sum_is_logical and graph.dtype(total).is_integer:
            self._counts.add(total)

        inputs = list(self.fusion.inputs.values())
        values: list[int] = []
        for step in trace.steps:
            args = [values[arg] for arg in step.args]
            match step.op:
                case "acc":
                    values.append(total)
                case "input":
                    values.append(self._input(inputs[step.detail]))
                case "constant":
                    values.append(graph.constant(constant_value(step)))
                case "row" | "col" | "batch":
                    values.append(self.coordinate(graph, step.op))
                case "axis":
                    values.append(self.coordinate(graph, step.detail))
                case "cast":
                    values.append(graph.convert(args[0], step.detail))
                case "astype":
                    values.append(graph.astype(args[0], step.detail))
                case _:
                    values.append(self._apply(step.op, args))
        self.step_types = [graph.dtype(value) for value in values]

        out_dtypes = tuple(
            asked or self._natural_type(trace.steps[output].op, values[output])
            for asked, output in zip(self.fusion.out_dtypes, trace.outputs, strict=True)
        )
        stored = [graph.convert(values[output], dtype) for output, dtype in zip(trace.outputs, out_dtypes, strict=True)]
        finished = graph.finish(stored)
        read = {node.detail for node in finished.nodes if node.op == "input"}
        kept = [at for at, each in enumerate(self.inputs) if at in read or isinstance(each, ArrayArgument)]
        return Fused(self.accumulator, finished.with_inputs(kept), tuple(self.inputs[at] for at in kept), out_dtypes)

    def _apply(self, op: str, args: list[int]) -> int:
        """Applies an operation. A bool product is a count to arithmetic, but a bool to logical operators."""
        graph, operands = self.graph, args[1:] if op == "where" else args
        all_bools = all(value in self._counts or graph.dtype(value).kind == "bool" for value in operands)
        if op in BITWISE or (op in COMPARISONS and all_bools):
            args = [graph.convert(value, MASK) if value in self._counts else value for value in args]
        result = graph.apply(op, *args)
        if op in _KEEP_BOOLS and all_bools:
            self._counts.add(result)
        return result

    def _scaled_sum(self) -> int:
        graph, fusion = self.graph, self.fusion
        total = graph.add("acc", self.accumulator)
        for scale in fusion.scales:
            total = graph.apply("multiply", graph.convert(total, F32), self._input(scale))
        # Nothing that ends up as a float may wrap on the way.
        if fusion.trace == IDENTITY and fusion.out_dtypes[0] and fusion.out_dtypes[0].is_inexact:
            total = graph.convert(total, graph.common_type([graph.to_register(total), graph.constant(0.0)]))
        total = self._scaled(fusion.alpha, total) if fusion.alpha else graph.to_register(total)
        if fusion.c and fusion.beta:
            c = graph.to_register(self._input(fusion.c))
            if graph.dtype(total).is_inexact or not isinstance(graph, WholeSumBuilder):
                _, c = graph.alike(total, c, wrap=True)
            total = graph.apply("add", total, self._scaled(fusion.beta, c))
        if fusion.bias:
            total = graph.apply("add", total, self._input(fusion.bias))
        return total

    def _scaled(self, factor: ScalarArgument, value: int) -> int:
        graph = self.graph
        value = graph.to_register(value)
        dtype = graph.dtype(value)
        if factor.kind not in (bool, int) and dtype.kind != "complex":
            scale = self._input(factor)
        elif isinstance(graph, WholeSumBuilder) and not dtype.is_inexact:
            scale = self._scalar(factor, U64 if dtype is U64 else I64)
            graph.add_factor(scale, self._scalar(factor, graph.real))
        else:  # the factor takes the type of what it scales, so that alpha=1 and alpha=1.0 share a kernel
            scale = self._scalar(factor, dtype)
        return graph.apply("multiply", scale, value)

    def _input(self, given: Input) -> int:
        graph = self.graph
        if isinstance(given, ArrayArgument):
            self.inputs.append(given)
            return graph.add("input", given.spec.dtype, detail=len(self.inputs) - 1)
        types: dict[type, DType] = {float: graph.real, complex: graph.complex}
        value = self._scalar(given, types.get(given.kind, I64))
        return graph.convert(value, MASK) if given.kind is bool else value

    def _scalar(self, given: ScalarArgument, dtype: DType) -> int:
        self.inputs.append(Scalar(given.position, dtype))
        return self.graph.add("input", dtype, detail=len(self.inputs) - 1)

    def _natural_type(self, op: str, value: int) -> DType:
        """Chooses the type of an output for which the caller asked for none."""
        dtype = self.graph.dtype(value)
        if dtype is MASK:
            return BOOL
        if op in ("cast", "astype"):
            return dtype
        if dtype.kind == "complex" or self.product.kind == "complex":
            return dtype if dtype.is_inexact else self.graph.real
        if dtype.is_inexact:
            return self.product if self.product.is_inexact else dtype
        if self.product is BOOL:  # the result stays bool only if all that is added to it is bool
            return BOOL if self.sum_is_logical and self.fusion.trace == IDENTITY else dtype
        return self.product
