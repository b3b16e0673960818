"""`gemm` and `linear` as PyTorch custom operators, with autograd. They work under `torch.compile` and CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from anygemm.operations import gemm as matmul
from anygemm_builder.model.dtypes import as_dtype, product_type
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.operations.gemm import Product
from anygemm_builder.problem.problem import PRECISIONS

__all__ = ["gemm", "linear"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _result_type(a: Tensor, b: Tensor) -> Any:
    dtype = product_type(as_dtype(a.dtype, "a"), as_dtype(b.dtype, "b"))
    if not dtype.is_inexact:
        raise ArgumentTypeError(f"a is {a.dtype} and b is {b.dtype}, which have no gradients; use anygemm.gemm")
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
    """On operands of at least two axes."""
    fusion: dict[str, Any] = {"c": c, "alpha": alpha, "beta": beta, "bias": bias, "epilogue": epilogue}
    with torch.no_grad():
        return matmul.gemm(a, b, **fusion, out_dtype=_result_type(a, b), precision=precision)


def _empty_result(a: Tensor, b: Tensor, *_: object) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-2], lambda: f"a has shape {a.shape} and b has {b.shape}, which differ in K")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=_result_type(a, b))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, c, bias, ctx.alpha, ctx.beta, ctx.epilogue, ctx.precision = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.inputs = [None if each is None else (each.shape, each.dtype) for each in (a, b, c, bias)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.epilogue is not None:
        raise ArgumentError("the operator has no gradient through a fused epilogue; call anygemm.torch.gemm")
    a, b = ctx.saved_tensors

    def product(left: Tensor, right: Tensor) -> Tensor:
        return _operator(left, right, None, None, ctx.alpha, 0.0, None, ctx.precision)

    def of_b() -> Tensor:
        if len(ctx.inputs[1][0]) == 2:  # shared by the batch, whose sum then becomes part of K
            return product(a.flatten(0, -2).mH, grad.flatten(0, -2))
        return product(a.mH, grad)

    def fitted(whole: Tensor, shape: Any, dtype: Any) -> Tensor:
        return (whole if dtype.is_complex else whole.real).sum_to_size(shape).to(dtype)

    wholes: list[Callable[[], Tensor]] = [lambda: product(grad, b.mH), of_b, lambda: grad * ctx.beta, lambda: grad]
    wanted = zip(wholes, ctx.inputs, ctx.needs_input_grad, strict=False)
    return *(fitted(whole(), *given) if needed else None for whole, given, needed in wanted), None, None, None, None


def _batched(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """For `vmap`, whose axis becomes one more batch axis."""
    tensors = list(zip(arguments[:4], axes, strict=False))
    rank = max(x.ndim - (axis is not None) for x, axis in tensors[:2])
    a, *others = (x if axis is None else x.movedim(axis, 0)[:, *[None] * (rank + 1 - x.ndim)] for x, axis in tensors)
    a = a.expand(info.batch_size, *[1] * (rank - a.ndim), *a.shape) if axes[0] is None else a
    return _operator(a, *others, *arguments[4:]), 0


_operator: Any = torch.library.custom_op("anygemm::gemm", _multiply, mutates_args=())
_operator.register_fake(_empty_result)
_operator.register_vmap(_batched)
_operator.register_autograd(_backward, setup_context=_remember)


def _check(tensors: dict[str, Tensor | None], numbers: dict[str, object], epilogue: object, precision: object) -> None:
    for position, (name, given) in enumerate(tensors.items()):
        if not isinstance(given, Tensor):
            if given is not None or position < 2:
                raise ArgumentTypeError(f"{name} is a {type(given).__name__}, but anygemm.torch takes only tensors")
        elif given.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; pass its values(), or pad it")
        elif forward_ad.unpack_dual(given).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, but anygemm.torch has only reverse-mode gradients")
        elif given.is_complex() and epilogue is not None:
            raise ArgumentError(f"{name} is complex, and activations are not; apply one to the result")
    for name, number in numbers.items():
        if not isinstance(number, (int, float, np.integer, np.floating)):
            raise ArgumentTypeError(f"{name} must be a real number; to scale by a tensor, multiply the result or c")
    if epilogue is not None and (not isinstance(epilogue, str) or epilogue not in _ACTIVATIONS):
        raise ArgumentError(f"epilogue must be one of {', '.join(_ACTIVATIONS)}; apply anything else to the result")
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Tensor | None = None,
    epilogue: str | None = None,
    precision: str = "ieee",
) -> Tensor:
    """`epilogue(alpha * a @ b + beta * c + bias)`, as `anygemm.gemm` computes it, with gradients for the four tensors.

    `epilogue` is the name of an activation. It is fused only where gradients are off, as they need its input.
    """
    beta = float(c is not None) if beta is None else beta
    _check({"a": a, "b": b, "c": c, "bias": bias}, {"alpha": alpha, "beta": beta}, epilogue, precision)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        Product.of(tuple(a.shape), tuple(b.shape))  # which says what is wrong
    if not a.is_meta and torch.is_autocast_enabled(a.device.type):
        narrow = torch.get_autocast_dtype(a.device.type)
        a, b = (x.to(narrow) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (a, b))

    # A 1-D operand leaves an axis out of the result, and so out of what is added to it.
    missing = [axis for axis, operand in ((-1, b), (-2, a)) if operand.ndim == 1]
    for axis in missing:
        c, bias = (x if x is None or x.ndim < -1 - axis else x.unsqueeze(axis) for x in (c, bias))
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b

    recording = torch.is_grad_enabled()  # inside vmap, a tensor does not say whether it requires them
    result = _operator(a, b, c, bias, alpha, beta, None if recording else epilogue, precision)
    result = _ACTIVATIONS[epilogue](result) if recording and epilogue else result
    return result.squeeze(missing) if missing else result


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, epilogue: str | None = None, precision: str = "ieee"
) -> Tensor:
    """As `torch.nn.functional.linear`, with the bias and an activation fused."""
    _check({"input": input, "weight": weight, "bias": bias}, {}, epilogue, precision)
    if weight.ndim not in (1, 2) or weight.shape[-1:] != input.shape[-1:]:
        raise ShapeError(
            f"input has shape {tuple(input.shape)}, so weight must be (output features, its last extent), "
            f"but it has shape {tuple(weight.shape)}"
        )
    return gemm(input, weight.t(), bias=bias, epilogue=epilogue, precision=precision)
