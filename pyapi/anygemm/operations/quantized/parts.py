"""Checks the arrays that describe a quantised matrix, and brings them to one form."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays.foreign import is_instance
from anygemm.arrays.memory import to_host
from anygemm.arrays.quantized_bytes import Parts
from anygemm.arrays.transfer import NumpyArray
from anygemm_builder.model.dtypes import BF16, E4M3, E5M2, E8M0, F16, F32, I8, U8, DType
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from anygemm_builder.model.quantized import ELEMENTS, INT4, INT8, TABLE, UINT4, UINT8, WHOLE, Element, Encoding
from anygemm_builder.model.shapes import Shape, ceil_div
from anygemm_builder.model.spelling import Names

_ELEMENT_NAMES = Names(
    "element",
    ELEMENTS,
    {"u4": "uint4", "s4": "int4", "i4": "int4", "e4m3": "e4m3fn", "fp8": "e4m3fn", "fp4": "e2m1", "e2m1fn": "e2m1"},
)
_KEPT_TYPES = {each.numpy_name: each for each in (F32, F16, BF16, E4M3, E5M2, E8M0, I8, U8)}
_ONE_CODE_A_BYTE = ("int4", "uint4", "float4_e2m1fn")


class Given(NamedTuple):
    """One of the caller's arrays in host memory, with the name of its original type."""

    values: NumpyArray
    type_name: str
    """That of the original. A type that has no arithmetic comes as its bytes."""


def _type_name(array: Any) -> str:
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def readable(array: Any) -> Any:
    """The array without a gradient, and as bytes if it has one of the narrow types that only quantised arrays use."""
    is_tensor = is_instance(array, "torch", "Tensor")
    array = array.detach() if is_tensor else array
    if not _type_name(array).startswith((*_ONE_CODE_A_BYTE, E8M0.numpy_name)):
        return array
    if is_tensor:
        import torch

        return array.view(torch.uint8)
    return np.asarray(array).view(np.uint8)


def on_host(name: str, array: Any) -> Given:
    """Reads an array or a number into host memory. An error calls it by `name`."""
    values = np.asarray(array) if isinstance(array, numbers.Number) else to_host(readable(array), name)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Given(values, values.dtype.name if values.dtype != np.uint8 else _type_name(array) or "uint8")


def unpacked(words: NumpyArray, bits: int) -> NumpyArray:
    """The codes in some integers, a byte for each, along the last axis. The first is in the lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    codes = np.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.uint8)
    codes[..., 0::2], codes[..., 1::2] = packed & 15, packed >> 4
    return codes


def read_block(block: Any) -> tuple[int, int]:
    """The rows and columns of a block. None and -1 stand for a whole axis."""
    sides = list(block) if isinstance(block, tuple | list) else [1, block]
    is_side = [each is None or (isinstance(each, numbers.Integral) and not isinstance(each, bool)) for each in sides]
    if len(sides) != 2 or not all(is_side) or any(each not in (None, -1) and each < 1 for each in sides):
        raise ArgumentError(
            f"block must be a positive length, a pair (rows, columns), or None for a row, not {block!r}"
        )
    rows, cols = (WHOLE if each in (None, -1) else min(int(each), WHOLE) for each in sides)
    return rows, cols


def fitted(block: tuple[int, int], shape: Shape) -> tuple[int, int]:
    """The block with WHOLE for a side that takes in all of its axis, so that one kernel serves every such size."""
    if max(shape[-2:]) >= WHOLE:
        raise ShapeError(f"a quantised matrix cannot have shape {shape}; the limit is {WHOLE - 1} rows and columns")
    return WHOLE if block[0] >= max(2, shape[-2]) else block[0], WHOLE if block[1] >= shape[-1] else block[1]


def _read_element(element: Any) -> tuple[Element, NumpyArray | None]:
    """The kind of code, and its 16 values if it has a table."""
    if isinstance(element, Iterable) and not isinstance(element, str | type):
        table = on_host("element", list(element) if isinstance(element, range) else element).values
        if table.shape != (16,) or table.dtype.kind in "cb":
            raise ShapeError(f"element has shape {table.shape}, but a table must hold 16 real values")
        return TABLE, table.astype(np.float32)
    name = str(getattr(element, "__name__", element)).lower().removeprefix("torch.").removesuffix("_x2")
    found = ELEMENTS[_ELEMENT_NAMES.read(name.removeprefix("float8_").removeprefix("float4_"))]
    return found, np.array(found.table, np.float32) if found.table else None


def _read_codes(given: Given, element: Element, blocks: int | None, block: int, shape: Shape | None) -> NumpyArray:
    """A byte for each code. `blocks` is how many scales each row has, or None if one scale serves all."""
    values, name = given
    if values.ndim < 2:
        raise ShapeError(f"codes has shape {values.shape}, but must be a matrix, or a stack of them")
    is_own_type = element.dtype is not None and name == element.dtype.numpy_name
    if values.dtype.kind not in "iu" and not is_own_type:
        own = f", or {element.dtype.numpy_name}" if element.dtype and element.dtype.is_inexact else ""
        raise ArgumentTypeError(f"codes is {name}, but for {element.name} must be integers that hold their bits{own}")
    if name in _ONE_CODE_A_BYTE and name != {"e2m1": "float4_e2m1fn", "int4": "int4"}.get(element.name, "uint4"):
        raise ArgumentTypeError(f"codes is {name}, but element is {element.name}")
    mask, each_holds, cols = (1 << element.bits) - 1, 8 * values.itemsize // element.bits, values.shape[-1]
    if name in _ONE_CODE_A_BYTE or each_holds == 1:
        return values.view(np.uint8) & mask

    # Integers are packed, unless only one code in each agrees with the shapes.
    def agrees(length: int) -> bool:
        return length - each_holds < shape[-1] <= length if shape else blocks in (None, ceil_div(length, block))

    is_single = shape[-1] == cols if shape else agrees(cols)
    if is_single and agrees(cols * each_holds):  # the shapes allow both, and nobody packs in these types
        is_single = values.dtype in (np.int8, np.int64) and _outside(values, element) is None
    if not is_single:
        return unpacked(values, element.bits)
    if (outside := _outside(values, element)) is not None:
        raise ShapeError(
            f"codes holds {outside}, which is no {element.name} code; but if its integers are packed, "
            f"its rows have {cols * each_holds} codes, which {'shape' if shape else 'scale'} does not fit"
        )
    return values.astype(np.uint8) & mask


def _outside(values: NumpyArray, element: Element) -> int | None:
    """Finds a value that is no code of this element, whether read as signed or as its bits. None if all are codes."""
    lowest = -(1 << element.bits - 1) if element in (INT4, INT8) else 0
    ends = int(values.min(initial=0)), int(values.max(initial=0))
    return next((each for each in ends if not lowest <= each < 1 << element.bits), None)


def _trimmed(codes: NumpyArray, shape: Shape | None) -> NumpyArray:
    if shape is None:
        return codes
    if shape[:-1] != codes.shape[:-1] or not 0 <= shape[-1] <= codes.shape[-1]:
        raise ShapeError(f"shape is {shape}, but codes holds {codes.shape} of them; only the last axis may be padded")
    return codes[..., : shape[-1]]


def _narrowest(name: str, given: Given) -> tuple[NumpyArray, DType]:
    """The values in one of the types that kernels read. Only doubles are rounded."""
    values, type_name = given
    if values.dtype.kind in "cb":
        raise ArgumentTypeError(f"{name} is {type_name}, but must be real numbers")
    if type_name in _KEPT_TYPES:
        return values.view(_KEPT_TYPES[type_name].numpy), _KEPT_TYPES[type_name]
    if type_name == "int4":
        return (values << 4).view(np.int8) >> 4, I8
    for dtype in (U8, I8) if values.dtype.kind in "iu" else ():
        if np.array_equal(narrow := values.astype(dtype.numpy), values):
            return narrow, dtype
    return values.astype(np.float32), F32


def _read_plane(name: str, given: Given, codes: Shape, block: tuple[int, int]) -> tuple[NumpyArray, DType]:
    """The scales, zeros or offsets, with one for each block."""
    values, dtype = _narrowest(name, given)
    grid = (*codes[:-2], ceil_div(codes[-2], block[0]), ceil_div(codes[-1], block[1]))
    if values.shape == grid[:-1] and grid[-1] == 1:
        values = values[..., None]
    if values.shape != grid and values.shape not in ((), (1,)):
        rows, cols = (min(pair) for pair in zip(block, codes[-2:], strict=True))
        hint = "; did you mean to transpose it?" if values.shape == (*grid[:-2], grid[-1], grid[-2]) else ""
        raise ShapeError(
            f"{name} has shape {values.shape}, but {codes} codes in blocks of {rows} x {cols} need {grid}{hint}"
        )
    return np.broadcast_to(values, grid), dtype


def _read_scale(given: Given, element: Element) -> Given:
    """Settles the type of the scales. Files often store e8m0 scales as uint8, and integers become floats."""
    if given.type_name == "uint8" and not element.is_integer:
        return given._replace(type_name=E8M0.numpy_name)
    if given.type_name == "uint8":
        raise ArgumentTypeError("scale is uint8, but must be floats; if its bytes are exponents, view it as e8m0")
    return Given(given.values.astype(np.float32), "float32") if "int" in given.type_name else given


def _read_global_scale(given: Any, batch: Shape) -> NumpyArray:
    values = _narrowest("global_scale", on_host("global_scale", given))[0].astype(np.float32)
    if values.size != 1 and values.shape not in (batch, (*batch, 1), (*batch, 1, 1)):
        stack = f", or have shape {batch}" if batch else ""
        raise ShapeError(f"global_scale has shape {values.shape}, but must be one number{stack}")
    return values.reshape(() if values.size == 1 else batch)


def _read_order(given: Any, codes: Shape, block: int) -> NumpyArray | None:
    """Turns `g_idx` into the order that lists the columns block by block. None if they are in that order already."""
    g_idx, cols = on_host("g_idx", given).values, codes[-1]
    if g_idx.dtype.kind not in "iu" and g_idx.size:
        raise ArgumentTypeError(f"g_idx is {g_idx.dtype}, but must hold integers")
    if g_idx.shape not in ((cols,), (*codes[:-2], cols)):
        raise ShapeError(f"g_idx has shape {g_idx.shape}, but needs the block of each of the {cols} columns")
    expected, blocks = np.arange(cols) // block, ceil_div(cols, block)
    if (outside := (g_idx < 0) | (g_idx >= blocks)).any():
        raise OutOfRangeError(f"g_idx holds {g_idx[outside][0]}, but must name one of the {blocks} blocks, from 0")
    if (np.sort(g_idx) != expected).any():
        raise ArgumentError(f"g_idx must give each block {block} columns, and the last block those that are left")
    return None if (g_idx == expected).all() else np.argsort(g_idx, kind="stable")


def _read_shape(shape: Any) -> Shape:
    extents = on_host("shape", shape).values
    if extents.ndim != 1 or extents.size < 2 or extents.dtype.kind not in "iu":
        raise ShapeError(f"shape must be the extents of a matrix, or of a stack of them, not {shape!r}")
    return tuple(extents.tolist())


def _blocks_in_a_row(scales: NumpyArray, codes: NumpyArray) -> int | None:
    """How many scales each row of the codes has, or None if one scale serves the whole array."""
    if scales.ndim == codes.ndim:
        return int(scales.shape[-1])
    return 1 if scales.size > 1 else None


def read_parts(
    codes: Any,
    scale: Any,
    element: Any,
    block: Any,
    zero: Any = None,
    offset: Any = None,
    global_scale: Any = None,
    g_idx: Any = None,
    shape: Any = None,
) -> tuple[Parts, Encoding]:
    """Checks the arguments of `Quantized`. Returns its arrays in host memory, and the description of their form."""
    (kind, table), block = _read_element(element), read_block(block)
    scales = _read_scale(on_host("scale", scale), kind)
    given, shape = on_host("codes", codes), None if shape is None else _read_shape(shape)
    blocks = _blocks_in_a_row(scales.values, given.values)
    values = _trimmed(_read_codes(given, kind, blocks, block[1], shape), shape)
    block = fitted(block, values.shape)

    planes: list[NumpyArray | None] = [None] * 3
    types: list[Any] = [None] * 3
    for index, (name, plane) in enumerate((("scale", scale), ("zero", zero), ("offset", offset))):
        if plane is not None:
            found = on_host(name, plane) if index else scales
            planes[index], types[index] = _read_plane(name, found, values.shape, block)

    # Symmetric formats store a zero that is always the middle code. Signed codes with no zero give the same values.
    zeros, middle = planes[1], 1 << kind.bits - 1
    if zeros is not None and kind in (UINT4, UINT8) and (zeros.astype(np.float32) == middle).all():
        kind, values = INT4 if kind is UINT4 else INT8, values ^ middle
        planes[1] = types[1] = None
    elif zeros is not None and not zeros.astype(np.float32).any():
        planes[1] = types[1] = None
    elif zeros is not None and kind.bits == 4 and types[1] is U8 and zeros.max() > 16:  # too large for a kernel
        planes[1], types[1] = zeros.astype(np.float32), F32

    parts = Parts(values, planes, table)
    if global_scale is not None:
        parts.global_scale = _read_global_scale(global_scale, values.shape[:-2])
    if g_idx is not None:
        parts.order = _read_order(g_idx, values.shape, block[1])
    return parts, Encoding(kind, block, types[0], types[1], types[2], global_scale is not None, parts.order is not None)
