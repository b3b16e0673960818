"""Turns the arguments of a framework's functions into those of a `Call`. `torch.compile` follows these functions."""

from typing import Any

import numpy as np

from anygemm.operations.convolution import conv_options
from anygemm.operations.fused import checked_inputs, flag
from anygemm.operations.pairs import Pair
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.problem.problem import PRECISION_NAMES

from .calls import SECOND_B, Arguments, flattened, is_number


def settings(precision: str, **flags: bool) -> dict[str, Any]:
    """The options that differ from their defaults."""
    found: dict[str, Any] = {name: True for name, value in flags.items() if value is not False and flag(name, value)}
    if precision != "ieee":
        found["precision"] = PRECISION_NAMES.read(precision)
    return found


def plain_numbers(given: Arguments) -> Arguments:
    """With Python's own number for each of NumPy's."""
    for at, each in enumerate(given.values):
        if isinstance(each, np.generic):
            given.values[at] = each.item()
    return given


def gemm_arguments(a: Any, b: Any, c: Any, alpha: Any, beta: Any, bias: Any, inputs: Any) -> Arguments:
    """The `alpha` and `beta` of a plain product are left out."""
    for name, number in (("alpha", alpha), ("beta", 1 if beta is None else beta)):
        if not isinstance(number, (int, float, np.integer, np.floating)):
            raise ArgumentTypeError(f"{name} must be a real number; to scale by an array, pass that in epilogue_inputs")
    if c is None and beta is not None and beta != 0:
        raise ArgumentError(f"beta is {beta!r}, but there is no c to scale")
    own = {"a": a, "b": b, "bias": bias, "c": c, "beta": None if c is None else 1 if beta is None else beta}
    own["alpha"] = None if isinstance(alpha, int) and alpha == 1 else alpha
    return plain_numbers(flattened(own, checked_inputs(inputs)))


def with_matrices(given: Arguments) -> tuple[int, ...]:
    """Gives each vector operand an axis of length 1. Returns the axes that this adds to the result."""
    values, added = given.values, []
    if min(values[0].ndim, values[1].ndim) != 1:
        return ()
    rights = [1, *([given.names.index(SECOND_B)] if SECOND_B in given.names else [])]
    addends = [at for at in range(2, len(values)) if at not in rights and not is_number(values[at]) and values[at].ndim]
    if values[1].ndim == 1:
        for at in rights + addends:
            values[at] = values[at][..., None]
        added.append(-1)
    if values[0].ndim == 1:
        for at in [0, *addends]:
            values[at] = values[at][..., None, :]
        added.append(-2)
    return tuple(added)


def conv_arguments(x: Any, w: Any, bias: Any, inputs: Any) -> Arguments:
    return plain_numbers(flattened({"x": x, "w": w, "bias": bias}, checked_inputs(inputs)))


def check_layer(input: Any, weight: Any) -> None:
    shape = tuple((weight.first if isinstance(weight, Pair) else weight).shape)
    if len(shape) not in (1, 2) or shape[-1:] != tuple(input.shape[-1:]):
        raise ShapeError(
            f"input has shape {tuple(input.shape)}, so weight must be (output features, its last extent), "
            f"but it has shape {shape}"
        )


def conv_settings(stride: Any, padding: Any, dilation: Any, groups: int, channel_axis: int) -> dict[str, Any]:
    read = conv_options(stride, padding, dilation, groups, channel_axis)
    steps = {"stride": read.stride, "padding": read.padding, "dilation": read.dilation}
    return steps | {"groups": read.groups, "channel_axis": read.channel_axis}


def grouped_arguments(own: dict[str, Any], inputs: Any, out: Any, accumulate: bool) -> Arguments:
    if own["offsets"] is None:
        raise ArgumentTypeError("this grouped_gemm takes only the stacked form; pass one a, one b and offsets")
    if (own["scatter"] is not None or accumulate) and out is None:
        raise ArgumentError("scatter and accumulate=True leave or add to what out holds, so they need out; pass zeros")
    if own["scatter"] is None and not accumulate and out is not None:
        raise ArgumentError("out is only for scatter and accumulate=True here; use the result")
    return plain_numbers(flattened(own, checked_inputs(inputs), out))
