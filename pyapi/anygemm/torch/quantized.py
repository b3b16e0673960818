"""A linear layer with a quantised weight, and the operator `anygemm::quantized_linear` for when PyTorch must see it."""

from typing import Any

import torch
from torch import Tensor

from anygemm import Quantized, ShapeError, gemm
from anygemm.arrays.placement import device_of
from anygemm.arrays.quantized import described, description_of
from anygemm.arrays.torch_tensors import TORCH
from anygemm.operations.linear import linear as linear_product

from . import autocast, kinds
from .constants import as_tensor


def linear(
    x: Any, weight: Quantized, bias: Any, epilogue: str | None, precision: str, invariant: bool, wide: bool = False
) -> Tensor:
    """Computes `epilogue(x @ weight.T + bias)`. An epilogue has no gradient here.

    With `wide`, the result is f32 where it would have been narrower.
    """
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"input has shape {tuple(x.shape)}, so weight must be (output features, its last extent), "
            f"but it has shape {weight.shape}"
        )
    if torch._C._is_any_autocast_enabled():
        x, _ = autocast.narrowed(x, x.new_empty(0))
    if kinds.kind_of(x, bias) == kinds.PLAIN and not wide:
        return linear_product(x, weight, bias, epilogue, True, precision, invariant)
    memory = weight._memory if isinstance(weight._memory, Tensor) else as_tensor(weight)[0]
    return operator(x, memory, weight._description, bias, epilogue, precision, invariant, wide)


def _multiply(
    x: Tensor,
    memory: Tensor,
    description: str,
    bias: Tensor | None,
    epilogue: str | None,
    precision: str,
    invariant: bool,
    wide: bool,
) -> Tensor:
    """`memory` has the weight's bytes, and `description` says what they are."""
    view, (storage, turned) = TORCH.view(memory), described(description)
    if not (memory.dtype is torch.uint8 and memory.shape == (storage.nbytes,) and memory.is_contiguous()):
        raise ShapeError(f"the weight needs {storage.nbytes} bytes, but has a tensor of shape {tuple(memory.shape)}")
    weight = Quantized._over(memory, view, storage, turned, device_of(view, "weight"))
    with torch.no_grad():
        if wide and x.element_size() < 4:
            settings: dict[str, Any] = {"precision": precision, "batch_invariant": invariant, "out_dtype": "f32"}
            return gemm(x, weight.T, bias=bias, epilogue=epilogue, **settings)
        return linear_product(x, weight, bias, epilogue, True, precision, invariant)


def result_type(x: Tensor) -> Any:
    """The type of a product with a quantised weight, unless it is `wide`."""
    return x.dtype if (x.is_floating_point() or x.is_complex()) and x.element_size() > 1 else torch.bfloat16


def _empty_result(x: Tensor, memory: Tensor, description: str, *rest: object) -> Tensor:
    (storage, turned), wide = described(description), rest[-1]
    dtype = torch.float32 if wide and x.element_size() < 4 else result_type(x)
    return x.new_empty((*x.shape[:-1], storage.cols if turned else storage.rows), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, memory, ctx.description, _, _, ctx.precision, ctx.invariant, _ = inputs
    ctx.dtype = result_type(x)
    ctx.save_for_backward(memory)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself sums the bias's gradient down to its shape."""
    (memory,), (storage, turned), grad_x = ctx.saved_tensors, described(ctx.description), None
    if ctx.needs_input_grad[0]:
        transpose = description_of(storage, not turned)
        grad_x = operator(grad.to(ctx.dtype), memory, transpose, None, None, ctx.precision, ctx.invariant, False)
    return grad_x, None, None, grad if ctx.needs_input_grad[3] else None, None, None, None, None


def _batched(
    info: Any, axes: tuple[int | None, ...], x: Any, memory: Any, description: str, bias: Any, *rest: Any
) -> Any:
    """Runs the operator under `vmap`. The mapped axis becomes more rows."""
    x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
    if axes[3] is not None:
        bias = bias.movedim(axes[3], 0)
        while bias.ndim < x.ndim:  # so that broadcasting, which matches from the right, lines up the mapped axes
            bias = bias.unsqueeze(1)
    return operator(x, memory, description, bias, *rest), 0


operator: Any = torch.library.custom_op("anygemm::quantized_linear", _multiply, mutates_args=())
operator.register_fake(_empty_result)
operator.register_vmap(_batched)
operator.register_autograd(_backward, setup_context=_save)
