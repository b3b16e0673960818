"""Turns the arguments of `conv` into a geometry. An error names each dimension by its meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygemm_builder.model.errors import ArgumentError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.problem.geometry import Axis, Geometry, Source

from .result import Form

_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


@dataclass(frozen=True)
class ConvOptions:
    """The keywords of `conv`. A single stride, padding or dilation applies to every dimension."""

    stride: int | tuple[int, ...]
    padding: str | int | tuple[tuple[int, int], ...]
    dilation: int | tuple[int, ...]
    groups: int
    channel_axis: int


def _layouts(rank: int, channels_first: bool) -> tuple[str, str]:
    """Spells out the axes of x and of w, for error messages."""
    space = ", ".join(_NAMES[rank])
    taps = "taps" if rank == 1 else ", ".join(f"{name} taps" for name in _NAMES[rank])
    return (f"(N, C, {space})", f"(K, C, {taps})") if channels_first else (f"(N, {space}, C)", f"(K, {taps}, C)")


def check_ranks(x: Shape, w: Shape, channels_first: bool) -> None:
    if not 3 <= len(x) <= 5:
        add = "x[None, None]" if channels_first else "x[None, ..., None]"
        hint = f"; for one channel of one image or signal, pass {add}, or use convolve2d" if len(x) < 3 else ""
        raise ShapeError(
            f"x has shape {x}, but must have images, 1 to 3 dimensions and channels, "
            f"as in {_layouts(2, channels_first)[0]}{hint}"
        )
    if len(w) != len(x):
        x_layout, w_layout = _layouts(len(x) - 2, channels_first)
        hint = "for a single image, pass x[None]" if len(w) == len(x) + 1 else "add axes of length 1 with None"
        raise ShapeError(
            f"x has shape {x}, read as {x_layout}, so w must be {w_layout} with K output channels, "
            f"but it has shape {w}; {hint}"
        )


def _check_channels(x: Shape, w: Shape, groups: int, channels_first: bool) -> None:
    own, other = (1, -1) if channels_first else (-1, 1)
    x_layout, w_layout = _layouts(len(x) - 2, channels_first)
    if w[own] * groups != x[own]:
        if w[other] * groups == x[other]:
            hint = f"both fit the other channel order: pass channel_axis={other}"
        elif x[own] in (w[other] * groups, w[-2] * groups):
            to_ours = "moveaxis(w, (-1, -2), (0, 1))" if channels_first else "moveaxis(w, -1, 0)"
            hints = {
                f"if w is in the other channel order, pass moveaxis(w, {other}, {own})": w[other],
                f"if w is (*taps, C, K), as in Keras and JAX, pass {to_ours}": w[-2],
            }
            hint = "; ".join(text for text, channels in hints.items() if channels * groups == x[own])
        elif w[own] and x[own] and x[own] % w[own] == 0 and w[0] % (x[own] // w[own]) == 0:
            hint = f"for each filter to see {w[own]} of them, pass groups={x[own] // w[own]}"
        else:
            hint = f"x is read as {x_layout}, and the output channels K come first in w"
        each = f" in each of {groups} groups" if groups > 1 else ""
        raise ShapeError(
            f"w has shape {w}, which as {w_layout} means {w[own]} input channels{each}, but x has {x[own]}; {hint}"
        )
    if w[0] % groups:
        raise ShapeError(
            f"w has shape {w}, so {w[0]} output channels, which cannot be shared evenly between {groups} groups"
        )


def _for_each(name: str, given: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(given, tuple):
        return (given,) * rank
    if len(given) != rank:
        hint = "; for a low and a high side, nest them: ((low, high),)" if name == "padding" and rank == 1 else ""
        raise ArgumentError(
            f"{name} has {len(given)} entries, but needs one for each of ({', '.join(_NAMES[rank])}), "
            f"or a single number{hint}"
        )
    return given


def _padded(axis: Axis, padding: Any) -> Axis:
    if padding == "same":
        if axis.stride != 1:
            raise ArgumentError(f"padding='same' needs a stride of 1, not {axis.stride}; give the padding as numbers")
        padding = (axis.reach - 1) // 2, axis.reach // 2
    elif padding == "valid":
        padding = 0
    return replace(axis, padding=padding if isinstance(padding, tuple) else (padding, padding))


def _check_fits(axis: Axis, name: str, w: Shape) -> None:
    if not axis.taps:
        raise ShapeError(f"w has shape {w}, so its {name} has no taps; it needs at least one")
    if axis.reach > axis.size + sum(axis.padding):
        spread = f" ({axis.taps} taps with a dilation of {axis.dilation})" if axis.dilation > 1 else ""
        raise ShapeError(
            f"w has shape {w}, so the filter's {name} is {axis.reach}{spread}, larger than the padded input's "
            f"{axis.size + sum(axis.padding)} ({axis.size} with padding {axis.padding}); pad more, "
            "or check the order of the axes"
        )


def _channels_last(array: ArrayArgument, channels_first: bool) -> tuple[list[int], list[int]]:
    """Returns an array's extents and strides, with the channel axis moved to the end."""
    shape, strides = list(array.spec.shape), array.strides(len(array.spec.shape))
    if channels_first:
        shape.append(shape.pop(1))
        strides.append(strides.pop(1))
    return shape, strides


def conv_axes(sizes: Sequence[int], taps: Sequence[int], given: ConvOptions) -> tuple[Axis, ...]:
    """Each dimension of space, for an input of these sizes."""
    rank = len(sizes)
    strides, dilations = _for_each("stride", given.stride, rank), _for_each("dilation", given.dilation, rank)
    paddings = _for_each("padding", given.padding, rank)
    return tuple(_padded(Axis(sizes[i], taps[i], strides[i], dilations[i]), paddings[i]) for i in range(rank))


def conv_geometry(x: ArrayArgument, w: ArrayArgument, given: ConvOptions) -> tuple[Geometry, Form]:
    """Returns the geometry, and the form of the result."""
    channels_first, groups, rank = given.channel_axis == 1, given.groups, len(x.spec.shape) - 2
    check_ranks(x.spec.shape, w.spec.shape, channels_first)
    if given.channel_axis not in (1, -1, rank + 1):
        raise ArgumentError(
            f"channel_axis must be -1 for channels last, or 1 for PyTorch's order, not {given.channel_axis}"
        )
    _check_channels(x.spec.shape, w.spec.shape, groups, channels_first)

    (images, *sizes, _), x_strides = _channels_last(x, channels_first)
    (all_filters, *taps, channels), w_strides = _channels_last(w, channels_first)
    filters = all_filters // groups
    axes = conv_axes(sizes, taps, given)
    for axis, name in zip(axes, _NAMES[rank], strict=True):
        _check_fits(axis, name, w.spec.shape)
    x_source = _source(x, x_strides, group_stride=channels * x_strides[-1])
    w_source = _source(w, w_strides, group_stride=filters * w_strides[0])
    form = Form(has_images=True, channel_axis=1 if channels_first else rank + 1)
    return Geometry(x_source, w_source, axes, images, groups, channels, filters), form


def _source(array: ArrayArgument, strides: list[int], group_stride: int) -> Source:
    outer, *space, channel = strides
    return Source(array.position, array.spec.dtype, outer, tuple(space), group_stride, channel, array.alignment)
