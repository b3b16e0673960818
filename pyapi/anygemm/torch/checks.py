"""Refuses the tensors that `anygemm.torch` cannot take, or would lose a derivative of."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anygemm import ArgumentError, ArgumentTypeError, Pair, Quantized
from anygemm.operations.pairs import MISPLACED

from .kinds import NOT_PLAIN, kind_of


def check_tensors(tensors: dict[str, Tensor | None]) -> None:
    """Raises unless each value, given by name, is a tensor that can be taken. Only `c` and `bias` may be None."""
    is_plain = kind_of(*tensors.values()) != NOT_PLAIN
    for name, given in tensors.items():
        if is_plain and given is not None:
            continue
        if isinstance(given, Quantized):
            raise ArgumentTypeError(
                f"{name} is quantised, which in anygemm.torch only b of gemm and the weight of linear may be; "
                "pass its dequantize(), or use a plain operation, which records no gradients"
            )
        if isinstance(given, Pair):
            raise ArgumentTypeError(f"{name} {MISPLACED}")
        if not isinstance(given, Tensor):
            if given is not None or name not in ("c", "bias"):
                raise ArgumentTypeError(f"{name} is a {type(given).__name__}, but anygemm.torch takes only tensors")
        elif given.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; pass its values(), or pad it")
        elif forward_ad.unpack_dual(given).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, but anygemm.torch has only reverse-mode gradients")


def refuse_func_grad(tensors: dict[str, Tensor | None]) -> None:
    """Raises inside `torch.func.grad`, which cannot use the gradient that is registered with an operator."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    for name, given in tensors.items():
        if given is not None and given.requires_grad and torch._C._functorch.is_gradtrackingtensor(given):
            raise ArgumentError(f"{name} is inside torch.func.grad or vjp; use backward() or torch.autograd.grad")
