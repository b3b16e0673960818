"""`linear`. A layer with no Python epilogue takes a shorter path, because small layers are bound by host time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anygemm import Packed, Pair, Quantized, ShapeError
from anygemm.autodiff.signatures import check_layer
from anygemm.epilogue import activation_name
from anygemm.operations.fused import Epilogue, flag
from anygemm.operations.linear import linear as linear_product
from anygemm_builder.problem.problem import PRECISION_NAMES

from . import autocast, eager, quantized
from .checks import check_tensors, refuse_func_grad
from .constants import is_quantized, unpacked
from .functions import product
from .kinds import NOT_PLAIN, PLAIN, kind_of

_is_autocasting = torch._C._is_any_autocast_enabled


def linear(
    input: Tensor,
    weight: Tensor | Packed | Quantized | Pair,
    bias: Tensor | Pair | None = None,
    *,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `epilogue(input @ weight.T + bias)`: `torch.nn.functional.linear`, fused with what follows it.

    Args:
        input: A tensor of shape (..., K).
        weight: A tensor of shape (N, K). A `Quantized` one has no gradient, but passes one to `input`. With a `Pair`,
            `epilogue` is a function of both products.
        bias: A tensor of shape (N,), or with a Pair of weights, optionally a Pair of them.
        epilogue, epilogue_inputs, precision, batch_invariant: As for `anygemm.gemm`.

    Example:
        >>> x, weight = torch.ones(2, 2), torch.tensor([[1.0, 1.0], [0.0, -1.0]])
        >>> ag.torch.linear(x, weight).tolist()
        [[2.0, -1.0], [2.0, -1.0]]
    """
    if precision != "ieee" or batch_invariant is not False:
        precision, batch_invariant = PRECISION_NAMES.read(precision), flag("batch_invariant", batch_invariant)
    if epilogue_inputs is None and not isinstance(weight, Pair):
        if epilogue is None:
            return layer(input, weight, bias, None, True, precision, batch_invariant)
        if isinstance(epilogue, str):
            return layer(input, weight, bias, activation_name(epilogue), True, precision, batch_invariant)
    return _fused(input, weight, bias, epilogue, epilogue_inputs, True, precision, batch_invariant)


def layer(x: Any, weight: Any, bias: Any, epilogue: str | None, by_rows: bool, precision: str, invariant: bool) -> Any:
    """A linear layer, whose settings have been checked. With `by_rows` the weight is (N, K), and otherwise (K, N)."""
    if isinstance(weight, Quantized):
        check_tensors({"input": x, "bias": bias})
        refuse_func_grad({"input": x, "bias": bias})
        if epilogue is None or not torch.is_grad_enabled():
            return quantized.linear(x, weight, bias, epilogue, precision, invariant)
    kind = kind_of(x, weight, bias)
    if kind != NOT_PLAIN and x is not None and weight is not None and (kind == PLAIN or epilogue is None):
        if _is_autocasting():
            x, weight = autocast.narrowed(x, weight)
        try:
            if kind == PLAIN:
                return linear_product(x, weight, bias, epilogue, by_rows, precision, invariant)
            return eager.record_linear(x, weight, bias, (by_rows, precision, invariant))
        except ShapeError:
            pass  # the general way takes a weight of one axis too, and explains a mistake in a layer's terms
    return _fused(x, weight, bias, epilogue, None, by_rows, precision, invariant)


def _fused(x: Any, weight: Any, bias: Any, epilogue: Any, inputs: Any, by_rows: bool, *settings: Any) -> Any:
    """The general path of a layer, for any epilogue and any kind of weight. `settings` is (precision, invariant)."""
    weight = unpacked(weight)
    first = weight.first if isinstance(weight, Pair) else weight
    if is_quantized(weight):
        check_tensors({"input": x})
        check_layer(x, weight)
    elif not (isinstance(x, Tensor) and isinstance(first, Tensor)):
        check_tensors({"input": x, "weight": first})  # so that the error has the layer's names
    return product(x, weight, bias, None, epilogue, inputs, (1, None, None, *settings, by_rows))
