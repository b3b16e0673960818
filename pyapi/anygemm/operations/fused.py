"""Reads the fusion keywords that the operations share: `epilogue`, `epilogue_inputs`, `out` and `out_dtype`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.epilogue import ACTIVATIONS, activation_name, per_group
from anygemm.planning.request import Described, Objects, Operation, Parsed, Request, named_arguments
from anygemm_builder.epilogue.reductions import POSITIONS
from anygemm_builder.epilogue.tracing import IDENTITY, SignatureMismatch, Trace, current_trace, trace
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import ArgumentTypeError, EpilogueError
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.operations.fusion import Fusion
from anygemm_builder.operations.results import Out

from .pairs import MISPLACED, Pair, Paired, seconds_of

Epilogue = str | Callable[..., Any] | None


@cache
def named_trace(name: str) -> Trace:
    """The trace of an activation that is given by name."""
    return trace(ACTIVATIONS[name], ())


def checked_inputs(inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """`epilogue_inputs` as a mapping, which may be empty."""
    if inputs is None:
        return {}
    if not isinstance(inputs, (dict, Mapping)) or not all(isinstance(name, str) for name in inputs):
        raise ArgumentTypeError(
            "epilogue_inputs must be a dict from the function's parameter names to arrays or numbers"
        )
    return inputs


def traced(
    epilogue: Epilogue | Trace, inputs: Mapping[str, object] | None, shape: Callable[[], object], paired: bool = False
) -> Trace | None:
    """Checks and traces an epilogue, with the present values of the variables that it captured.

    `shape` gives the result's shape, for errors. It returns None if there is no epilogue.
    """
    if isinstance(epilogue, Trace):  # from a pickled plan, or a framework's graph
        return epilogue
    inputs = {} if inputs is None else checked_inputs(inputs)
    if paired and (epilogue is None or isinstance(epilogue, str)):
        raise EpilogueError(
            "with a Pair, the epilogue must be a function of both products, such as lambda g, u: ep.silu(g) * u"
        )
    if isinstance(epilogue, str):
        name = epilogue if epilogue in ACTIVATIONS else activation_name(epilogue)
        if not inputs:
            return named_trace(name)
        epilogue = ACTIVATIONS[name]
    elif epilogue is None and not inputs:
        return None
    elif epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue must be a name or a function, not {type(epilogue).__name__}")
    try:
        if epilogue is None:
            raise SignatureMismatch("there is no epilogue to take epilogue_inputs")
        return current_trace(epilogue, tuple(inputs), paired)
    except SignatureMismatch as mismatch:
        given = ", ".join(f"{name!r} of shape {shape_of(value)}" for name, value in inputs.items()) or "nothing"
        raise EpilogueError(f"{mismatch}. The result has shape {shape()}, and epilogue_inputs holds {given}") from None


def flag(name: str, value: object) -> bool:
    """Reads the argument `name`, which must be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def shape_of(array: Any) -> tuple[int, ...]:
    """The shape of any argument, without copying it to the host."""
    if isinstance(array, per_group):
        return shape_of(array.values)
    if isinstance(array, list) and not all(np.isscalar(each) or isinstance(each, list) for each in array):
        return (len(array),)  # one array for each group
    return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)


def per_output(name: str, value: Any, epilogue: Trace | None) -> tuple[Any, ...]:
    """Turns the value of `out` or of `out_dtype` into a tuple, with an entry for each result of the epilogue."""
    if epilogue is None or not epilogue.returns_tuple:
        if isinstance(value, tuple):
            raise EpilogueError(
                f"{name} is a tuple, but there is one result; only an epilogue that returns a tuple has more"
            )
        return (value,)
    count = len(epilogue.outputs)
    if value is None:
        return (None,) * count
    if not isinstance(value, tuple | list) and name == "out_dtype":
        return _one_type_for_all(value, epilogue)
    if not isinstance(value, tuple | list) or len(value) != count:
        raise EpilogueError(
            f"the epilogue returns {count} values, so {name} must be a tuple of {count}; an entry may be None"
        )
    return tuple(value)


def _one_type_for_all(dtype: object, epilogue: Trace) -> tuple[object, ...]:
    """Spreads a single `out_dtype` over several results.

    It applies to the results that are not reductions. If all are reductions, it applies to those that are not indices.
    """
    reducers = epilogue.reducers
    stores = not all(reducers)
    return tuple(None if each and (stores or each.rule in POSITIONS) else dtype for each in reducers)


def fusion_of(request: Request, described: Sequence[Described], bias: Described) -> tuple[Fusion, list[Out]]:
    """Describes the epilogue and the outputs to the builder, from the objects that follow the operation's own."""
    first_input, first_out = len(request.operation.names), len(described) - len(request.out_dtypes)
    inputs = {}
    for name, given in zip(request.input_names, described[first_input:first_out], strict=True):
        if given is None:
            raise EpilogueError(f"epilogue input {name!r} is None; it must be an array or a number")
        inputs[name] = given
    out_dtypes = [None if dtype is None else as_dtype(dtype, "out_dtype") for dtype in request.out_dtypes]
    second_bias = seconds_of(request.operation, described)[1]
    fusion = Fusion(
        bias=bias, second_bias=second_bias, trace=request.trace or IDENTITY, inputs=inputs, out_dtypes=out_dtypes
    )
    return fusion, outs_of(described, first_out)


def outs_of(described: Sequence[Described], first_out: int) -> list[Out]:
    """Each output as an array, or as its position if it is yet to be allocated."""
    return [out if isinstance(out, ArrayArgument) else at for at, out in enumerate(described) if at >= first_out]


def parsed(
    operation: Operation,
    own: Objects,
    shape: Callable[[], object],
    fusion: tuple[Epilogue, Mapping[str, Any] | None, Any, Any],
    settings: tuple[str, DeviceLike, Config | None, str],
    stream: object,
) -> Parsed:
    """Puts a call together. `own` are the objects that `operation` names, and `shape` describes the result for errors.

    `fusion` is (epilogue, epilogue_inputs, out, out_dtype), and `settings` is (backend, device, config, precision).
    """
    epilogue, inputs, out, out_dtype = fusion
    try:
        trace, inputs = traced(epilogue, inputs, shape, isinstance(operation, Paired)), inputs or {}
    except EpilogueError:  # the cause may be a Pair in the wrong place, with an epilogue of two products
        for name, given in zip(operation.names, own, strict=True):
            if isinstance(given, Pair):
                raise ArgumentTypeError(f"{name} {MISPLACED}") from None
        raise
    fields = (operation, trace, tuple(inputs), per_output("out_dtype", out_dtype, trace), *settings)
    return fields, (*own, *inputs.values(), *per_output("out", out, trace)), stream


class FusedOperation(Operation):
    """An operation that takes the fusion keywords."""

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        own = named_arguments(self.names, planned, args, keywords)
        given = keywords.get("epilogue_inputs")
        if not isinstance(given, Mapping | None):
            raise ArgumentTypeError("epilogue_inputs must be a dict")
        inputs = dict(zip(request.input_names, planned[len(own) :], strict=False)) | dict(given or {})
        if len(inputs) != len(request.input_names):
            raise EpilogueError(
                f"the plan's epilogue has the inputs {request.input_names}, but the call gives {tuple(inputs)}"
            )
        return (*own, *inputs.values(), *per_output("out", keywords.get("out"), request.trace))

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        dtypes = tuple(None if each is None else as_dtype(each) for each in request.out_dtypes)
        outs = objects[-len(dtypes) :]
        inputs = dict(zip(request.input_names, objects[len(self.names) :], strict=False))
        own = dict(zip(self.names, objects, strict=False))
        results = {"out": outs, "out_dtype": dtypes} if request.package else {"out": outs[0], "out_dtype": dtypes[0]}
        return own | results | {"epilogue": request.trace, "epilogue_inputs": inputs or None}
