"""A call of an operation, apart from its values, in a form that a framework can keep in its graph."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from anygemm.epilogue import per_group
from anygemm.operations.convolution import conv
from anygemm.operations.fused import Epilogue, per_output, traced
from anygemm.operations.gemm import gemm
from anygemm.operations.grouped import grouped_gemm
from anygemm.operations.nearest import nearest
from anygemm.operations.pairs import SECONDS, Pair
from anygemm.operations.segments import segment_products
from anygemm.planning import stored
from anygemm_builder.epilogue.tracing import IDENTITY, Trace
from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.errors import ArgumentError

FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (gemm, conv, grouped_gemm, segment_products, nearest)
}
SECOND_B, SECOND_BIAS = SECONDS
COLUMNS = "scatter[1]"
_FORMAT = 1
"""Of a call's text, which an exported graph holds."""


class Call(NamedTuple):
    """A call's *values* are its arrays and numbers. In order: those of `names`, those of `inputs`, and the `outs`."""

    operation: str
    names: tuple[str, ...]
    """The operation's own arguments that have a value. The two operands come first."""
    options: tuple[tuple[str, Any], ...] = ()
    """Its other keywords."""
    trace: Trace = IDENTITY
    inputs: tuple[str, ...] = ()
    marked: tuple[int, ...] = ()
    """The positions of the values that have an entry for each group."""
    out_dtypes: tuple[DType | None, ...] = (None,)
    outs: int = 0
    """How many arrays the results are scattered into or added to. The results are new, and those are left alone."""

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)

    def with_options(self, *names: str) -> tuple[tuple[str, Any], ...]:
        """Those of its options that have these names."""
        return tuple(each for each in self.options if each[0] in names)

    def run(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Runs it on arrays that nothing is tracing."""
        results = FUNCTIONS[self.operation](**self.keywords(values))
        return results if isinstance(results, tuple) else (results,)

    def keywords(self, values: Sequence[Any]) -> dict[str, Any]:
        """The arguments of the public function. It writes to the `outs` in place."""
        if self.marked:
            values = [per_group(each) if at in self.marked else each for at, each in enumerate(values)]
        found = dict(zip(self.names, values, strict=False))
        found.update(self.options)
        for first, second in (("b", SECOND_B), ("bias", SECOND_BIAS)):
            if second in found:
                found[first] = Pair(found[first], found.pop(second))
        if COLUMNS in found:
            found["scatter"] = found["scatter"], found.pop(COLUMNS)
        if self.trace is not IDENTITY:
            found["epilogue"] = self.trace
        if self.inputs:
            found["epilogue_inputs"] = dict(zip(self.inputs, values[len(self.names) :], strict=False))
        several = self.trace.returns_tuple
        if any(self.out_dtypes):
            found["out_dtype"] = self.out_dtypes if several else self.out_dtypes[0]
        if self.outs:
            found["out"] = tuple(values[-self.outs :]) if several else values[-1]
        return found


class Arguments(NamedTuple):
    """A call's values, and what a `Call` needs to know of them."""

    values: list[Any]
    names: tuple[str, ...]
    inputs: tuple[str, ...]
    marked: tuple[int, ...]
    outs: int


def flattened(own: Mapping[str, Any], inputs: Mapping[str, Any] | None, out: Any = None) -> Arguments:
    """Takes Pairs, tuples and marks apart. `torch.compile` follows this function."""
    named = {}
    for name, given in own.items():
        if isinstance(given, Pair) and name in ("b", "bias"):
            named[name], named[name + ".second"] = given.first, given.second
        elif isinstance(given, tuple) and name == "scatter" and len(given) == 2:
            named[name], named[COLUMNS] = given
        elif given is not None or len(named) < 2:
            named[name] = given
    outs = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    values = [*named.values(), *(inputs.values() if inputs else ()), *outs]
    marked = tuple([at for at, each in enumerate(values) if isinstance(each, per_group)])
    for at in marked:
        values[at] = values[at].values
    return Arguments(values, tuple(named), tuple(inputs or ()), marked, len(outs))


def call_of(
    operation: str, given: Arguments, options: Mapping[str, Any], epilogue: Epilogue | Trace, out_dtype: Any = None
) -> Call:
    """Traces the epilogue. The options must be hashable."""
    inputs = dict(zip(given.inputs, given.values[len(given.names) :], strict=False))
    is_paired = SECOND_B in given.names
    trace = traced(epilogue, inputs, lambda: "that of the product", is_paired) or IDENTITY
    dtypes = tuple([each and as_dtype(each, "out_dtype") for each in per_output("out_dtype", out_dtype, trace)])
    return Call(operation, given.names, tuple(options.items()), trace, given.inputs, given.marked, dtypes, given.outs)


def is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex))


def filled(numbers: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """A call's values. `numbers` has None in the place of each array."""
    rest = iter(arrays)
    return [next(rest) if each is None else each for each in numbers]


def to_text(call: Call, numbers: Sequence[Any]) -> str:
    """A Python literal, which is only ever parsed. Numbers are spelled out, as a literal has no infinity or NaN."""
    spelled = [None if each is None else (type(each).__name__, repr(each)) for each in numbers]
    return repr((_FORMAT, stored.to_plain(tuple(call)), spelled))


@lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Call, tuple[Any, ...]]:
    number, *parts = ast.literal_eval(text)
    if number != _FORMAT:
        raise ArgumentError(f"this graph holds a call in format {number}, which needs a newer release of anygemm")
    fields, spelled = parts
    call = Call(*stored.from_plain(fields))
    call = call._replace(
        trace=IDENTITY if call.trace == IDENTITY else call.trace,
        out_dtypes=tuple(each and as_dtype(each) for each in call.out_dtypes),
    )
    return call, tuple(each and stored.number_from(*each) for each in spelled)
