"""Reads the block types of GGUF files into the arguments of `Quantized`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays.transfer import NumpyArray
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.spelling import Names

from .parts import on_host

_IQ4_NL_VALUES = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

Fields = dict[str, Any]
"""Arguments of `Quantized`. Each array among them has a row for each of the file's blocks."""


def _half(blocks: NumpyArray, at: int) -> NumpyArray:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16)


def _fields(packed: NumpyArray, run: int, bits: int) -> NumpyArray:
    """The bit fields of some bytes. In each `run` of bytes, all the lowest fields come first, then all the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), packed.shape[1] // run, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), packed.shape[1] * 8 // bits)


def _q4_0(blocks: NumpyArray) -> Fields:
    return {"codes": _fields(blocks[:, 2:], 16, 4), "scale": _half(blocks, 0), "element": "uint4", "zero": 8}


def _q4_1(blocks: NumpyArray) -> Fields:
    codes = _fields(blocks[:, 4:], 16, 4)
    return {"codes": codes, "scale": _half(blocks, 0), "offset": _half(blocks, 2), "element": "uint4"}


def _q8_0(blocks: NumpyArray) -> Fields:
    return {"codes": blocks[:, 2:], "scale": _half(blocks, 0), "element": "int8"}


def _iq4_nl(blocks: NumpyArray) -> Fields:
    return {"codes": _fields(blocks[:, 2:], 16, 4), "scale": _half(blocks, 0), "element": _IQ4_NL_VALUES}


def _mxfp4(blocks: NumpyArray) -> Fields:
    return {"codes": _fields(blocks[:, 1:], 16, 4), "scale": blocks[:, :1], "element": "e2m1"}


def _two_level_factors(blocks: NumpyArray) -> Fields:
    """Q4_K and Q5_K have a 6-bit scale and minimum for each 32 weights. Their products with an f16 need an f32."""
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.concatenate([first & 63, third & 15 | first >> 6 << 4], 1)
    minima = np.concatenate([second & 63, third >> 4 | second >> 6 << 4], 1)
    d, dmin = (_half(blocks, at).astype(np.float32) for at in (0, 2))
    return {"scale": d * scales, "offset": -(dmin * minima)}


def _q4_k(blocks: NumpyArray) -> Fields:
    return {"codes": _fields(blocks[:, 16:], 32, 4), "element": "uint4"} | _two_level_factors(blocks)


def _q5_k(blocks: NumpyArray) -> Fields:
    codes = _fields(blocks[:, 48:], 32, 4) | _fields(blocks[:, 16:48], 32, 1) << 4
    return {"codes": codes, "element": "int8"} | _two_level_factors(blocks)


def _q6_k(blocks: NumpyArray) -> Fields:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    scale = _half(blocks, 208).astype(np.float32) * blocks[:, 192:208].view(np.int8)
    return {"codes": codes - 32, "scale": scale, "element": "int8"}


class _Type(NamedTuple):
    number: int
    """Its value of ggml's `ggml_type`."""
    size: int
    """The bytes of one block."""
    weights: int
    read: Callable[[NumpyArray], Fields]


_TYPES = {
    "Q4_0": _Type(2, 18, 32, _q4_0),
    "Q4_1": _Type(3, 20, 32, _q4_1),
    "Q8_0": _Type(8, 34, 32, _q8_0),
    "Q4_K": _Type(12, 144, 256, _q4_k),
    "Q5_K": _Type(13, 176, 256, _q5_k),
    "Q6_K": _Type(14, 210, 256, _q6_k),
    "IQ4_NL": _Type(20, 18, 32, _iq4_nl),
    "MXFP4": _Type(39, 17, 32, _mxfp4),
}
_NAMES = Names("GGUF type", _TYPES)


def _type_named(given: Any) -> str:
    """It may be a name, a member of the gguf package's enum, or that member's number."""
    numbered = {each.number: name for name, each in _TYPES.items()}
    name = getattr(given, "name", given)
    found = numbered.get(int(name)) if isinstance(name, int | np.integer) else _NAMES.find(name)
    if found is None:
        raise ArgumentError(f"type is {name!r}, but must be one of the GGUF types {', '.join(_TYPES)}")
    return str(found)


def from_gguf(data: Any, type: Any) -> dict[str, Any]:
    name = _type_named(type)
    kind = _TYPES[name]
    if isinstance(data, bytes | bytearray):
        data = np.frombuffer(data, np.uint8)
    raw, type_name = on_host("data", data)
    if type_name not in ("uint8", "int8"):
        raise ArgumentTypeError(f"data is {type_name}, but must be the uint8 bytes of {name} blocks")
    if raw.ndim < 2 or raw.shape[-1] % kind.size:
        raise ShapeError(
            f"data has shape {raw.shape}, but must be (rows, bytes of a row), and a row of {name} is whole blocks of "
            f"{kind.size} bytes, each for {kind.weights} weights"
        )
    count = raw.shape[-1] // kind.size
    with np.errstate(invalid="ignore"):  # a file may hold an infinite scale
        fields = kind.read(raw.view(np.uint8).reshape(-1, kind.size))
    block = kind.weights // fields["scale"].shape[1]
    for key, value in fields.items():
        if isinstance(value, np.ndarray):
            fields[key] = value.reshape(*raw.shape[:-1], count * value.shape[1])
    return fields | {"block": block, "shape": fields["codes"].shape}
