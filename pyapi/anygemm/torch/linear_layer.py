"""`linear`. A plain layer takes a short way of its own, as small ones are bound by host time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm import Pair, Quantized, ShapeError
from anygemm.autodiff.signatures import check_layer
from anygemm.epilogue import activation_name
from anygemm.operations.fused import Epilogue, flag, traced
from anygemm.operations.linear import linear as linear_product
from anygemm_builder.problem.problem import PRECISION_NAMES

from . import autocast, eager, quantized
from .checks import check_tensors, refuse_func_grad
from .functions import gemm, product
from .kinds import NOT_PLAIN, PLAIN, kind_of

_is_autocasting = torch._C._is_any_autocast_enabled


def linear(
    input: Tensor,
    weight: Tensor | Quantized | Pair,
    bias: Tensor | Pair | None = None,
    *,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `epilogue(input @ weight.T + bias)`, as `torch.nn.functional.linear` with what follows it fused.

    Args:
        weight: (N, K). A `Quantized` one has no gradient, but passes one to `input`. With a `Pair`, `epilogue` is a
            function of both products, and `bias` may be a Pair too.
        epilogue, epilogue_inputs, precision, batch_invariant: As for `anygemm.gemm`.

    Example:
        ag.torch.linear(x, ag.Pair(gate.weight, up.weight), epilogue=lambda g, u: ep.silu(g) * u)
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
    halves = (weight.first, weight.second) if isinstance(weight, Pair) else (weight, weight)
    if isinstance(halves[0], Quantized) or isinstance(halves[1], Quantized):
        check_tensors({"input": x})
        check_layer(x, weight)
        keywords = {"epilogue": epilogue, "epilogue_inputs": inputs}
        return _quantized(x, weight, bias, keywords | {"precision": settings[0], "batch_invariant": settings[1]})
    if not (isinstance(x, Tensor) and isinstance(halves[0], Tensor)):
        check_tensors({"input": x, "weight": halves[0]})  # so that the error has the layer's names
    return product(x, weight, bias, None, epilogue, inputs, (1, None, None, *settings, by_rows))


def _quantized(x: Tensor, weight: Any, bias: Any, keywords: dict[str, Any]) -> Any:
    """It is one kernel unless PyTorch has to see inside. Then the epilogue is a pass over the rounded products."""
    epilogue, inputs = keywords["epilogue"], keywords["epilogue_inputs"] or {}
    biases = [bias.first, bias.second] if isinstance(bias, Pair) else [bias, bias]
    if (
        kind_of(
            x, *biases, *[each for each in inputs.values() if isinstance(each, Tensor) and each.is_floating_point()]
        )
        == PLAIN
    ):
        return ag.gemm(autocast.narrowed(x, x.new_empty(0))[0], weight.T, bias=bias, **keywords)
    halves = [weight.first, weight.second] if isinstance(weight, Pair) else [weight]
    if not callable(epilogue) and (isinstance(weight, Pair) or inputs):
        traced(epilogue, inputs, lambda: "that of the product", isinstance(weight, Pair))  # raises the usual error
    settings = keywords["precision"], keywords["batch_invariant"]
    sums = [layer(x, each, own, None, True, *settings) for each, own in zip(halves, biases, strict=False)]
    empty = sums[0].new_empty((*x.shape[:-1], 0)), sums[0].new_empty((0, sums[0].shape[-1]))
    operand = Pair(empty[1], empty[1]) if len(sums) == 2 else empty[1]
    return gemm(
        empty[0], operand, bias=Pair(*sums) if len(sums) == 2 else sums[0], epilogue=epilogue, epilogue_inputs=inputs
    )
