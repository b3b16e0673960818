"""`conv`, the convolution of a neural network's layer."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation
from anygemm.planning.request import Described, Objects, Parsed, Posed, Request, operand
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.spelling import Names
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.conv.arguments import ConvOptions, conv_geometry
from anygemm_builder.operations.conv.problem import conv_problem

from .fused import Epilogue, FusedOperation, fusion_of, parsed

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

_INTEGERS = int, numbers.Integral  # the first is much quicker to test for
_PADDING_NAMES = Names("padding", ("same", "valid"))


@public_operation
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
) -> Parsed:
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
        `out`, or a new array in the order of `x`, with K channels. With `channel_axis=1` it has its channels last in
        memory if `x` or `w` does, as in PyTorch.

    Example:
        >>> x, w = np.ones((1, 8, 8, 3), np.float32), np.ones((16, 3, 3, 3), np.float32)
        >>> y = ag.conv(x, w, stride=2, padding=1, bias=np.full(16, -20, np.float32), epilogue="relu")
        >>> y.shape, float(y[0, 1, 1, 0])
        ((1, 4, 4, 16), 7.0)
    """
    options = conv_options(stride, padding, dilation, groups, channel_axis)
    fusion, settings = (epilogue, epilogue_inputs, out, out_dtype), (backend, device, config, precision)
    return parsed(Conv(options), (x, w, bias), lambda: "that of x, with K channels", fusion, settings, stream)


def conv_options(stride: Steps, padding: Padding, dilation: Steps, groups: int, channel_axis: int) -> ConvOptions:
    if not isinstance(channel_axis, _INTEGERS):
        raise ArgumentError(
            f"channel_axis must be -1 for channels last, or 1 for PyTorch's order, not {channel_axis!r}"
        )
    stride, dilation = _steps("stride", stride), _steps("dilation", dilation)
    return ConvOptions(stride, _padding(padding), dilation, _integer("groups", groups, 1), int(channel_axis))


def _integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, _INTEGERS) or isinstance(value, bool) or not least <= int(value) < 2**31:
        raise ArgumentError(f"{name} must be made of integers from {least} to 2**31 - 1, but it has {value!r}")
    return int(value)


def _is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _steps(name: str, given: Any) -> int | tuple[int, ...]:
    return tuple(_integer(name, each, 1) for each in given) if _is_sequence(given) else _integer(name, given, 1)


def _padding(given: Any) -> str | int | tuple[tuple[int, int], ...]:
    if isinstance(given, str):
        if (name := _PADDING_NAMES.find(given)) is None:
            raise ArgumentError(f"padding is {given!r}, but the only names are 'same' and 'valid'; others take numbers")
        return name
    if not _is_sequence(given):
        return _integer("padding", given, 0)
    pairs = [each if _is_sequence(each) else (each, each) for each in given]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"padding is {given!r}, but each dimension takes a number or a pair (low, high)")
    return tuple((_integer("padding", low, 0), _integer("padding", high, 0)) for low, high in pairs)


def _is_channels_last(spec: TensorSpec) -> bool:
    """Whether an array in PyTorch's order has that memory format, which exists in two and three dimensions."""
    images, channels, *space = range(len(spec.shape))
    if len(space) < 2 or spec.shape[channels] < 2 or all(spec.shape[axis] == 1 for axis in space):
        return False
    strides = [abs(spec.byte_strides[axis]) for axis in (channels, *space[::-1], images) if spec.shape[axis] > 1]
    return strides[0] > 0 and strides == sorted(strides)


@dataclass(frozen=True)
class Conv(FusedOperation):
    options: ConvOptions
    keeps_format: bool = True
    """Whether a new result in PyTorch's order is channels-last in memory if an operand is."""

    names = ("x", "w", "bias")

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        x, w = operand("x", described[0]), operand("w", described[1])
        geometry, form = conv_geometry(x, w, self.options)
        fusion, outs = fusion_of(request, described, described[2])
        channels_last = self.keeps_format and form.channel_axis == 1 and any(map(_is_channels_last, (x.spec, w.spec)))
        return Posed(*conv_problem(geometry, form, fusion, outs, request.precision, aliased, channels_last))

    def with_row_major_results(self) -> "Conv":
        return replace(self, keeps_format=False)

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        return super().keywords(request, objects) | vars(self.options)
