"""How one call does the work of a call that is mapped over an axis, as by `vmap`."""

from collections.abc import Sequence
from typing import Any

from anygemm_builder.epilogue.tracing import Trace

from .calls import SECOND_B, Call, is_number
from .framework import Framework
from .results import product_shape


def batched(framework: Framework, call: Call, values: Sequence[Any], mapped: Sequence[bool]) -> Sequence[Any] | None:
    """The results, with the mapped axis first, as it is in each `mapped` value. None if the caller has to loop."""
    count = next(each.shape[0] for each, is_it in zip(values, mapped, strict=True) if is_it)
    if not _is_the_same_in_a_batch(call.trace):
        return None
    if call.operation == "gemm":
        return _as_batch(framework, call, values, mapped, count)
    if call.operation not in ("conv", "nearest") or any(mapped[1:]):
        return None
    # Only x is mapped, so the mapped axis becomes more images or queries.
    x, others = values[0], [each for each in values[2:] if not is_number(each)]
    if x.ndim < 3 or any(each.ndim == x.ndim - 1 and each.shape[0] != 1 for each in others):
        return None
    results = framework.run(call, [x.reshape(count * x.shape[1], *x.shape[2:]), *values[1:]])
    return [each.reshape(*x.shape[:2], *each.shape[1:]) for each in results]


def _is_the_same_in_a_batch(trace: Trace) -> bool:
    """Whether no step would notice a new first axis."""
    counts_from_the_start = any(step.op == "axis" and step.detail >= 0 for step in trace.steps)
    return not (trace.uses("batch") or counts_from_the_start or any(x and max(x.axes) >= 0 for x in trace.reducers))


def _as_batch(
    framework: Framework, call: Call, values: Sequence[Any], mapped: Sequence[bool], count: int
) -> Sequence[Any] | None:
    values, mapped = list(values), list(mapped)
    shapes = [() if is_number(each) else tuple(each.shape[is_it:]) for each, is_it in zip(values, mapped, strict=True)]
    rank = len(product_shape(call, shapes))
    if min(len(shapes[0]), len(shapes[1])) < 2:
        return None
    rights = [1, *([call.names.index(SECOND_B)] if SECOND_B in call.names else [])]
    # The product itself needs the mapped axis, even if only an addend has it. A Pair's halves have it alike.
    for position in rights if any(mapped[at] for at in rights) else [0]:
        if not mapped[position]:
            values[position], mapped[position] = framework.broadcast(values[position], (count, *shapes[position])), True
    for position, shape in enumerate(shapes):
        if mapped[position] and len(shape) < rank:  # broadcasting matches axes from the right
            values[position] = values[position].reshape(count, *[1] * (rank - len(shape)), *shape)
    return framework.run(call, values)
