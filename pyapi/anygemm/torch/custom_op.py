"""The operators `anygemm::gemm` and `anygemm::scaled_gemm`, with their rules for tracing, autograd and `vmap`."""

from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm_builder.model.dtypes import as_dtype, product_type

from . import gradients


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
    batch_invariant: bool = False,
) -> Tensor:
    """Runs the fused product. Both operands have at least two axes."""
    fusion: dict[str, Any] = {"c": c, "alpha": alpha, "beta": beta, "bias": bias, "epilogue": epilogue}
    with torch.no_grad():
        return ag.gemm(
            a, b, **fusion, out_dtype=_result_type(a, b), precision=precision, batch_invariant=batch_invariant
        )


def _multiply_scaled(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor,
    beta: Tensor,
    epilogue: str | None,
    precision: str,
    batch_invariant: bool = False,
) -> Tensor:
    """`_multiply` with its factors in host tensors, which `torch.compile` does not build into its graph."""
    return _multiply(a, b, c, bias, alpha.item(), beta.item(), epilogue, precision, batch_invariant)


def _operator_for(alpha: float | Tensor) -> Any:
    return scaled_gemm_operator if isinstance(alpha, Tensor) else gemm_operator


def _empty_result(a: Tensor, b: Tensor, *_: object) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-2], lambda: f"a has shape {a.shape} and b has {b.shape}, which differ in K")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=_result_type(a, b))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return gradients.backward(_operator_for(ctx.alpha), ctx, grad)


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
    _operator.register_autograd(_backward, setup_context=gradients.save)
