"""Builds the typed graph of `epilogue(alpha * acc + beta * c + bias)`, and settles the result's types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from anygemm_builder.epilogue.graph import BITWISE, COMPARISONS, Graph, GraphBuilder
from anygemm_builder.epilogue.reductions import POSITIONS, Reducer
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
from anygemm_builder.model.errors import ArgumentTypeError, EpilogueError
from anygemm_builder.model.shapes import Shape, check_broadcasts
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.problem.problem import Scalar

from .integer_sums import SumUses, whole_sum_type
from .results import Out, Reduced, Results, check_outputs, out_name

Input = ArrayArgument | ScalarArgument


@dataclass(frozen=True)
class Fusion:
    """Everything that a call applies to the product: scaling, addends, the epilogue and the output types."""

    alpha: ScalarArgument | None = None
    beta: ScalarArgument | None = None
    """A beta of zero is given as None, so that `c` is not read."""
    c: Input | None = None
    bias: Input | None = None
    second_bias: Input | None = None
    """For the second product of a pair, if that has one of its own."""
    trace: Trace = IDENTITY
    inputs: Mapping[str, Input] = field(default_factory=dict)
    out_dtypes: Sequence[DType | None] = (None,)
    """The type asked for each output, or None. After `settled`, a reduction's entry is the type it combines in."""
    reduced_dtypes: Sequence[DType | None] = ()
    """After `settled`, the type asked for each output, which is what a reduction's result is stored as."""
    scales: tuple[ArrayArgument, ...] = ()
    """The scales of two quantised operands whose codes are multiplied as plain arrays. They are applied first."""

    def named_arrays(self) -> dict[str, ArrayArgument]:
        named = {"c": self.c, "bias": self.bias, "the second bias": self.second_bias}
        named |= {f"epilogue input {k!r}": v for k, v in self.inputs.items()}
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
        return self.with_types_of(outs)

    def with_types_of(self, outs: Sequence[Out]) -> "Fusion":
        """A copy whose output types are those of the caller's `out` arrays, where there are any."""
        out_dtypes = list(self.out_dtypes)
        for index, out in enumerate(outs):
            if isinstance(out, ArrayArgument):
                if out_dtypes[index] not in (None, out.spec.dtype):
                    raise ArgumentTypeError(
                        f"{out_name(index, len(outs))} is {out.spec.dtype}, but out_dtype is {out_dtypes[index]}; "
                        "give only one"
                    )
                out_dtypes[index] = out.spec.dtype
        combined = [_combined_in(*each) for each in zip(self.trace.reducers, out_dtypes, strict=True)]
        return replace(self, out_dtypes=combined, reduced_dtypes=out_dtypes)

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each output."""
        return [each.over(shape).remaining(shape) if each else shape for each in self.trace.reducers]

    def check(self, outs: Sequence[Out], shape: Shape) -> None:
        for name, array in self.named_arrays().items():
            check_broadcasts(name, array.spec.shape, shape)
        check_outputs(outs, self.shapes(shape))


def _combined_in(reducer: Reducer | None, asked: DType | None) -> DType | None:
    """The type that an output's values leave the graph in, if the caller's choice of a type decides that."""
    if reducer is None or asked is None:
        return asked
    if reducer.rule in POSITIONS and asked not in (I32, I64):
        raise ArgumentTypeError(f"ep.{reducer.rule} gives indices, which must be int64 or int32, not {asked}")
    return asked if asked.needs_f64 and reducer.rule == "sum" else None


@dataclass(frozen=True)
class Fused:
    """A `Fusion` with its types settled: the graph that a kernel runs, and the arguments that it reads."""

    accumulator: DType
    graph: Graph
    """The typed epilogue. Its stored outputs come first, and then the values that are reduced."""
    inputs: tuple[ArrayArgument | Scalar, ...]
    out_dtypes: tuple[DType, ...]
    """The type that the graph gives for each output. This and the next two are in the epilogue's own order."""
    result_dtypes: tuple[DType, ...]
    """The type of each array that the caller gets. It differs from the graph's only for a reduction."""
    reducers: tuple[Reducer | None, ...]

    def results(self, outs: Sequence[Out], shape: Shape) -> Results:
        """The array of each output, which is either the caller's or a new one of the right shape."""
        found = Results([], [], [])
        for out, dtype, result_dtype, traced in zip(
            outs, self.out_dtypes, self.result_dtypes, self.reducers, strict=True
        ):
            reducer = traced.over(shape) if traced else None
            spec = TensorSpec(reducer.remaining(shape) if reducer else shape, result_dtype)
            array = out if isinstance(out, ArrayArgument) else ArrayArgument(out, spec)
            found.arrays.append(array)
            if reducer:
                found.reduced.append(Reduced.of(reducer, dtype, array, shape))
            else:
                found.stored.append(array)
        return found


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
    """Builds the graph of a `Fusion` for one choice of accumulator."""

    def __init__(
        self, product: DType, accumulator: DType, fusion: Fusion, coordinate: Coordinate, whole: bool = False
    ) -> None:
        """With `whole`, the integers that are computed from the sum do not wrap at 32 bits."""
        casts = [step.detail for step in fusion.trace.steps if step.op in ("cast", "astype")]
        asked = [accumulator, *casts, *filter(None, (*fusion.out_dtypes, *fusion.reduced_dtypes))]
        builder = WholeSumBuilder if whole else GraphBuilder
        self.graph = builder(double=any(dtype.needs_f64 for dtype in asked))
        self.product, self.accumulator, self.fusion, self.coordinate = product, accumulator, fusion, coordinate
        self.inputs: list[ArrayArgument | Scalar] = []
        self.step_types: list[DType] = []
        self.sum_is_logical = product is BOOL and all(
            _is_bool(each) for each in (fusion.c, fusion.bias, fusion.second_bias) if each
        )
        self._counts: set[int] = set()
        """The values that NumPy would hold as bools, and that are held here as counts of true terms."""

    def build(self, narrow_sum: bool = False) -> Fused:
        """Builds the graph.

        With `narrow_sum`, the sum takes the product's own type before the epilogue, as it does in NumPy.
        """
        graph, trace = self.graph, self.fusion.trace
        inputs = list(self.fusion.inputs.values())
        self._sum(None, narrow_sum)  # so that c and bias are inputs, and come first, whatever the epilogue uses
        values: list[int] = []
        for step in trace.steps:
            args = [values[arg] for arg in step.args]
            match step.op:
                case "acc":
                    values.append(self._sum(step.detail, narrow_sum))
                case "reduce":
                    values.append(self._combined(step.detail[0], args[0]))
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
        reducers = tuple(trace.reducers)
        finished = graph.finish(stored).with_outputs(sorted(range(len(stored)), key=lambda at: bool(reducers[at])))
        read = {node.detail for node in finished.nodes if node.op == "input"}
        kept = [at for at, each in enumerate(self.inputs) if at in read or isinstance(each, ArrayArgument)]
        result_dtypes = tuple(
            self._reduced_type(index, values, dtype) if reducers[index] else dtype
            for index, dtype in enumerate(out_dtypes)
        )
        used = tuple(self.inputs[at] for at in kept)
        return Fused(self.accumulator, finished.with_inputs(kept), used, out_dtypes, result_dtypes, reducers)

    def _sum(self, which: int | None, narrow_sum: bool) -> int:
        """The value that the epilogue is given: the accumulator, or with `which` the second of a pair."""
        graph, total = self.graph, self._scaled_sum(which)
        if narrow_sum and graph.dtype(total).is_integer:
            total = graph.convert(total, MASK) if self.product is BOOL else graph.wrap(total, self.product)
        if self.sum_is_logical and graph.dtype(total).is_integer:
            self._counts.add(total)
        return total

    def _is_logical(self, value: int) -> bool:
        return value in self._counts or self.graph.dtype(value).kind == "bool"

    def _combined(self, rule: str, value: int) -> int:
        """A value in the type that a reduction combines it in."""
        graph = self.graph
        value = graph.convert(graph.convert(value, MASK), I32) if self._is_logical(value) else graph.to_register(value)
        dtype = graph.dtype(value)
        if dtype.kind == "complex" and rule != "sum":
            raise EpilogueError(f"complex values have no {rule}; apply ep.{rule} to .real, .imag or abs()")
        if rule == "sum" and dtype.is_integer:
            return graph.convert(value, U64 if dtype.kind == "uint" else I64)
        return graph.convert(value, graph.real) if rule == "logsumexp" else value

    def _reduced_type(self, index: int, values: list[int], combined: DType) -> DType:
        trace, asked = self.fusion.trace, self.fusion.reduced_dtypes[index]
        step = trace.steps[trace.outputs[index]]
        rule = step.detail[0]
        if combined.kind == "complex" and asked and asked.kind != "complex":
            raise EpilogueError(f"a complex sum cannot be stored as {asked}; choose a complex type, or take .real")
        is_logical = rule in ("max", "min") and self._is_logical(values[step.args[0]])
        return asked or (I64 if rule in POSITIONS else BOOL if is_logical else combined)

    def _apply(self, op: str, args: list[int]) -> int:
        """Applies an operation. A bool product is a count to arithmetic, but a bool to logical operators."""
        graph, operands = self.graph, args[1:] if op == "where" else args
        all_bools = all(map(self._is_logical, operands))
        if op in BITWISE or (op in COMPARISONS and all_bools):
            args = [graph.convert(value, MASK) if value in self._counts else value for value in args]
        result = graph.apply(op, *args)
        if op in _KEEP_BOOLS and all_bools:
            self._counts.add(result)
        return result

    def _scaled_sum(self, which: int | None) -> int:
        graph, fusion = self.graph, self.fusion
        total = graph.add("acc", self.accumulator, detail=which)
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
        if bias := (which and fusion.second_bias) or fusion.bias:
            total = graph.apply("add", total, self._input(bias))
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
            return graph.add("input", given.spec.dtype, detail=self._place_of(given))
        types: dict[type, DType] = {float: graph.real, complex: graph.complex}
        value = self._scalar(given, types.get(given.kind, I64))
        return graph.convert(value, MASK) if given.kind is bool else value

    def _scalar(self, given: ScalarArgument, dtype: DType) -> int:
        return self.graph.add("input", dtype, detail=self._place_of(Scalar(given.position, dtype)))

    def _place_of(self, given: ArrayArgument | Scalar) -> int:
        if given not in self.inputs:
            self.inputs.append(given)
        return self.inputs.index(given)

    def _natural_type(self, op: str, value: int) -> DType:
        """Chooses the type of an output for which the caller asked for none."""
        dtype = self.graph.dtype(value)
        if dtype is MASK:
            return BOOL
        if op in ("cast", "astype", "reduce"):
            return dtype
        if dtype.kind == "complex" or self.product.kind == "complex":
            return dtype if dtype.is_inexact else self.graph.real
        if dtype.is_inexact:
            return self.product if self.product.is_inexact else dtype
        if self.product is BOOL:  # the result stays bool only if all that is added to it is bool
            return BOOL if self.sum_is_logical and self.fusion.trace == IDENTITY else dtype
        return self.product
