"""The operators `anygemm::gemm` and `anygemm::scaled_gemm`, with their rules for tracing, autograd and `vmap`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm_builder.model.dtypes import as_dtype, product_type


def _result_type(a: Tensor, b: Tensor) -> Any:
    dtype = product_type(as_dtype(a.dtype, "a"), as_dtype(b.dtype, "b"))
    if not dtype.is_inexact:
        raise ag.ArgumentTypeError(f"a is {a.dtype} and b is {b.dtype}, which have no gradients; use anygemm.gemm")
    return getattr(torch, dtype.numpy_name)


def _multiply(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    epilogue: str | None,
    precision: str,
) -> Tensor:
    """Runs the fused product. Both operands have at least two axes."""
    fusion: dict[str, Any] = {"c": c, "alpha": alpha, "beta": beta, "bias": bias, "epilogue": epilogue}
    with torch.no_grad():
        return ag.gemm(a, b, **fusion, out_dtype=_result_type(a, b), precision=precision)


def _multiply_scaled(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor,
    beta: Tensor,
    epilogue: str | None,
    precision: str,
) -> Tensor:
    """`_multiply` with its factors in host tensors, which `torch.compile` does not build into its graph."""
    return _multiply(a, b, c, bias, alpha.item(), beta.item(), epilogue, precision)


def _operator_for(alpha: float | Tensor) -> Any:
    return scaled_gemm_operator if isinstance(alpha, Tensor) else gemm_operator


def _empty_result(a: Tensor, b: Tensor, *_: object) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-2], lambda: f"a has shape {a.shape} and b has {b.shape}, which differ in K")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=_result_type(a, b))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, c, bias, ctx.alpha, ctx.beta, ctx.epilogue, ctx.precision = inputs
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


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.epilogue is not None:
        raise ag.ArgumentError("the operator has no gradient through a fused epilogue; call anygemm.torch.gemm")
    a, b = ctx.saved_tensors

    def product(left: Tensor, right: Tensor, position: int) -> Tensor:
        left, right = _folded(left, right, ctx.layouts[position][0])
        no_beta = torch.zeros_like(ctx.beta) if isinstance(ctx.beta, Tensor) else 0.0
        result = _operator_for(ctx.alpha)(left, right, None, None, ctx.alpha, no_beta, None, ctx.precision)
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
    return grad_a, grad_b, grad_c, grad_bias, None, None, None, None


def _batched(info: Any, axes: tuple[int | None, ...], a: Any, b: Any, c: Any, bias: Any, *rest: Any) -> tuple[Any, int]:
    """Runs the operator under `vmap`. The mapped axis becomes a new first batch axis."""
    a_axis, b_axis, c_axis, bias_axis = axes[:4]
    rank = max(a.ndim if a_axis is None else a.ndim - 1, b.ndim if b_axis is None else b.ndim - 1)

    def mapped_axis_first(x: Any, axis: int | None) -> Any:
        if axis is None:
            return x
        x = x.movedim(axis, 0)
        while x.ndim < rank + 1:  # so that broadcasting, which matches from the right, lines up the mapped axes
            x = x.unsqueeze(1)
        return x

    if a_axis is None and b_axis is None:  # the product itself needs the mapped axis, even if only c or bias has it
        a, a_axis = a.expand(info.batch_size, *a.shape), 0
    tensors = map(mapped_axis_first, (a, b, c, bias), (a_axis, b_axis, c_axis, bias_axis))
    return _operator_for(rest[0])(*tensors, *rest), 0


gemm_operator: Any = torch.library.custom_op("anygemm::gemm", _multiply, mutates_args=())
# A CUDA graph would keep the factors that it was recorded with.
scaled_gemm_operator: Any = torch.library.custom_op(
    "anygemm::scaled_gemm", _multiply_scaled, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
for _operator in (gemm_operator, scaled_gemm_operator):
    _operator.register_fake(_empty_result)
    _operator.register_vmap(_batched)
    _operator.register_autograd(_backward, setup_context=_save_for_backward)
