"""Describes a call while `torch.compile` traces its caller.

The epilogue function itself is called, so that the compiler notices all that it reads. What it did is then handed
as constants to a function that the compiler does not look into.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from anygemm.autodiff.calls import SECOND_B, Arguments, call_of, to_text
from anygemm_builder.epilogue.expression import Expr, as_expr
from anygemm_builder.epilogue.recorded import Recorded
from anygemm_builder.epilogue.reductions import Reducer
from anygemm_builder.epilogue.tracing import SECOND, checked, trace_of
from anygemm_builder.model.dtypes import as_dtype

Steps = tuple[tuple[tuple[str, tuple[int, ...], Any], ...], tuple[int, ...], bool]
"""Each operation with the positions of its arguments and its detail; the outputs; and whether they are a tuple."""


def steps_of(function: Any, given: Arguments) -> Steps:
    """Calls an epilogue on placeholders, and lists what it did as plain tuples."""
    sums = [Expr("acc"), Expr("acc", detail=SECOND)] if SECOND_B in given.names else [Expr("acc")]
    returned = function(*sums, **{name: Expr("input", detail=at) for at, name in enumerate(given.inputs)})
    is_tuple, steps = isinstance(returned, (tuple, list)), []
    seen: list[Recorded] = []

    def position(value: Recorded) -> int:
        for at, earlier in enumerate(seen):
            if earlier is value:
                return at
        steps.append((value.op, tuple([position(each) for each in value.args]), _plain_detail(value)))
        seen.append(value)
        return len(seen) - 1

    outputs = tuple([position(as_expr(each)) for each in (returned if is_tuple else [returned])])
    return tuple(steps), outputs, is_tuple


def _plain_detail(value: Recorded) -> Any:
    if value.op in ("cast", "astype"):
        return value.detail.name
    return (value.detail.rule, value.detail.axes) if value.op == "reduce" else fixed(value.detail)


def fixed(value: Any) -> Any:
    """Builds the numbers in a value into the graph, as constants that the compiler guards."""
    if isinstance(value, (tuple, list)):
        return tuple([fixed(each) for each in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _text(operation: str, given: tuple[Any, ...], options: tuple[Any, ...], epilogue: Any, out_dtype: Any) -> str:
    if isinstance(epilogue, tuple):
        values: list[Expr] = []
        for op, args, detail in epilogue[0]:
            detail = as_dtype(detail) if op in ("cast", "astype") else Reducer(*detail) if op == "reduce" else detail
            values.append(Expr(op, *(values[at] for at in args), detail=detail))
        epilogue = checked(trace_of(tuple(values[at] for at in epilogue[1]), epilogue[2]))
    return to_text(call_of(operation, Arguments(*given), dict(options), epilogue, out_dtype), given[0])


# As `torch.compiler.assume_constant_result` does, but with no import of the compiler.
vars(_text).update(_dynamo_marked_constant=True)


def run(operation: str, given: Arguments, options: dict[str, Any], epilogue: Any, out_dtype: Any) -> Sequence[Tensor]:
    """Puts a call into the graph as one operator. `epilogue` is a name, `Steps` or None."""
    tensors, numbers, varies = [], [], False
    for each in given.values:
        if not isinstance(each, Tensor) and not isinstance(each, complex) and not has_static_value(each):
            # Arithmetic is the only way into a tensor that keeps a number out of the graph's guards.
            dtype = torch.float64 if isinstance(each, float) else torch.int64
            each, varies = torch.ones((), dtype=dtype, device="cpu") * each, True
        if isinstance(each, Tensor):
            tensors.append(each)
        numbers.append(None if isinstance(each, Tensor) else fixed(each))
    described = tuple(numbers), given.names, given.inputs, given.marked, given.outs
    text = _text(operation, described, fixed(list(options.items())), epilogue, out_dtype)
    return (torch.ops.anygemm.call_with_numbers if varies else torch.ops.anygemm.call)(tensors, text)  # type: ignore[no-any-return]
