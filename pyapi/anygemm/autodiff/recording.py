"""The forward half of a gradient: the call that also stores what the backward pass needs, and what to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from anygemm_builder.epilogue import differentiation
from anygemm_builder.epilogue.differentiation import INPUT, OUTPUT, TIES, Leaf, Read, Stored, Wanted
from anygemm_builder.epilogue.tracing import IDENTITY, SECOND, Step, Trace
from anygemm_builder.model.dtypes import F32, F64, DType, product_type
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.shapes import Shape

from .calls import COLUMNS, SECOND_B, SECOND_BIAS, Call, is_number
from .framework import Framework
from .results import Kind, result_types

SUMS: tuple[Leaf, Leaf] = ("acc", None), ("acc", SECOND)
PLACEMENT = ("scatter", COLUMNS)
_INDICES = ("offsets", "gather", *PLACEMENT)


class Spec(NamedTuple):
    """What the backward pass knows of a value that has not been kept."""

    shape: Shape
    kind: Kind
    is_turned: bool = False


@dataclass(frozen=True, eq=False)
class Recording:
    """How to run a call so that the `needed` values can get their gradients."""

    call: Call
    needed: tuple[bool, ...]
    storing: Call
    """The call with further outputs. If `call` has outs and `is_placed_apart`, this one has none."""
    is_placed_apart: bool
    """Whether the results are scattered by a second call, as the first has outputs that must stay in order."""
    stored: Stored
    smooth: tuple[bool, ...]
    """For each result of `run`, whether it has a gradient."""
    kept_values: tuple[int, ...]
    kept_results: tuple[int, ...]
    """Among the results of `run`."""
    product: DType

    @property
    def first_stored(self) -> int:
        """Where the outputs of `storing` begin among the results of `run`."""
        return self.call.outs * self.is_placed_apart

    def run(self, framework: Framework, values: Sequence[Any]) -> Sequence[Any]:
        """Returns the results of the call, and then any others that were stored."""
        if not self.is_placed_apart:
            return framework.run(self.storing, values)
        own = {name: value for name, value in zip(self.call.names, values, strict=False) if name in _INDICES}
        unplaced = [each for name, each in zip(self.call.names, values, strict=False) if name not in PLACEMENT]
        results = framework.run(self.storing, [*unplaced, *values[len(self.call.names) : -self.call.outs]])
        rows, groups, outs = values[0].shape[0], values[1].shape[0], values[-self.call.outs :]
        return [*placed(framework, self.call, own, (rows, groups, results[0].shape[1]), results, outs), *results]


def placed(
    framework: Framework,
    call: Call,
    indices: dict[str, Any],
    extents: Shape,
    products: Sequence[Any],
    outs: Sequence[Any],
) -> Sequence[Any]:
    """Scatters or adds `products` as a grouped call would. `extents` are the rows of its `a`, its groups and its N."""
    (rows, groups, cols), count = extents, len(outs)
    trace = Trace(tuple(Step("input", (), at) for at in range(count)), tuple(range(count)), True)
    options, names = call.with_options("accumulate", "deterministic"), tuple(map(str, range(count)))
    placing = Call(call.operation, ("a", "b", *indices), options, trace, names, (), (None,) * count, count)
    empty = [framework.full(outs[0], shape, framework.dtype(outs[0])) for shape in ((rows, 0), (groups, 0, cols))]
    return framework.run(placing, [*empty, *indices.values(), *products[:count], *outs])


def leaves_of(call: Call, position: int) -> tuple[Leaf, ...]:
    """The leaves of the trace that a value flows into."""
    if position >= len(call.names):
        return (("input", position - len(call.names)),) if position < len(call.names) + len(call.inputs) else ()
    name = call.names[position]
    if name in (SECOND_B, SECOND_BIAS):
        return SUMS[1:]
    is_first_only = position == 1 or SECOND_B not in call.names or (name == "bias" and SECOND_BIAS in call.names)
    return () if name in ("alpha", "beta", *_INDICES) else SUMS[:1] if is_first_only else SUMS


def spec_of(framework: Framework, value: Any) -> Spec:
    if is_number(value):
        return Spec((), type(value))
    return Spec(tuple(value.shape), framework.dtype(value), framework.is_turned(value))


@lru_cache(maxsize=1024)
def recording_of(call: Call, kinds: tuple[Kind, ...], needed: tuple[bool, ...]) -> Recording:
    if call.operation == "nearest":
        raise ArgumentError(
            "nearest has no gradient; stop the gradient of its arguments, and compute the distances from the indices"
        )
    trace, dtypes = call.trace, result_types(call, kinds)
    if trace.steps != IDENTITY.steps and any(_is_complex(each) for each in (*kinds, *dtypes)):
        raise ArgumentError("an epilogue of complex values has no gradient; apply the function to the result")
    leaves = tuple(dict.fromkeys(leaf for at, is_it in enumerate(needed) if is_it for leaf in leaves_of(call, at)))
    live, product = differentiation.following(trace, leaves), product_type(*kinds[:2])  # type: ignore[arg-type]
    exact = F64 if F64 in (product, *dtypes) or any(step.detail is F64 for step in trace.steps) else F32
    given = tuple(at for at, output in enumerate(trace.outputs) if output in live and dtypes[at].is_inexact)
    real = differentiation.following(trace, (*SUMS, *leaves))  # an input's gradient may need the sums' values

    def backward(trace: Trace, dtypes: Sequence[DType]) -> tuple[Stored, differentiation.Backward]:
        floats = [(at, dtype) for at, dtype in enumerate(dtypes) if trace.outputs[at] in real and dtype.is_inexact]
        rounded = tuple(at for at, dtype in floats if dtype is product or dtype.size > product.size)
        stored = Stored(rounded, tuple(at for at, dtype in floats if dtype is exact))
        return stored, differentiation.backward_of(trace, given, tuple(Wanted((leaf,)) for leaf in leaves), stored)

    further = dict(sorted(backward(trace, dtypes)[1].missing))  # an exact copy serves for a rounded one too
    further_dtypes = [exact if is_exact or not product.is_inexact else product for is_exact in further.values()]
    trace = Trace(trace.steps, (*trace.outputs, *further), True) if further else trace
    stored, found = backward(trace, (*dtypes, *further_dtypes))
    storing = call._replace(trace=trace, out_dtypes=(*dtypes, *further_dtypes)) if further else call

    read = {(OUTPUT if each.kind == TIES else each.kind, each.number) for each in found.reads}
    outputs = sorted(number for kind, number in read if kind == OUTPUT)
    is_placed_apart = bool(call.outs and outputs)
    smooth = [at in given or at >= len(dtypes) for at in range(len(trace.outputs))]
    placed_smooth = [
        is_it or is_needed for is_it, is_needed in zip(smooth, needed[len(needed) - call.outs :], strict=False)
    ]
    if is_placed_apart:
        storing, smooth = _unplaced(storing)._replace(out_dtypes=(*dtypes, *further_dtypes)), placed_smooth + smooth
    elif call.outs:
        smooth = placed_smooth
    kept_values = _kept_values(call, kinds, needed, found.reads)
    kept_results = tuple(call.outs * is_placed_apart + each for each in outputs)
    return Recording(call, needed, storing, is_placed_apart, stored, tuple(smooth), kept_values, kept_results, product)


def _is_complex(kind: Kind) -> bool:
    return kind.kind == "complex" if isinstance(kind, DType) else kind is complex


def _unplaced(call: Call) -> Call:
    names = tuple(each for each in call.names if each not in PLACEMENT)
    marked = tuple(at - len(call.names) + len(names) for at in call.marked)  # they all come after the indices
    return call._replace(names=names, marked=marked, options=call.with_options("precision", "batch_invariant"), outs=0)


def _kept_values(call: Call, kinds: Sequence[Kind], needed: Sequence[bool], reads: Sequence[Read]) -> tuple[int, ...]:
    """The arrays that the backward pass reads. Each operand is read only for the other's gradient."""
    rights = [1, *([call.names.index(SECOND_B)] if SECOND_B in call.names else [])]
    kept = [*[0] * any(needed[at] for at in rights), *(rights if needed[0] else [])]
    kept += [at for at, name in enumerate(call.names) if name in ("alpha", "beta", *_INDICES)]
    kept += [len(call.names) + each.number for each in reads if each.kind == INPUT]
    return tuple(at for at in kept if isinstance(kinds[at], DType))
