"""`quantize`: checks its arguments, chooses the encoding, and runs the conversion."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.arrays.memory import to_host
from anygemm.arrays.placement import device_of
from anygemm.arrays.quantized_bytes import has_finite_scales
from anygemm.arrays.untraced import untraced
from anygemm.backends.protocol import HOST
from anygemm.operations.fused import flag, shape_of
from anygemm_builder.model.dtypes import U8
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.quantized import FORMATS, INT4, UINT4, UINT8, Encoding, Storage
from anygemm_builder.model.spelling import Names

from .array import Quantized
from .conversions import quantized_bytes
from .parts import fitted, read_block

FORMAT_NAMES = Names("format", FORMATS, {"e4m3": "e4m3fn", "fp8": "e4m3fn", "float8_e4m3fn": "e4m3fn"})


@untraced
def quantize(w: Any, format: str, *, block: Any = None, symmetric: bool = True) -> Quantized:
    """Rounds a matrix, or a stack of them, to the nearest codes of a format. It runs on the device that holds `w`.

    Args:
        w: (..., N, K) weights, or (..., M, K) activations.
        format: "int8", "int4", "nf4", "e4m3fn", "mxfp4", "mxfp8" or "nvfp4".
        block: How many neighbours along the last axis share a scale, or (rows, columns); -1 is a whole axis. The
            default is a whole row for "int8" and "e4m3fn", 128 for "int4", and the format's own for the others.
        symmetric: If False, each block of an integer format gets a zero too, so that its codes span just its values.

    Returns:
        A `Quantized` of the same shape as `w`.

    Example:
        >>> weight = np.ones((64, 256), np.float32)
        >>> q = ag.quantize(weight, "int4", block=64)  # a layer is then ag.gemm(x, q.T)
        >>> q.shape, q.nbytes < weight.nbytes / 6
        ((64, 256), True)
    """
    sides = None if block is None else read_block(block)
    encoding = _encoding(FORMAT_NAMES.read(format), sides, flag("symmetric", symmetric))
    if getattr(w, "requires_grad", False):  # codes are never part of a graph
        w = w.detach()
    memory = quantized_bytes(w, encoding)
    view = _core.Arguments(str, (memory,), 0, 0).view(0)
    assert view is not None
    device = device_of(view, "w")
    storage = _storage(encoding, shape_of(w), device.target.vector_bytes > 0)
    if view.memory == HOST and not has_finite_scales(transfer.host_array(view), storage):
        raise ArgumentError(f"{_first_unfit_element(w)}, but quantize needs values that are finite in f32")
    return Quantized._over(memory, view, storage, False, device)


@lru_cache(maxsize=256)
def _encoding(format: str, block: tuple[int, int] | None, symmetric: bool) -> Encoding:
    encoding = replace(FORMATS[format], block=block or FORMATS[format].block)
    if symmetric:
        return encoding
    if not encoding.element.is_integer:
        raise ArgumentError(f"symmetric=False is for the formats 'int4' and 'int8', not for {format!r}")
    return replace(encoding, element=UINT4 if encoding.element is INT4 else UINT8, zero=U8)


@lru_cache(maxsize=1024)
def _storage(encoding: Encoding, shape: tuple[int, ...], in_panels: bool) -> Storage:
    return Storage(replace(encoding, block=fitted(encoding.block, shape)), shape, in_panels)


def _first_unfit_element(w: Any) -> str:
    values = to_host(w)
    with np.errstate(over="ignore"):
        place = np.unravel_index(np.argmin(np.isfinite(values.astype(np.float32))), values.shape)
    return f"w[{', '.join(map(str, place))}] is {values[place]}"
