"""Turns the arguments of `convolve2d` into a geometry."""

import math
from dataclasses import dataclass

from anygemm_builder.model.dtypes import DType, product_type
from anygemm_builder.model.errors import ArgumentError, ShapeError
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.problem.border import FILL, Border
from anygemm_builder.problem.geometry import Axis, Geometry, Source

from .result import Form

MODES = ("full", "same", "valid")


@dataclass(frozen=True)
class FilterOptions:
    """The keywords of `convolve2d`."""

    mode: str
    boundary: str
    fillvalue: complex
    channel_axis: int | None


@dataclass(frozen=True)
class _Planes:
    """An array as one plane for each channel. Strides are in elements, and a kernel's channel stride is 0."""

    array: ArrayArgument
    shape: Shape
    strides: tuple[int, ...]
    channel_stride: int = 0

    @staticmethod
    def of(array: ArrayArgument, channel_axis: int | None) -> "_Planes":
        shape, strides = list(array.spec.shape), array.strides(len(array.spec.shape))
        if channel_axis is None:
            return _Planes(array, tuple(shape), tuple(strides))
        del shape[channel_axis]
        channel_stride = strides.pop(channel_axis)
        return _Planes(array, tuple(shape), tuple(strides), channel_stride)

    def forwards(self) -> Source:
        array = self.array
        return Source(array.position, array.spec.dtype, 0, self.strides, self.channel_stride, 0, array.alignment)

    def backwards(self) -> Source:
        """The planes from their last element to their first. A convolution is a correlation with such a kernel."""
        array, dtype = self.array, self.array.spec.dtype
        last = dtype.size * sum((taps - 1) * stride for taps, stride in zip(self.shape, self.strides, strict=True))
        strides = tuple(-stride for stride in self.strides)
        return Source(array.position, dtype, 0, strides, self.channel_stride, 0, math.gcd(array.alignment, last), last)


def _check_ranks(image: Shape, kernel: Shape, channel_axis: int | None) -> None:
    if channel_axis is None and len(image) != 2:
        hints = {3: "for a colour image, pass channel_axis=-1, or 0 if its channels come first"}
        hint = "for a signal, pass image[None, :]" if len(image) < 2 else "for several images, use conv"
        raise ShapeError(f"image has shape {image}, but must be (height, width); {hints.get(len(image), hint)}")
    if channel_axis is not None and len(image) != 3:
        raise ShapeError(
            f"image has shape {image}, but with channel_axis it must have three axes: height, width and channels; "
            "leave channel_axis out for a grey image, and use conv for several images"
        )
    if channel_axis is not None and not -3 <= channel_axis < 3:
        raise ArgumentError(f"channel_axis is {channel_axis}, but image has only three axes")
    if len(kernel) != 2 or 0 in kernel:
        hints = {
            1: "; to filter along each row pass k[None, :], and down each column k[:, None]",
            3: "; for a kernel that differs between channels, use conv with groups",
        }
        raise ShapeError(
            f"kernel has shape {kernel}, but must be (height, width), with at least one tap{hints.get(len(kernel), '')}"
        )


def _fill_for(product: DType, fill: complex) -> complex:
    """The fill value as a Python number of the product's kind. A value that would change is refused."""
    if product.kind == "complex":
        return fill
    if fill.imag:
        raise ArgumentError(f"fillvalue is {fill}, but image and kernel are real; convert the kernel to a complex type")
    if product.kind == "float":
        return fill.real
    lowest = -product.highest - 1 if product.kind == "int" else 0
    if not (lowest <= fill.real <= product.highest and fill.real == int(fill.real)):
        raise ArgumentError(
            f"fillvalue is {fill}, which {product}, the type of the product, cannot hold; convert the kernel to floats"
        )
    return int(fill.real)


def _border(image: ArrayArgument, kernel: ArrayArgument, given: FilterOptions) -> Border | None:
    """The border, or None if it is zeros."""
    if given.boundary != FILL:
        return Border(given.boundary)
    fill = _fill_for(product_type(image.spec.dtype, kernel.spec.dtype), given.fillvalue)
    return Border(FILL, fill) if fill else None


def filter_geometry(image: ArrayArgument, kernel: ArrayArgument, given: FilterOptions) -> tuple[Geometry, Form]:
    """Returns the geometry, in which each channel is a group of its own, and the form of the result."""
    _check_ranks(image.spec.shape, kernel.spec.shape, given.channel_axis)
    channel_axis = None if given.channel_axis is None else given.channel_axis % 3
    x, w = _Planes.of(image, channel_axis), _Planes.of(kernel, None)

    spare = [size - taps for size, taps in zip(x.shape, w.shape, strict=True)]
    if given.mode == "valid" and min(spare) < 0:
        if max(spare) > 0 or 0 in x.shape:
            too_long = ("height", "width")[spare.index(min(spare))]
            raise ShapeError(
                f"kernel has shape {kernel.spec.shape}, so its {too_long} is larger than that of image, of shape "
                f"{image.spec.shape}; with mode='valid' one must fit inside the other, so use 'same' or 'full'"
            )
        x, w = w, x  # as in SciPy, the smaller one slides over the larger

    axes = []
    for size, taps in zip(x.shape, w.shape, strict=True):
        paddings = {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}
        axes.append(Axis(size, taps, padding=paddings[given.mode]))

    border = _border(image, kernel, given)
    if not (any(axis.padding[0] for axis in axes) and all(axis.outputs for axis in axes)):
        border = None  # nothing outside the image is read
    if border and border.boundary != FILL and 0 in x.shape:
        raise ShapeError(f"image has shape {image.spec.shape}, so it has no pixels for boundary={border.boundary!r}")

    channels = 1 if channel_axis is None else image.spec.shape[channel_axis]
    geometry = Geometry(x.forwards(), w.backwards(), tuple(axes), 1, channels, channels=1, filters=1, border=border)
    return geometry, Form(has_images=False, channel_axis=channel_axis)
