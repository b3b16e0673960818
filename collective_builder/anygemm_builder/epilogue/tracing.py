"""Runs an epilogue function once on traced values, and keeps what it did."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from anygemm_builder.model.errors import EpilogueError

from .expression import MAX_SIZE, TRANSCENDENTAL, VOCABULARY, Expr, as_expr, too_large, tracing
from .fingerprints import fingerprint
from .recorded import Recorded, in_order
from .reductions import Reducer

PARAMETER_BYTES = 4096
"""The most that a kernel's parameters may take, on any device."""
_SMALLEST_ARRAY_BYTES = 24


def too_many_arrays(inputs: int, outputs: int) -> EpilogueError:
    return EpilogueError(
        f"the epilogue's {inputs} inputs and {outputs} outputs exceed the limit of {PARAMETER_BYTES} bytes for a "
        "kernel's parameters, which is about 70 arrays; split it over several calls"
    )


class Step(NamedTuple):
    """One operation of a trace. Its `args` are the positions of earlier steps."""

    op: str
    args: tuple[int, ...]
    detail: Any


class Trace(NamedTuple):
    """An epilogue with no types yet. Two functions that compute the same way have equal traces."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    returns_tuple: bool

    def uses(self, *ops: str) -> bool:
        """Whether any step is one of `ops`."""
        return any(step.op in ops for step in self.steps)

    @property
    def reducers(self) -> list[Reducer | None]:
        """For each output, the reduction that it is; or None if it is stored."""
        steps = (self.steps[output] for output in self.outputs)
        return [Reducer(*step.detail) if step.op == "reduce" else None for step in steps]


SECOND = 1
IDENTITY = Trace((Step("acc", (), None),), (0,), False)


_MOST_KEPT = 512
_kept: dict[Hashable, Trace] = {}


def current_trace(function: Callable[..., Any], names: tuple[str, ...], paired: bool = False) -> Trace:
    """The function's trace. It is traced only if its code, or some value that it reads, is new."""
    before = fingerprint(function)
    if before is not None and (kept := _kept.get((before, names, paired))):
        return kept
    traced = trace(function, names, paired)
    if before is not None and fingerprint(function) == before:  # or else it changes what it reads
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[before, names, paired] = traced
    return traced


def trace(function: Callable[..., Any], names: Sequence[str], paired: bool = False) -> Trace:
    """Calls `function(acc, **inputs)`. An input's steps carry its position in `names`, never the name.

    With `paired` it is given two accumulators, and the step of the second has the detail `SECOND`.
    """
    outer, tracing.steps_left = tracing.steps_left, 50 * MAX_SIZE
    try:
        inputs = {name: Expr("input", detail=position) for position, name in enumerate(names)}
        result = _call(function, [Expr("acc"), *[Expr("acc", detail=SECOND)] * paired], inputs)
        returns_tuple = isinstance(result, tuple | list)
        values = tuple(result) if returns_tuple else (result,)
        if len(values) * _SMALLEST_ARRAY_BYTES > PARAMETER_BYTES:  # the emitter makes the exact check
            raise too_many_arrays(len(names), len(values))
        if not values or any(value is None for value in values):
            raise EpilogueError("the epilogue returned nothing; it must return a value, or a tuple of them")
        outputs = tuple(map(as_expr, values))
    finally:
        tracing.steps_left = outer
    return checked(trace_of(outputs, returns_tuple))


def trace_of(outputs: tuple[Recorded, ...], returns_tuple: bool) -> Trace:
    """The steps that give these values. Equal steps are merged."""
    positions: dict[Step, int] = {}
    position_of: dict[int, int] = {}
    for expr in in_order(outputs):
        # Constants are compared as text. As numbers 1 equals 1.0, 0.0 equals -0.0, and NaN does not equal itself.
        detail = (type(expr.detail), repr(expr.detail)) if expr.op == "constant" else expr.detail
        step = Step(expr.op, tuple(position_of[id(arg)] for arg in expr.args), detail)
        position_of[id(expr)] = positions.setdefault(step, len(positions))
    return Trace(tuple(positions), tuple(position_of[id(output)] for output in outputs), returns_tuple)


def checked(found: Trace) -> Trace:
    """A user's trace, if a kernel can take it."""
    if sum(8 if step.op in TRANSCENDENTAL else 1 for step in found.steps if step.args) > MAX_SIZE:
        raise too_large()
    if found.uses("array"):
        raise EpilogueError("the epilogue uses an array from outside; pass it in epilogue_inputs")
    return found


def _call(function: Callable[..., Any], sums: Sequence[Expr], inputs: Mapping[str, Expr]) -> Any:
    try:
        return function(*sums, **inputs)
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise
        # This is how other libraries refuse an argument that is not one of their arrays.
        check_signature(function, tuple(inputs), len(sums))
        raise EpilogueError(f"the epilogue could not be traced ({error}); {VOCABULARY}") from error


def replay(recorded: Trace, acc: Expr, inputs: Sequence[Any], coordinate: Callable[[Step], Expr]) -> Any:
    """Repeats a trace on one block of a result. `coordinate` gives the value of each step that is an index."""
    values: list[Any] = []
    for step in recorded.steps:
        op = step.op
        if op in ("acc", "input"):
            values.append(acc if op == "acc" else inputs[step.detail])
        elif op in ("row", "col", "batch", "axis"):
            values.append(coordinate(step))
        elif op == "constant":
            values.append(constant_value(step))
        else:
            values.append(Expr(op, *(values[arg] for arg in step.args), detail=step.detail))
    results = tuple(values[output] for output in recorded.outputs)
    return results if recorded.returns_tuple else results[0]


def constant_value(step: Step) -> complex:
    kind, text = step.detail
    value: complex = text == "True" if kind is bool else kind(text)
    return value


class SignatureMismatch(EpilogueError):
    """The function's parameters do not match its inputs. The caller adds the arrays' shapes to the message."""


def check_signature(function: Callable[..., Any], names: Sequence[str], sums: int = 1) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-ins have no signature
        return
    try:
        signature.bind(*[None] * sums, **dict.fromkeys(names))
    except TypeError as mismatch:
        first = "the accumulator" if sums == 1 else "the two accumulators of a Pair"
        raise SignatureMismatch(
            f"the epilogue is called with {first} and then epilogue_inputs by name, but it takes {signature}: "
            f"{mismatch}"
        ) from None
