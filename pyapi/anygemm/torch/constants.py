"""Operands that are not tensors, and have no gradient: packed ones and quantised ones."""

from typing import Any

import torch
from torch import Tensor

from anygemm import Packed, Pair, Quantized, _core
from anygemm.arrays.array import Exporter
from anygemm.arrays.untraced import untraced


@untraced
def as_tensor(operand: Packed | Quantized) -> Tensor:
    """A tensor over a packed operand's snapshot, or over a quantised one's bytes. Nothing may write to it."""
    view = operand._view
    # The tensor keeps the operand alive, because it is the operand that waits for kernels before its memory is freed.
    owned = _core.View(view.address, view.dtype, view.shape, view.strides, view.memory, owner=operand)
    return torch.from_dlpack(Exporter(owned).__dlpack__())


def unpacked(operand: Any) -> Any:
    """The operand with a tensor in place of a `Packed`, which may also be a half of a Pair."""
    if isinstance(operand, Pair) and (isinstance(operand.first, Packed) or isinstance(operand.second, Packed)):
        return Pair(unpacked(operand.first), unpacked(operand.second))
    return as_tensor(operand) if isinstance(operand, Packed) else operand


def is_quantized(operand: Any) -> bool:
    """Whether it is a `Quantized`, or a Pair that holds one."""
    if isinstance(operand, Pair):
        return isinstance(operand.first, Quantized) or isinstance(operand.second, Quantized)
    return isinstance(operand, Quantized)
