"""The gradients of `alpha * a @ b + beta * c + bias`, with broadcasting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import anygemm as ag


def save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    """Keeps what `backward` needs of the operator's arguments."""
    a, b, c, bias, ctx.alpha, ctx.beta, ctx.epilogue, ctx.precision, ctx.batch_invariant = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.layouts = [None if each is None else (each.shape, each.dtype) for each in (a, b, c, bias)]


def _folded(left: Tensor, right: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Operands whose product is `left @ right` summed to `shape`. The batch axes to sum over become part of K."""
    rank = max(left.ndim, right.ndim)
    wanted = _padded(shape, rank)
    summed = [axis for axis in range(rank - 2) if wanted[axis] == 1 and _padded(left.shape, rank)[axis] != 1]
    if not summed:
        return left, right
    kept = [axis for axis in range(rank - 2) if axis not in summed]

    def with_longer_rows(x: Tensor) -> Tensor:
        extents = _padded(x.shape, rank)
        batch = [1 if axis in summed else extents[axis] for axis in range(rank - 2)]
        rows = math.prod([extents[axis] for axis in summed]) * extents[-2]
        return x.reshape(extents).permute(*kept, *summed, rank - 2, rank - 1).reshape(*batch, rows, extents[-1])

    return with_longer_rows(left.mT).mT, with_longer_rows(right)


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def backward(multiply: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`multiply` takes the operator's arguments."""
    if ctx.epilogue is not None:
        raise ag.ArgumentError("the operator has no gradient through a fused epilogue; call anygemm.torch.gemm")
    a, b = ctx.saved_tensors

    def product(left: Tensor, right: Tensor, position: int) -> Tensor:
        left, right = _folded(left, right, ctx.layouts[position][0])
        no_beta = torch.zeros_like(ctx.beta) if isinstance(ctx.beta, Tensor) else 0.0
        invariant = ctx.batch_invariant and position == 0  # the rows of b's gradient are not the batch's
        result = multiply(left, right, None, None, ctx.alpha, no_beta, None, ctx.precision, invariant)
        return fitted(result, position)

    def fitted(gradient: Tensor, position: int) -> Tensor:
        """Gives a gradient the type and shape of its input, summing over the axes that were broadcast."""
        shape, dtype = ctx.layouts[position]
        return (gradient if dtype.is_complex else gradient.real).sum_to_size(shape).to(dtype)

    needs_a, needs_b, needs_c, needs_bias = ctx.needs_input_grad[:4]
    grad_a = product(grad, b.mH, 0) if needs_a else None
    grad_b = product(a.mH, grad, 1) if needs_b else None
    grad_c = fitted(grad * ctx.beta, 2) if needs_c else None
    grad_bias = fitted(grad, 3) if needs_bias else None
    return grad_a, grad_b, grad_c, grad_bias, *[None] * (len(ctx.needs_input_grad) - 4)
