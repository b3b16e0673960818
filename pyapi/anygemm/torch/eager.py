"""The autograd node of a plain linear layer. It needs no broadcasting, so it takes less host time than any other."""

from typing import Any

import torch
from torch import Tensor

from anygemm.autodiff.calls import Call
from anygemm.autodiff.signatures import settings
from anygemm.operations.linear import linear, sum_over_rows

from .framework import TORCH
from .kinds import PLAIN, kind_of


class AnygemmLinear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[bool, str, bool]) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.settings = settings
        return linear(x, weight, bias, None, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (by_rows, precision, invariant) = ctx.saved_tensors, ctx.settings
        grad_x = grad_weight = grad_bias = None
        if weight is not None:
            grad_x = _for_input(grad, weight, not by_rows, precision, invariant)
        if x is not None:
            left, right = (grad, x) if by_rows else (x, grad)
            grad_weight = _for_weight(_as_rows(left), _as_rows(right), precision)
        if ctx.needs_input_grad[2]:
            grad_bias = grad  # autograd itself sums it down to the bias's shape, and gives it that one's type
        return grad_x, grad_weight, grad_bias, None


# `Function.apply` adds several microseconds of checks for `torch.func`, which `kind_of` has ruled out.
record_linear = super(torch.autograd.Function, AnygemmLinear).apply


def _product(a: Tensor, b: Tensor, precision: str, invariant: bool) -> Tensor:
    options = tuple(settings(precision, batch_invariant=invariant).items())
    return TORCH.run(Call("gemm", ("a", "b"), options), [a, b])[0]


def _for_input(grad: Tensor, weight: Tensor, by_rows: bool, precision: str, invariant: bool) -> Tensor:
    if kind_of(grad, weight) == PLAIN:
        return linear(grad, weight, None, None, by_rows, precision, invariant)
    return _product(grad, weight.t() if by_rows else weight, precision, invariant)


def _for_weight(left: Tensor, right: Tensor, precision: str) -> Tensor:
    if kind_of(left, right) == PLAIN:
        return sum_over_rows(left, right, precision)
    return _product(left.t(), right, precision, False)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
