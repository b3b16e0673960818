"""The product of a linear layer. It is `gemm` with a weight of (N, K), which saves a framework the transposed view."""

from functools import cache
from typing import Any

from anygemm.planning.dispatch import call
from anygemm_builder.model.errors import ShapeError
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec

from .fused import named_trace
from .gemm import Gemm


class Linear(Gemm):
    names = ("input", "weight", "alpha", "beta", "c", "bias")

    def second_operand(self, given: ArrayArgument) -> ArrayArgument:
        spec = given.spec
        if len(spec.shape) != 2:
            raise ShapeError(f"weight has shape {spec.shape}, but must be a matrix")
        turned = TensorSpec(spec.shape[::-1], spec.dtype, byte_strides=spec.byte_strides[::-1])
        return ArrayArgument(given.position, turned, given.alignment)


@cache
def _fields(activation: str | None, precision: str, batch_invariant: bool) -> tuple[Any, ...]:
    trace = named_trace(activation) if activation else None
    return Linear(batch_invariant), trace, (), (None,), "auto", None, None, precision


def linear(input: Any, weight: Any, bias: Any, activation: str | None, precision: str, batch_invariant: bool) -> Any:
    """Computes `activation(input @ weight.T + bias)`. The names must be spelled as anygemm spells them."""
    return call(_fields(activation, precision, batch_invariant), (input, weight, 1, None, None, bias, None), None)
