"""`convolve2d`, the filter for one image."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation
from anygemm.planning.request import Described, Objects, Parsed, Posed, Request, operand
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.spelling import Names
from anygemm_builder.operations.conv.filters import MODES, FilterOptions, filter_geometry
from anygemm_builder.operations.conv.problem import conv_problem
from anygemm_builder.problem.border import BOUNDARIES, FILL

from .fused import Epilogue, FusedOperation, fusion_of, parsed, shape_of

_MODE_NAMES = Names("mode", MODES)
# SciPy takes the first three aliases too. "reflect" is not one, as libraries disagree on what it means.
_ALIASES = {"pad": FILL, "circular": "wrap", "symmetric": "symm"}
_ALIASES |= {"constant": FILL, "edge": "nearest", "replicate": "nearest", "reflect101": "mirror"}
_BOUNDARY_NAMES = Names("boundary", BOUNDARIES, _ALIASES)


@public_operation
def convolve2d(
    image: Any,
    kernel: Any,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: Any = 0,
    *,
    channel_axis: int | None = None,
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
    """Computes `epilogue(convolve(image, kernel) + bias)`, with the shapes and centring of `scipy.signal.convolve2d`.

    Args:
        image: A (height, width) array with any strides, or a colour image with `channel_axis`.
        kernel: A (height, width) array. For a 1-D filter, pass `k[None, :]` or `k[:, None]`.
        mode: "full" for wherever the two overlap, "same" for the middle of that in the image's shape, or "valid"
            for where the kernel is wholly inside.
        boundary: What lies outside the image. To the left of the pixels a b c d, "fill" puts `fillvalue`, "wrap" puts
            b c d, "symm" puts c b a, "nearest" puts a a a, and "mirror" puts d c b.
        fillvalue: The number that "fill" puts there.
        channel_axis: Which axis of a 3-D image holds its channels. Each channel is filtered alike.
        bias: A number, or an array that broadcasts against the result. With `channel_axis`, a 1-D array has one value
            for each channel.
        epilogue, epilogue_inputs: As for `gemm`. `epilogue.row` and `epilogue.col` are the pixel's row and column, and
            `epilogue.batch` is its channel.
        out_dtype: The result's type. An integer type rounds to the nearest value, and saturates.
        out, backend, device, stream, config, precision: As for `gemm`.

    Returns:
        `out`, or a new array with the axes of `image`.

    Example:
        >>> photograph = np.full((48, 64, 3), 200, np.uint8)
        >>> box = np.full((5, 5), 1 / 25, np.float32)
        >>> blurred = ag.convolve2d(photograph, box, "same", "mirror", channel_axis=-1, out_dtype="uint8")
        >>> blurred.shape, blurred[0, 0].tolist()
        ((48, 64, 3), [200, 200, 200])
    """
    options = FilterOptions(_mode(mode), _boundary(boundary), _fill_value(fillvalue), _channel_axis(channel_axis))
    fusion, settings = (epilogue, epilogue_inputs, out, out_dtype), (backend, device, config, precision)
    return parsed(Convolve2d(options), (image, kernel, bias), lambda: "that of an image", fusion, settings, stream)


def _is_reflect(given: object) -> bool:
    return isinstance(given, str) and given.lower() == "reflect"


def _mode(given: object) -> str:
    if _BOUNDARY_NAMES.find(given) or _is_reflect(given):  # scipy.ndimage calls the boundary a mode
        raise ArgumentError(f"mode is {given!r}, but must be one of 'full', 'same', 'valid'; pass that as boundary")
    return _MODE_NAMES.read(given)


def _boundary(given: object) -> str:
    if _is_reflect(given):
        raise ArgumentError(
            "libraries disagree on boundary='reflect'; pass 'symm' to repeat the edge's pixel, as SciPy and OpenCV "
            "do, or 'mirror' not to, as NumPy and PyTorch do"
        )
    return _BOUNDARY_NAMES.read(given)


def _fill_value(given: Any) -> complex:
    """Reads a number, or an array of one, as a Python number."""
    if not isinstance(given, int | float | complex):
        if math.prod(shape := shape_of(given)) != 1:
            raise ArgumentError(f"fillvalue must be a single number, but it has shape {shape}")
        given = given.item() if hasattr(given, "item") else np.asarray(given).item()
    elif isinstance(given, np.generic):
        given = given.item()
    if not isinstance(given, int | float | complex):
        raise ArgumentTypeError(f"fillvalue must be a number, not {type(given).__name__}")
    if isinstance(given, int) and abs(given) > sys.float_info.max:
        raise ArgumentError("fillvalue is larger than any type can hold")
    # A NaN equals only itself, so another NaN would be planned afresh.
    return math.nan if isinstance(given, float) and math.isnan(given) else given


def _channel_axis(given: object) -> int | None:
    if given is None:
        return None
    if not isinstance(given, numbers.Integral) or isinstance(given, bool):
        raise ArgumentTypeError(f"channel_axis must be the number of an axis, such as -1, not {given!r}")
    return int(given)


@dataclass(frozen=True)
class Convolve2d(FusedOperation):
    options: FilterOptions

    names = ("image", "kernel", "bias")

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        geometry, form = filter_geometry(operand("image", described[0]), operand("kernel", described[1]), self.options)
        fusion, outs = fusion_of(request, described, described[2])
        return Posed(*conv_problem(geometry, form, fusion, outs, request.precision, aliased))

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        return super().keywords(request, objects) | vars(self.options)
