"""Turns a traced epilogue into the traced epilogue of its backward pass.

The backward pass recomputes what it can from the inputs and the stored outputs. What it cannot, the forward kernel
must store as further outputs: the accumulators, or what a reduction compares.
"""

from collections import Counter, defaultdict
from functools import lru_cache, reduce
from operator import add, or_
from typing import NamedTuple

from .derivatives import rules_of
from .expression import RECTIFIER, Expr, as_expr
from .graph import BITWISE, COMPARISONS
from .recorded import Recorded, in_order
from .reductions import Reducer
from .tracing import Trace, constant_value, trace_of

Leaf = tuple[str, int | None]
"""The operation and the detail of a step that a gradient ends at: an accumulator, or an input."""

INPUT, OUTPUT, GRADIENT, TIES = "input", "output", "gradient", "ties"


class Read(NamedTuple):
    """An array that the backward pass reads: an input or an output of the forward one, or an output's gradient.

    For a `max` or a `min`, `TIES` is how many elements reach it.
    """

    kind: str
    number: int


class Wanted(NamedTuple):
    """The sum of some leaves' gradients, added up along these axes."""

    leaves: tuple[Leaf, ...]
    axes: tuple[int, ...] = ()
    may_pass: bool = True
    """Whether the result may be an output's own gradient, with no kernel, if it turns out to equal that."""


class Stored(NamedTuple):
    """The forward outputs that the backward pass may take in place of the steps that gave them."""

    rounded: tuple[int, ...]
    """The outputs that are at least as wide as the product's type."""
    exact: tuple[int, ...]
    """The outputs that have the type in which the epilogue computes."""


class Backward(NamedTuple):
    trace: Trace
    reads: tuple[Read, ...]
    """The inputs of `trace`."""
    outputs: tuple[int | Read | None, ...]
    """For each wanted gradient: its place among the outputs of `trace`, or the gradient that it is, or else None."""
    missing: tuple[tuple[int, bool], ...]
    """The forward steps that must be stored first, and whether exactly. If there are any, `trace` cannot be run."""


class _Flow(NamedTuple):
    """A gradient that counts only where `mask` holds. Elsewhere it may be anything, NaN included."""

    gradient: Expr
    mask: Expr | None

    def masked(self) -> Expr:
        return self.gradient if self.mask is None else Expr("where", self.mask, self.gradient, 0)


@lru_cache(maxsize=512)
def following(trace: Trace, leaves: tuple[Leaf, ...]) -> frozenset[int]:
    """The steps that have a derivative with respect to any of the leaves."""
    found: set[int] = set()
    for position, step in enumerate(trace.steps):
        smooth = (arg for arg, rule in zip(step.args, rules_of(step), strict=True) if rule)
        if (step.op, step.detail) in leaves or not found.isdisjoint(smooth):
            found.add(position)
    return frozenset(found)


@lru_cache(maxsize=512)
def backward_of(trace: Trace, given: tuple[int, ...], wanted: tuple[Wanted, ...], stored: Stored) -> Backward:
    """The backward pass that computes the `wanted` gradients. `given` are the outputs that have a gradient."""
    forward = _Forward(trace, stored)
    reached = _propagate(forward, given, following(trace, tuple(leaf for each in wanted for leaf in each.leaves)))
    results: dict[Wanted, Expr] = {}
    places: dict[Wanted, int | Read] = {}
    for each in dict.fromkeys(wanted):
        if not (terms := [reached[leaf] for leaf in each.leaves if leaf in reached]):
            continue
        total = reduce(add, terms)
        if each.may_pass and not each.axes and total.op == "input" and not trace.reducers[total.detail.number]:
            places[each] = total.detail
        else:
            places[each] = len(results)
            results[each] = Expr("reduce", total, detail=Reducer("sum", each.axes)) if each.axes else total

    # Only now is it known which of the forward values are really used.
    used = in_order(tuple(results.values()))
    missing = tuple(dict.fromkeys(value.detail for value in used if value.op == "missing"))
    reads = tuple(dict.fromkeys(value.detail for value in used if value.op == "input"))
    for value in used:
        if value.op == "input":
            value.detail = reads.index(value.detail)
    return Backward(trace_of(tuple(results.values()), True), reads, tuple(map(places.get, wanted)), missing)


class _Forward:
    """The forward pass's values, as the backward pass can get them."""

    def __init__(self, trace: Trace, stored: Stored) -> None:
        self.trace, self.values = trace, list[Expr]()
        self._exact = {trace.outputs[output]: output for output in stored.exact}
        known = {trace.outputs[output]: output for output in stored.rounded} | self._exact
        # Wherever a side of a `where` is chosen, its value is that of the `where`. Elsewhere its gradient is masked.
        uses = Counter([*trace.outputs, *(arg for step in trace.steps for arg in step.args)])
        for position, step in reversed(list(enumerate(trace.steps))):
            if step.op == "where" and position in known:
                known |= {side: known[position] for side in step.args[1:] if uses[side] == 1}
        self.known = known
        for position in range(len(trace.steps)):
            self.values.append(self._value(position))

    def _value(self, position: int) -> Expr:
        step = self.trace.steps[position]
        if step.op == "constant":
            return as_expr(constant_value(step))
        if step.op == "input":
            return Expr("input", detail=Read(INPUT, step.detail))
        if position in self.known:
            return Expr("input", detail=Read(OUTPUT, self.known[position]))
        if step.op in ("acc", "reduce"):
            return Expr("missing", detail=(position, step.op == "reduce"))
        return Expr(step.op, *(self.values[arg] for arg in step.args), detail=step.detail)

    def exactly(self, position: int) -> Expr:
        if position in self._exact:
            return Expr("input", detail=Read(OUTPUT, self._exact[position]))
        return Expr("missing", detail=(position, True))

    def condition(self, position: int) -> Expr:
        """Where a `where` takes its first side. A rectifier counts 0 as negative, and a ReLU shows that itself."""
        steps, step = self.trace.steps, self.trace.steps[position]
        if step.detail == RECTIFIER:
            is_relu = steps[step.args[1]].op == "constant"
            return self.values[position if is_relu and position in self.known else step.args[2]] <= 0
        value = self.values[step.args[0]]
        return value if _is_bool(value) else value != 0


def _is_bool(value: Recorded) -> bool:
    return value.op in COMPARISONS or (value.op in BITWISE and all(map(_is_bool, value.args)))


def _joined(flows: list[_Flow]) -> _Flow:
    masks = [each.mask for each in flows]
    if all(mask is masks[0] for mask in masks):
        return _Flow(reduce(add, (each.gradient for each in flows)), masks[0])
    anywhere = None if any(mask is None for mask in masks) else reduce(or_, masks)
    return _Flow(reduce(add, (each.masked() for each in flows)), anywhere)


def _spread(forward: _Forward, output: int) -> Expr:
    """The gradient of a reduction's argument. Elements that tie for a `max` or a `min` share its gradient evenly."""
    position = forward.trace.outputs[output]
    step, gradient = forward.trace.steps[position], Expr("input", detail=Read(GRADIENT, output))
    if step.detail[0] == "sum":
        return gradient
    values, result = forward.exactly(step.args[0]), forward.exactly(position)
    if step.detail[0] == "logsumexp":
        return gradient * Expr("exp", values - result)
    return gradient / Expr("input", detail=Read(TIES, output)) * (values == result)


def _propagate(forward: _Forward, given: tuple[int, ...], live: frozenset[int]) -> dict[Leaf, Expr]:
    """Takes the outputs' gradients back through the `live` steps, and returns those of the leaves that they reach."""
    trace, flows, reached = forward.trace, defaultdict[int, list[_Flow]](list), {}
    for output in given:
        if (position := trace.outputs[output]) not in live:
            continue
        if trace.steps[position].op == "reduce":
            flows[trace.steps[position].args[0]].append(_Flow(_spread(forward, output), None))
        else:
            flows[position].append(_Flow(Expr("input", detail=Read(GRADIENT, output)), None))

    for position, step in reversed(list(enumerate(trace.steps))):
        if position not in flows:
            continue
        flow = _joined(flows[position])
        if not step.args:
            reached[step.op, step.detail] = flow.masked()
        elif step.op == "where":
            condition = forward.condition(position)
            for side, chosen in zip(step.args[1:], (condition, ~condition), strict=True):
                if side in live:
                    flows[side].append(_Flow(flow.gradient, chosen if flow.mask is None else flow.mask & chosen))
        else:
            values = [forward.values[each] for each in (position, *step.args)]
            for arg, rule in zip(step.args, rules_of(step), strict=True):
                if rule and arg in live:
                    flows[arg].append(_Flow(rule(flow.gradient, *values), flow.mask))
    return reached
