"""The products of a linear layer. Each is `gemm` with one operand transposed, which saves a framework making a view."""

from dataclasses import replace
from functools import cache
from typing import Any

from anygemm.planning.dispatch import call
from anygemm_builder.model.errors import ShapeError
from anygemm_builder.model.quantized import QuantizedArgument
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec

from .fused import named_trace
from .gemm import Gemm, gemm_operation


def _turned(name: str, given: ArrayArgument) -> ArrayArgument:
    spec = given.spec
    if isinstance(given, QuantizedArgument):  # whose spec is that of its bytes
        return replace(given, turned=not given.turned)
    if len(spec.shape) != 2:
        raise ShapeError(f"{name} has shape {spec.shape}, but must be a matrix")
    turned = TensorSpec(spec.shape[::-1], spec.dtype, byte_strides=spec.byte_strides[::-1])
    return ArrayArgument(given.position, turned, given.alignment)


class Linear(Gemm):
    """The product `input @ weight.T`."""

    names = ("input", "weight", "alpha", "beta", "c", "bias")

    def as_multiplied(self, a: ArrayArgument, b: ArrayArgument) -> tuple[ArrayArgument, ArrayArgument]:
        return a, _turned("weight", b)


class SumOverRows(Gemm):
    """The product `a.T @ b`."""

    rows_may_vary = False

    def as_multiplied(self, a: ArrayArgument, b: ArrayArgument) -> tuple[ArrayArgument, ArrayArgument]:
        return _turned("a", a), b


@cache
def _fields(activation: str | None, by_rows: bool, precision: str, batch_invariant: bool) -> tuple[Any, ...]:
    """The fields of a layer's `Request`, which are built once for each combination."""
    operation = Linear(batch_invariant) if by_rows else gemm_operation(batch_invariant)
    return operation, named_trace(activation) if activation else None, (), (None,), "auto", None, None, precision


def linear(
    input: Any, weight: Any, bias: Any, activation: str | None, by_rows: bool, precision: str, batch_invariant: bool
) -> Any:
    """Computes `activation(input @ weight.T + bias)`. Without `by_rows`, the weight is (K, N) and is not transposed.

    `activation` and `precision` are not checked, so they must be in anygemm's own spelling.
    """
    fields = _fields(activation, by_rows, precision, batch_invariant)
    return call(fields, (input, weight, 1, None, None, bias, None), None)


_SUM_OVER_ROWS = SumOverRows(batch_invariant=False)


def sum_over_rows(a: Any, b: Any, precision: str) -> Any:
    """Computes `a.T @ b`, as the gradient of a weight needs."""
    fields = _SUM_OVER_ROWS, None, (), (None,), "auto", None, None, precision
    return call(fields, (a, b, 1, None, None, None, None), None)
