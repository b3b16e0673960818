"""`conv` and `convolve2d`."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import dispatch
from anygemm.planning.request import Described, Given, Operation, Parsed, Request, named_arguments, operand
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.conv.arguments import MODES, ConvOptions, conv_geometry, convolve2d_geometry
from anygemm_builder.operations.conv.problem import conv_problem
from anygemm_builder.problem.problem import Problem

from .fused import Epilogue, fusion_of, parsed, rebound

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def conv(
    x: Any,
    w: Any,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    channel_axis: int = -1,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Any:
    """Computes `epilogue(correlate(x, w) + bias)` in 1 to 3 dimensions, as a neural network's layer does.

    Args:
        x: N images of C channels, as (N, *space, C).
        w: K filters, one for each output channel, as (K, *taps, C / groups).
        stride, dilation: A number, or one for each dimension.
        padding: Of zeros. A number, one for each dimension, `((low, high), ...)`, "valid" or "same".
        groups: Into how many independent parts the channels are split. `groups=C` is depthwise.
        channel_axis: 1 for PyTorch's order, in which x is (N, C, *space) and w is (K, C / groups, *taps).
        bias: One value for each output channel, or an array that broadcasts against the result.
        epilogue, epilogue_inputs: As for `gemm`. `epilogue.col` is the output channel.
        out, out_dtype, backend, device, stream, config, precision: As for `gemm`.

    Returns:
        `out`, or a new array in the order of `x`, with K channels.
    """
    return dispatch(*parse_conv(locals()))


def convolve2d(
    image: Any,
    kernel: Any,
    mode: str = "full",
    *,
    out: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> Any:
    """Convolves two 2-D arrays, with the shapes and centring of `scipy.signal.convolve2d` and zeros outside.

    Args:
        image, kernel: (height, width) arrays with any strides. For a 1-D filter, pass `k[None, :]` or `k[:, None]`.
        mode: "full" for wherever the two overlap, "same" for the middle of that in the image's shape, or "valid"
            for where the kernel is wholly inside.
        out, backend, device, stream, config, precision: As for `gemm`.
    """
    return dispatch(*parse_convolve2d(locals()))


def _integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) < 2**31:
        raise ArgumentError(f"{name} must be made of integers from {least} to 2**31 - 1, but it has {value!r}")
    return int(value)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _steps(name: str, given: Any) -> int | tuple[int, ...]:
    return tuple(_integer(name, each, 1) for each in given) if _is_sequence(given) else _integer(name, given, 1)


def _padding(given: Any) -> str | int | tuple[tuple[int, int], ...]:
    if isinstance(given, str):
        if given not in ("same", "valid"):
            raise ArgumentError(f"padding is {given!r}, but the only names are 'same' and 'valid'; others take numbers")
        return given
    if not _is_sequence(given):
        return _integer("padding", given, 0)
    pairs = [each if _is_sequence(each) else (each, each) for each in given]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"padding is {given!r}, but each dimension takes a number or a pair (low, high)")
    return tuple((_integer("padding", low, 0), _integer("padding", high, 0)) for low, high in pairs)


def parse_conv(given: Given) -> Parsed:
    if not isinstance(axis := given["channel_axis"], numbers.Integral):
        raise ArgumentError(f"channel_axis must be -1 for channels last, or 1 for PyTorch's order, not {axis!r}")
    stride, dilation = (_steps(name, given[name]) for name in ("stride", "dilation"))
    options = ConvOptions(
        stride, _padding(given["padding"]), dilation, _integer("groups", given["groups"], 1), int(axis)
    )
    return parsed(Conv(options), [given[name] for name in Conv.names], given, "that of x, with K channels")


def parse_convolve2d(given: Given) -> Parsed:
    if not isinstance(mode := given["mode"], str) or mode not in MODES:
        raise ArgumentError(f"there is no mode {mode!r}; there are {', '.join(map(repr, MODES))}")
    return parsed(Convolve2d(mode), (given["image"], given["kernel"]), given, "(height, width)")


class _Convolution(Operation):
    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        return (*named_arguments(self.names, planned, args, keywords), *rebound(request, planned, **keywords))


@dataclass(frozen=True)
class Conv(_Convolution):
    options: ConvOptions

    names = ("x", "w", "bias")

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        geometry, order = conv_geometry(operand("x", described[0]), operand("w", described[1]), self.options)
        return conv_problem(geometry, order, *fusion_of(request, described, described[2]), request.precision, aliased)


@dataclass(frozen=True)
class Convolve2d(_Convolution):
    mode: str

    names = ("image", "kernel")

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        geometry = convolve2d_geometry(operand("image", described[0]), operand("kernel", described[1]), self.mode)
        return conv_problem(geometry, "plain", *fusion_of(request, described, None), request.precision, aliased)
