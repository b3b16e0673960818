"""Reads the fusion keywords that the operations share: `epilogue`, `epilogue_inputs`, `out` and `out_dtype`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from anygemm.epilogue import ACTIVATIONS, per_group
from anygemm.planning.request import Described, Given, Operation, Parsed, Request, fields_of
from anygemm_builder.epilogue.tracing import IDENTITY, SignatureMismatch, Trace, trace
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, EpilogueError
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.operations.fusion import Fusion, Out

Epilogue = str | Callable[..., Any] | None


@cache
def _named(name: str) -> Trace:
    return trace(ACTIVATIONS[name], ())


def traced(epilogue: Epilogue, inputs: Mapping[str, object] | None, shape: Callable[[], object]) -> Trace | None:
    """A function is traced on every call, because the variables that it captured may have changed."""
    if inputs is None:
        inputs = {}
    elif not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise ArgumentTypeError(
            "epilogue_inputs must be a dict from the function's parameter names to arrays or numbers"
        )
    if isinstance(epilogue, str):
        if epilogue not in ACTIVATIONS:
            raise ArgumentError(
                f"there is no epilogue named {epilogue!r}; pass a function, or one of {', '.join(ACTIVATIONS)}"
            )
        if not inputs:
            return _named(epilogue)
        epilogue = ACTIVATIONS[epilogue]
    elif epilogue is None and not inputs:
        return None
    elif epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue must be a name or a function, not {type(epilogue).__name__}")
    try:
        if epilogue is None:
            raise SignatureMismatch("there is no epilogue to take epilogue_inputs")
        return trace(epilogue, tuple(inputs))
    except SignatureMismatch as mismatch:
        given = ", ".join(f"{name!r} of shape {shape_of(value)}" for name, value in inputs.items()) or "nothing"
        raise EpilogueError(f"{mismatch}. The result has shape {shape()}, and epilogue_inputs holds {given}") from None


def shape_of(array: Any) -> tuple[int, ...]:
    if isinstance(array, per_group):
        return shape_of(array.values)
    if isinstance(array, list) and not all(np.isscalar(each) or isinstance(each, list) for each in array):
        return (len(array),)  # one array for each group
    return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)


def per_output(name: str, value: Any, epilogue: Trace | None) -> tuple[Any, ...]:
    """`out` or `out_dtype`, with one entry for each value that the epilogue returns."""
    if epilogue is None or not epilogue.returns_tuple:
        if isinstance(value, tuple):
            raise EpilogueError(
                f"{name} is a tuple, but there is one result; only an epilogue that returns a tuple has more"
            )
        return (value,)
    count = len(epilogue.outputs)
    if not isinstance(value, tuple | list) and (value is None or name == "out_dtype"):
        return (value,) * count
    if not isinstance(value, tuple | list) or len(value) != count:
        raise EpilogueError(
            f"the epilogue returns {count} values, so {name} must be a tuple of {count}; an entry may be None"
        )
    return tuple(value)


def fusion_of(request: Request, described: Sequence[Described], bias: Described) -> tuple[Fusion, list[Out]]:
    """From the arguments that follow the operation's own."""
    first_input, first_out = len(request.operation.names), len(described) - len(request.out_dtypes)
    inputs = {}
    for name, given in zip(request.input_names, described[first_input:first_out], strict=True):
        if given is None:
            raise EpilogueError(f"epilogue input {name!r} is None; it must be an array or a number")
        inputs[name] = given
    out_dtypes = [None if dtype is None else as_dtype(dtype, "out_dtype") for dtype in request.out_dtypes]
    outs = [out if isinstance(out, ArrayArgument) else at for at, out in enumerate(described) if at >= first_out]
    return Fusion(bias=bias, trace=request.trace or IDENTITY, inputs=inputs, out_dtypes=out_dtypes), outs


def rebound(request: Request, planned: Sequence[object], epilogue_inputs: Any = None, out: Any = None) -> list[object]:
    """The epilogue's inputs and the outputs of a plan's call."""
    if not isinstance(epilogue_inputs, Mapping | None):
        raise ArgumentTypeError("epilogue_inputs must be a dict")
    usual = planned[len(request.operation.names) :]
    inputs = dict(zip(request.input_names, usual, strict=False)) | dict(epilogue_inputs or {})
    if len(inputs) != len(request.input_names):
        raise EpilogueError(
            f"the plan's epilogue has the inputs {request.input_names}, but the call gives {tuple(inputs)}"
        )
    return [*inputs.values(), *per_output("out", out, request.trace)]


def parsed(operation: Operation, own: Sequence[object], given: Given, shape: str) -> Parsed:
    """`own` are the arguments that `operation` names, and `shape` describes the result for errors."""
    inputs = given.get("epilogue_inputs")
    trace = traced(given.get("epilogue"), inputs, lambda: shape)
    fields = fields_of(operation, given, trace, per_output("out_dtype", given.get("out_dtype"), trace))
    return fields, (*own, *(inputs or {}).values(), *per_output("out", given["out"], trace)), given["stream"]
