"""From the arguments of `conv` and `convolve2d` to a geometry. An error names each dimension by what it means."""

import math
from dataclasses import dataclass, replace
from typing import Any

from anygemm_builder.model.errors import ArgumentError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.problem.geometry import Axis, Geometry, Source

MODES = ("full", "same", "valid")
_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


@dataclass(frozen=True)
class ConvOptions:
    """A single value holds for every dimension."""

    stride: int | tuple[int, ...]
    padding: str | int | tuple[tuple[int, int], ...]
    dilation: int | tuple[int, ...]
    groups: int
    channel_axis: int


def _layouts(rank: int, channels_first: bool) -> tuple[str, str]:
    """How x and w are read."""
    space, taps = ", ".join(_NAMES[rank]), "taps" if rank == 1 else ", ".join(f"{name} taps" for name in _NAMES[rank])
    return (f"(N, C, {space})", f"(K, C, {taps})") if channels_first else (f"(N, {space}, C)", f"(K, {taps}, C)")


def _check_ranks(x: Shape, w: Shape, channels_first: bool) -> None:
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
            f"but it has shape {w}; "
            f"{hint}"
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
    return replace(
        axis, padding=(0, 0) if padding == "valid" else padding if isinstance(padding, tuple) else (padding, padding)
    )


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


def _split(array: ArrayArgument, channels_first: bool) -> tuple[list[int], list[int]]:
    """Its extents and its strides, with the channels last."""
    shape, strides = list(array.spec.shape), array.strides(len(array.spec.shape))
    for each in (shape, strides) if channels_first else ():
        each.append(each.pop(1))
    return shape, strides


def conv_geometry(x: ArrayArgument, w: ArrayArgument, given: ConvOptions) -> tuple[Geometry, str]:
    """Also the order of the result's axes."""
    channels_first, groups, rank = given.channel_axis == 1, given.groups, len(x.spec.shape) - 2
    _check_ranks(x.spec.shape, w.spec.shape, channels_first)
    if given.channel_axis not in (1, -1, rank + 1):
        raise ArgumentError(
            f"channel_axis must be -1 for channels last, or 1 for PyTorch's order, not {given.channel_axis}"
        )
    _check_channels(x.spec.shape, w.spec.shape, groups, channels_first)

    (images, *sizes, _), (x_outer, *x_space, x_channel) = _split(x, channels_first)
    (filters, *taps, channels), (w_outer, *w_space, w_channel) = _split(w, channels_first)
    steps = (_for_each(name, getattr(given, name), rank) for name in ("stride", "dilation"))
    axes = tuple(map(_padded, map(Axis, sizes, taps, *steps), _for_each("padding", given.padding, rank)))
    for axis, name in zip(axes, _NAMES[rank], strict=True):
        _check_fits(axis, name, w.spec.shape)
    x_source = Source(x.position, x.spec.dtype, x_outer, tuple(x_space), channels * x_channel, x_channel, x.alignment)
    w_source = Source(
        w.position, w.spec.dtype, w_outer, tuple(w_space), filters // groups * w_outer, w_channel, w.alignment
    )
    return Geometry(
        x_source, w_source, axes, images, groups, channels, filters // groups
    ), "first" if channels_first else "last"


def convolve2d_geometry(image: ArrayArgument, kernel: ArrayArgument, mode: str) -> Geometry:
    if len(image.spec.shape) != 2:
        hint = (
            "for a signal, pass image[None, :]"
            if len(image.spec.shape) < 2
            else "for channels or several images, use conv"
        )
        raise ShapeError(f"image has shape {image.spec.shape}, but must be (height, width); {hint}")
    if len(kernel.spec.shape) != 2 or not all(kernel.spec.shape):
        hint = (
            "; to filter along each row pass k[None, :], and down each column k[:, None]"
            if len(kernel.spec.shape) == 1
            else ""
        )
        raise ShapeError(
            f"kernel has shape {kernel.spec.shape}, but must be (height, width), with at least one tap{hint}"
        )
    spare = [size - taps for size, taps in zip(image.spec.shape, kernel.spec.shape, strict=True)]
    if mode == "valid" and min(spare) < 0:
        if max(spare) > 0 or not all(image.spec.shape):
            raise ShapeError(
                f"kernel has shape {kernel.spec.shape}, so its {_NAMES[2][spare.index(min(spare))]} is larger than "
                "that of "
                f"image, of shape {image.spec.shape}; with mode='valid' one must fit inside the other, "
                "so use 'same' or 'full'"
            )
        image, kernel = kernel, image

    axes = tuple(
        Axis(
            size,
            taps,
            padding={"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}[mode],
        )
        for size, taps in zip(image.spec.shape, kernel.spec.shape, strict=True)
    )
    # A convolution is a correlation with the kernel read backwards.
    last = sum((taps - 1) * stride for taps, stride in zip(kernel.spec.shape, kernel.spec.byte_strides, strict=True))
    backwards = tuple(-stride for stride in kernel.strides(2))
    x = Source(image.position, image.spec.dtype, 0, tuple(image.strides(2)), 0, 0, image.alignment)
    w = Source(kernel.position, kernel.spec.dtype, 0, backwards, 0, 0, math.gcd(kernel.alignment, last), last)
    return Geometry(x, w, axes, images=1, groups=1, channels=1, filters=1)
