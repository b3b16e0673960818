"""`gemm` and `linear`, which check their arguments and choose the way to run them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional

from anygemm import ArgumentError, ArgumentTypeError, Pair, Quantized, ShapeError
from anygemm.epilogue import ACTIVATION_NAMES
from anygemm.operations.fused import Epilogue, flag
from anygemm.operations.linear import linear as linear_product
from anygemm_builder.operations.gemm import Product
from anygemm_builder.problem.problem import PRECISION_NAMES

from . import autocast, eager, pairs, quantized
from .custom_op import scaled_gemm_operator

_is_autocasting = torch._C._is_any_autocast_enabled
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _is_inside_func_grad(tensor: Tensor) -> bool:
    """Whether `torch.func` is to differentiate for this tensor, which it cannot do through a custom operator."""
    if torch.compiler.is_compiling() or not (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return bool(torch._C._functorch.is_gradtrackingtensor(tensor))


def check_tensors(tensors: dict[str, Tensor | None], epilogue: object = None) -> None:
    is_plain = eager.kind_of(*tensors.values()) != eager.NOT_PLAIN
    for name, given in tensors.items():
        if is_plain and given is not None:
            continue
        if not isinstance(given, Tensor):
            if given is not None or name not in ("c", "bias"):
                raise ArgumentTypeError(f"{name} is a {type(given).__name__}, but anygemm.torch takes only tensors")
        elif given.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; pass its values(), or pad it")
        elif forward_ad.unpack_dual(given).tangent is not None:
            raise ArgumentError(f"{name} has a tangent, but anygemm.torch has only reverse-mode gradients")
        elif _is_inside_func_grad(given):
            raise ArgumentError(f"{name} is inside torch.func.grad or vjp; use backward() or torch.autograd.grad")
        elif given.is_complex() and epilogue is not None:
            raise ArgumentError(f"{name} is complex, and activations are not; apply one to the result")


def _check(tensors: dict[str, Tensor | None], numbers: dict[str, object], epilogue: object) -> None:
    check_tensors(tensors, epilogue)
    for name, number in numbers.items():
        if not isinstance(number, (int, float, np.integer, np.floating)):
            raise ArgumentTypeError(f"{name} must be a real number; to scale by a tensor, multiply the result or c")
    if epilogue is not None and ACTIVATION_NAMES.find(epilogue) not in _ACTIVATIONS:
        raise ArgumentError(f"epilogue must be one of {', '.join(_ACTIVATIONS)}; apply anything else to the result")


def _varies(number: float) -> bool:
    """Whether `torch.compile` is tracing for every value of this number, as it does once it has seen two."""
    return torch.compiler.is_compiling() and not has_static_value(number)


def gemm(
    a: Tensor,
    b: Tensor | Pair,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    epilogue: Epilogue = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Tensor:
    """Computes `epilogue(alpha * a @ b + beta * c + bias)` as `anygemm.gemm` does, with gradients for each tensor.

    `epilogue` is the name of an activation. It is fused only where gradients are off, as they need its input.
    If `b` is a `Pair`, it is a function of both products, and `bias` may be a Pair too.
    """
    if isinstance(b, Pair):
        shared: dict[str, Any] = {"c": c, "alpha": alpha, "beta": beta, "precision": precision}
        shared["batch_invariant"] = batch_invariant
        if pairs.is_fusable(a, b, c, bias):
            return pairs.fused(a, b, bias=bias, epilogue=epilogue, **shared)
        return pairs.unfused(lambda b, bias: gemm(a, b, bias=bias, **shared), b, bias, epilogue, a.ndim > 1)
    beta = float(c is not None) if beta is None else beta
    _check({"a": a, "b": b, "c": c, "bias": bias}, {"alpha": alpha, "beta": beta}, epilogue)
    epilogue, precision = ACTIVATION_NAMES.find(epilogue), PRECISION_NAMES.read(precision)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[0 if b.ndim == 1 else -2]:
        Product.of(tuple(a.shape), tuple(b.shape))  # raises the error that explains the mismatch
    a, b = autocast.narrowed(a, b)

    # The operator takes matrices. A vector gets an axis of length 1, as do c and bias, and the result drops it again.
    added_axes = []
    if b.ndim == 1:
        b = b[:, None]
        c, bias = (x if x is None else x.unsqueeze(-1) for x in (c, bias))
        added_axes.append(-1)
    if a.ndim == 1:
        a = a[None]
        c, bias = (x if x is None or x.ndim == 0 else x.unsqueeze(-2) for x in (c, bias))
        added_axes.append(-2)

    recording = torch.is_grad_enabled()  # inside vmap, a tensor does not say whether it requires gradients
    operator: Callable[..., Tensor] = eager.multiply
    factors = [alpha, beta]
    if _varies(alpha) or _varies(beta):
        # Arithmetic is the only way into a tensor that keeps a float out of the graph's guards.
        one = torch.ones((), dtype=torch.float64, device="cpu")
        operator, factors = scaled_gemm_operator, [one * alpha, one * beta]
    result = operator(
        a, b, c, bias, *factors, None if recording else epilogue, precision, flag("batch_invariant", batch_invariant)
    )
    result = _ACTIVATIONS[epilogue](result) if recording and epilogue else result
    return result.squeeze(added_axes) if added_axes else result


def linear(
    input: Tensor,
    weight: Tensor | Quantized | Pair,
    bias: Tensor | Pair | None = None,
    *,
    epilogue: Epilogue = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Tensor:
    """Computes `torch.nn.functional.linear`, with the bias and an activation fused.

    A `Quantized` weight has no gradient, but passes one to `input`. With a `Pair` of weights, `epilogue` is a
    function of both products.
    """
    if epilogue is not None or isinstance(weight, Pair) or precision != "ieee" or batch_invariant is not False:
        if isinstance(weight, Pair):
            return _paired_layer(input, weight, bias, epilogue, precision=precision, batch_invariant=batch_invariant)
        _check({}, {}, epilogue)
        epilogue, precision = ACTIVATION_NAMES.find(epilogue), PRECISION_NAMES.read(precision)
        batch_invariant = flag("batch_invariant", batch_invariant)
    return layer(input, weight, bias, epilogue, True, precision, batch_invariant)


def _paired_layer(x: Tensor, weight: Pair, bias: Any, epilogue: Any, **settings: Any) -> Any:
    if pairs.is_fusable(x, weight, bias) and weight.first.ndim == 2 and weight.shape[-1:] == x.shape[-1:]:
        return pairs.fused(x, weight.T, bias=bias, epilogue=epilogue, **settings)
    return pairs.unfused(lambda weight, bias: linear(x, weight, bias, **settings), weight, bias, epilogue, x.ndim > 1)


def layer(x: Any, weight: Any, bias: Any, epilogue: str | None, by_rows: bool, precision: str, invariant: bool) -> Any:
    """A linear layer, whose settings have been checked. With `by_rows` the weight is (N, K), and otherwise (K, N)."""
    if isinstance(weight, Quantized):
        _check({"input": x, "bias": bias}, {}, epilogue)
        fused = None if torch.is_grad_enabled() else epilogue
        result = quantized.linear(x, weight, bias, fused, precision, invariant)
        return _ACTIVATIONS[epilogue](result) if epilogue and not fused else result
    kind = eager.kind_of(x, weight, bias)
    if kind != eager.NOT_PLAIN and x is not None and weight is not None:
        if _is_autocasting():
            x, weight = autocast.narrowed(x, weight)
        fused = None if epilogue is None or torch.is_grad_enabled() else epilogue
        try:
            if kind == eager.PLAIN:
                result = linear_product(x, weight, bias, fused, by_rows, precision, invariant)
            else:
                result = eager.record_linear(x, weight, bias, (by_rows, precision, invariant))
        except ShapeError:
            pass  # the general way below takes a weight of one axis too, and explains a mistake in a layer's terms
        else:
            return _ACTIVATIONS[epilogue](result) if epilogue and not fused else result

    _check({"input": x, "weight": weight, "bias": bias}, {}, epilogue)
    if by_rows and (weight.ndim not in (1, 2) or weight.shape[-1:] != x.shape[-1:]):
        raise ShapeError(
            f"input has shape {tuple(x.shape)}, so weight must be (output features, its last extent), "
            f"but it has shape {tuple(weight.shape)}"
        )
    x, weight = autocast.narrowed(x, weight)  # autocast keeps the cast of a parameter, but not of its transpose
    b = weight.t() if by_rows else weight
    return gemm(x, b, alpha=1.0, bias=bias, epilogue=epilogue, precision=precision, batch_invariant=invariant)
