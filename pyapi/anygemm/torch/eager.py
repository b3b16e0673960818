"""Runs products on plain tensors without PyTorch's dispatcher, whose custom operators cost several launches' time.

Whatever PyTorch must see, such as a call under `torch.compile`, `vmap` or a tensor mode, goes to the operator instead.
"""

from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm import _core
from anygemm.arrays import torch_tensors
from anygemm.operations.linear import linear, sum_over_rows

from . import gradients
from .custom_op import gemm_operator

NOT_PLAIN, PLAIN, RECORDED = range(3)
"""How a call's tensors can be multiplied: only by the operator; directly; or directly, with a node for autograd."""

torch_tensors.teach_native_module()
_is_compiling, _is_transformed = torch.compiler.is_compiling, torch._C._are_functorch_transforms_active


def kind_of(*tensors: object) -> int:
    """Each may also be None. Only real floating-point tensors that hold their values in memory are plain."""
    return NOT_PLAIN if _is_compiling() or _is_transformed() else _core.kind_of_tensors(tensors)


def multiply(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: Any,
    beta: Any,
    epilogue: str | None,
    precision: str,
    batch_invariant: bool = False,
) -> Tensor:
    """Does what the operator `anygemm::gemm` does, by the quickest way."""
    kind, arguments = kind_of(a, b, c, bias), (a, b, c, bias, alpha, beta, epilogue, precision, batch_invariant)
    if kind == NOT_PLAIN:
        return gemm_operator(*arguments)
    return _direct(*arguments) if kind == PLAIN else _record_product(*arguments)


def _direct(a: Any, b: Any, c: Any, bias: Any, alpha: Any, beta: Any, epilogue: Any, *settings: Any) -> Tensor:
    precision, invariant = settings
    return ag.gemm(
        a, b, c=c, alpha=alpha, beta=beta or (None if c is None else 0), bias=bias, epilogue=epilogue,
        precision=precision, batch_invariant=invariant,
    )  # fmt: skip


class AnygemmProduct(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        gradients.save(ctx, arguments, None)
        return _direct(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients.backward(multiply, ctx, grad)


class AnygemmLinear(torch.autograd.Function):  # type: ignore[misc]
    """A product with one weight matrix. It needs none of the broadcasting that makes `gradients` take longer."""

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
_record_product = super(torch.autograd.Function, AnygemmProduct).apply
record_linear = super(torch.autograd.Function, AnygemmLinear).apply


def _for_input(grad: Tensor, weight: Tensor, by_rows: bool, precision: str, invariant: bool) -> Tensor:
    if kind_of(grad, weight) == PLAIN:
        return linear(grad, weight, None, None, by_rows, precision, invariant)
    rows = multiply(_as_rows(grad), weight.t() if by_rows else weight, None, None, 1.0, 0.0, None, precision, invariant)
    return rows.reshape(*grad.shape[:-1], rows.shape[-1])


def _for_weight(left: Tensor, right: Tensor, precision: str) -> Tensor:
    if kind_of(left, right) == PLAIN:
        return sum_over_rows(left, right, precision)
    return multiply(left.t(), right, None, None, 1.0, 0.0, None, precision)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
