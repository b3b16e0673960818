"""Reads the arrays of GPTQ and AWQ checkpoints into the arguments of `Quantized`."""

from typing import Any

import numpy as np

from anygemm.arrays.transfer import NumpyArray
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.shapes import Shape, ceil_div

from .parts import on_host, read_block, unpacked

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight columns."""


def _words(name: str, array: Any) -> NumpyArray:
    words, type_name = on_host(name, array)
    if type_name not in ("int32", "uint32"):
        raise ArgumentTypeError(f"{name} is {type_name}, but must be int32, as in the checkpoint")
    if words.ndim < 2:
        raise ShapeError(f"{name} has shape {words.shape}, but must be a matrix, or a stack of them")
    return words


def _scales(array: Any, codes: Shape) -> NumpyArray:
    """`codes` is the shape (..., N, K) that qweight holds."""
    scales, type_name = on_host("scales", array)
    if "float" not in type_name:
        raise ArgumentTypeError(f"scales is {type_name}, but must be floats")
    *batch, n, k = codes
    if scales.ndim != len(codes) or scales.shape != (*batch, scales.shape[-2], n) or not 0 < scales.shape[-2] <= k:
        raise ShapeError(
            f"scales has shape {scales.shape}, but qweight holds N = {n} and K = {k}, so it must be "
            f"({''.join(f'{each}, ' for each in batch)}blocks, {n})"
        )
    return scales


def _zero_words(array: Any, scales: Shape, bits: int) -> NumpyArray:
    words, expected = _words("qzeros", array), (*scales[:-1], ceil_div(scales[-1] * bits, 32))
    if words.shape != expected:
        raise ShapeError(f"qzeros has shape {words.shape}, but scales of shape {scales} need {expected} at {bits} bits")
    return words


def _block_length(k: int, blocks: int) -> int:
    """Checkpoints have blocks of a power of two, or else equal ones."""
    lengths = {1 << (ceil_div(k, blocks) - 1).bit_length(), *([k // blocks] if k % blocks == 0 else [])}
    fitting = sorted({min(each, k) for each in lengths if ceil_div(k, each) == blocks})
    if len(fitting) == 1:
        return fitting[0]
    doubt = f"their length may be {fitting[0]} or {fitting[1]}" if fitting else "no usual length gives so many"
    raise ShapeError(f"scales has {blocks} blocks for K = {k}, and {doubt}; pass the checkpoint's group_size as block=")


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, bits: int, version: int, block: Any
) -> dict[str, Any]:
    if bits not in (4, 8):
        raise ArgumentError(f"bits must be 4 or 8, not {bits!r}")
    bits = int(bits)
    if version not in (1, 2):
        raise ArgumentError(f"version must be 1, or 2 if the checkpoint's format is 'gptq_v2', not {version!r}")
    codes = unpacked(_words("qweight", qweight).swapaxes(-1, -2), bits)
    scale = _scales(scales, codes.shape)
    zero = unpacked(_zero_words(qzeros, scale.shape, bits), bits)[..., : scale.shape[-1]]
    if version == 1:  # which stores each zero less one
        zero = (zero + 1) & (1 << bits) - 1
    if g_idx is not None and block is None and (indices := on_host("g_idx", g_idx).values).ndim:
        first_block = int((indices.reshape(-1)[: indices.shape[-1]] == 0).sum())
        block = first_block if first_block and ceil_div(codes.shape[-1], first_block) == scale.shape[-2] else None
    return _arguments(codes, scale, zero, bits, block) | {"g_idx": g_idx}


def from_awq(qweight: Any, qzeros: Any, scales: Any, block: Any) -> dict[str, Any]:
    def in_order(words: NumpyArray) -> NumpyArray:
        eights = unpacked(words, 4).reshape(*words.shape, 8)
        return eights[..., _AWQ_NIBBLES].reshape(*words.shape[:-1], 8 * words.shape[-1])

    codes = in_order(_words("qweight", qweight)).swapaxes(-1, -2)
    scale = _scales(scales, codes.shape)
    return _arguments(codes, scale, in_order(_zero_words(qzeros, scale.shape, 4)), 4, block)


def _arguments(codes: NumpyArray, scale: NumpyArray, zero: NumpyArray, bits: int, block: Any) -> dict[str, Any]:
    """`codes` is (N, K), with a byte for each. The others are (blocks, N)."""
    block = _block_length(codes.shape[-1], scale.shape[-2]) if block is None else block
    if ceil_div(codes.shape[-1], read_block(block)[1]) != scale.shape[-2]:
        raise ShapeError(f"block is {block}, but scales has {scale.shape[-2]} blocks for K = {codes.shape[-1]}")
    planes = {"scale": np.swapaxes(scale, -1, -2), "zero": np.swapaxes(zero, -1, -2)}
    return {"codes": codes, "element": f"uint{bits}", "block": block, "shape": codes.shape} | planes
