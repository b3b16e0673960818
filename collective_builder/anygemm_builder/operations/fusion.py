"""Builds the typed graph of `epilogue(alpha * acc + beta * c + bias)`, and settles the result's types."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from anygemm_builder.epilogue.graph import Graph, GraphBuilder
from anygemm_builder.epilogue.tracing import IDENTITY, Trace, constant_value
from anygemm_builder.model.dtypes import BOOL, I16, I64, MASK, U16, U64, DType, product_type, widened
from anygemm_builder.model.errors import ArgumentTypeError, EpilogueError, OutOfMemoryError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.problem.problem import Scalar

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
    product = product_type(a, b)
    accumulator = widened(product)
    # Whoever asks for a 64-bit integer result does so to avoid a sum that wraps at 32.
    asks_for_64_bits = I64 in fusion.out_dtypes or U64 in fusion.out_dtypes
    if not product.is_inexact and (asks_for_64_bits or (product is BOOL and k >= 2**31)):
        accumulator = U64 if a.kind == b.kind == "uint" and U64 in (product, *fusion.out_dtypes) else I64

    fused = _Fuser(product, accumulator, fusion, coordinate).build(narrow_sum=False)
    # Narrow sums are kept in 32 bits. If every result is of the narrow type too, it wraps as NumPy's does.
    if product in (I16, U16, BOOL) and set(fused.out_dtypes) == {product}:
        return _Fuser(product, accumulator, fusion, coordinate).build(narrow_sum=True)
    return fused


def _is_bool(given: Input) -> bool:
    return given.spec.dtype is BOOL if isinstance(given, ArrayArgument) else given.kind is bool


class _Fuser:
    def __init__(self, product: DType, accumulator: DType, fusion: Fusion, coordinate: Coordinate) -> None:
        casts = [step.detail for step in fusion.trace.steps if step.op in ("cast", "astype")]
        asked = [accumulator, *casts, *filter(None, fusion.out_dtypes)]
        self.graph = GraphBuilder(double=any(dtype.needs_f64 for dtype in asked))
        self.product, self.accumulator, self.fusion, self.coordinate = product, accumulator, fusion, coordinate
        self.inputs: list[ArrayArgument | Scalar] = []

    def build(self, narrow_sum: bool) -> Fused:
        graph, trace = self.graph, self.fusion.trace
        total = self._scaled_sum()
        if narrow_sum and graph.dtype(total).is_integer:
            total = graph.convert(total, MASK) if self.product is BOOL else graph.wrap(total, self.product)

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
                    values.append(graph.apply(step.op, *args))

        out_dtypes = tuple(
            asked or self._natural_type(trace.steps[output].op, values[output])
            for asked, output in zip(self.fusion.out_dtypes, trace.outputs, strict=True)
        )
        stored = [graph.convert(values[output], dtype) for output, dtype in zip(trace.outputs, out_dtypes, strict=True)]
        return Fused(self.accumulator, graph.finish(stored), tuple(self.inputs), out_dtypes)

    def _scaled_sum(self) -> int:
        graph, fusion = self.graph, self.fusion
        total = graph.add("acc", self.accumulator)
        # Nothing that ends up as a float may wrap on the way.
        if fusion.trace == IDENTITY and fusion.out_dtypes[0] and fusion.out_dtypes[0].is_inexact:
            total = graph.convert(total, graph.common_type([graph.to_register(total), graph.constant(0.0)]))
        total = self._scaled(fusion.alpha, total) if fusion.alpha else graph.to_register(total)
        if fusion.c and fusion.beta:
            _, c = graph.alike(total, graph.to_register(self._input(fusion.c)), wrap=True)
            total = graph.apply("add", total, self._scaled(fusion.beta, c))
        if fusion.bias:
            total = graph.apply("add", total, self._input(fusion.bias))
        return total

    def _scaled(self, factor: ScalarArgument, value: int) -> int:
        value = self.graph.to_register(value)
        dtype = self.graph.dtype(value)
        # A factor takes the type of what it scales if it can, so that alpha=1 and alpha=1.0 share a kernel.
        fits = factor.kind in (bool, int) or dtype.kind == "complex"
        scale = self._scalar(factor, dtype) if fits else self._input(factor)
        return self.graph.apply("multiply", scale, value)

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
            logical = all(_is_bool(each) for each in (self.fusion.c, self.fusion.bias) if each)
            return BOOL if logical and self.fusion.trace == IDENTITY else dtype
        return self.product
