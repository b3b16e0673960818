"""Checks the arguments of one of our functions, and runs its call in eager mode or under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm import ArgumentError, ArgumentTypeError
from anygemm.autodiff.calls import SECOND_B, Arguments, call_of, is_number
from anygemm.operations.fused import Epilogue, traced
from anygemm_builder.epilogue.tracing import Trace

from . import autocast, compiled
from .checks import check_tensors
from .framework import TORCH, is_unrecorded
from .repeats import Repeat
from .tapes import Turns

_NO_TURNS = Turns({})


class Running:
    """One call, from its arguments to its results. Its values may be changed until it is run."""

    def __init__(self, operation: str, given: Arguments, epilogue: Epilogue | Trace) -> None:
        values, names = given.values, [*given.names, *[f"epilogue input {x!r}" for x in given.inputs]]
        names += [f"out[{at}]" for at in range(given.outs)]
        check_tensors({names[at]: each for at, each in enumerate(values) if at < 2 or not is_number(each)})
        if not any(each.is_floating_point() or each.is_complex() for each in values[:2]):
            types = f"{names[0]} is {values[0].dtype} and {names[1]} is {values[1].dtype}"
            raise ArgumentTypeError(f"{types}, which have no gradients; use anygemm.{operation}")
        if isinstance(epilogue, str) and any(isinstance(each, Tensor) and each.is_complex() for each in values):
            raise ArgumentError("the product is complex, and activations are not; apply one to the result")
        if torch._C._is_any_autocast_enabled():
            values[0], values[1] = autocast.narrowed(values[0], values[1])
            if SECOND_B in given.names:
                at = given.names.index(SECOND_B)
                values[at] = autocast.narrowed(values[0], values[at])[1]

        self.operation, self.given, self.is_compiling = operation, given, torch.compiler.is_dynamo_compiling()
        self.epilogue: Any = epilogue
        ops: list[str] = []
        self.returns_tuple = False
        if not self.is_compiling:
            inputs = dict(zip(given.inputs, values[len(given.names) :], strict=False))
            if trace := traced(epilogue, inputs, lambda: "that of the product", SECOND_B in given.names):
                self.epilogue, ops, self.returns_tuple = trace, [step.op for step in trace.steps], trace.returns_tuple
        elif callable(epilogue):
            self.epilogue = compiled.steps_of(epilogue, given)
            ops, self.returns_tuple = [step[0] for step in self.epilogue[0]], self.epilogue[2]
        self.names_axes = "axis" in ops or "reduce" in ops
        """Whether the epilogue would notice a change in the result's axes."""

    def results(
        self, options: dict[str, Any], out_dtype: Any, repeat: Repeat | None, turns: Turns = _NO_TURNS
    ) -> Sequence[Tensor]:
        """The call's outs may be overwritten, where that saves a copy."""
        given = self.given
        if self.is_compiling:
            given = given._replace(values=turns.of_values(TORCH, given.values))
            return turns.of_results(TORCH, compiled.run(self.operation, given, options, self.epilogue, out_dtype))
        call = call_of(self.operation, given, options, self.epilogue, out_dtype)
        if repeat is None and turns == _NO_TURNS and not (call.outs and is_unrecorded(given.values)):
            repeat = Repeat.of_call(call, given.values)
        if repeat and not repeat.tape:
            repeat.learn(call, given.values, turns)
        if repeat and repeat.tape:
            return repeat.results()
        return turns.of_results(TORCH, TORCH.run_into(call, turns.of_values(TORCH, given.values)))

    def returned(self, results: Sequence[Tensor]) -> Any:
        return tuple(results) if self.returns_tuple else results[0]
