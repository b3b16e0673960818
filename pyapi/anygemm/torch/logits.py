"""The products behind `linear_cross_entropy`. No more than a block of the logits' rows ever exists."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anygemm as ag
from anygemm import epilogue as ep
from anygemm_builder.model.shapes import ceil_div, round_up

_SMALLEST_BLOCK_BYTES = 2**24
_MOST_NARROW_SUMS = 8
"""A 16-bit gradient is rounded once for each block. With more blocks than this, it is added up in f32."""


class Layer(NamedTuple):
    """The rows of the input, and the class that each should give."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor

    @property
    def real(self) -> torch.dtype:
        return torch.float64 if self.input.dtype is torch.float64 else torch.float32

    def multiply(self, epilogue: Any, out: Any = None, **rows: Tensor) -> Any:
        inputs = {name: each[:, None] for name, each in (rows | {"target": self.target}).items()}
        return ag.gemm(self.input, self.weight.T, bias=self.bias, epilogue=epilogue, epilogue_inputs=inputs, out=out)


def _normaliser_and_pick(logits: Any, target: Any) -> Any:
    return ep.logsumexp(logits), ep.sum(ep.where(ep.col == target, logits, 0))


@cache
def _keeping_logits(dtype: torch.dtype) -> Any:
    """The kept logits are rounded, so they get a normaliser of their own. With the true one they would not add to 1."""

    def epilogue(logits: Any, target: Any) -> Any:
        kept = ep.cast(logits, dtype)
        return kept, ep.logsumexp(kept), *_normaliser_and_pick(logits, target)

    return epilogue


def _slope(logits: Any, normaliser: Any, scale: Any, target: Any) -> Any:
    return (ep.exp(logits - normaliser) - (ep.col == target)) * scale


def _kept_slope(_: Any, logits: Any, normaliser: Any, scale: Any, target: Any) -> Any:
    return _slope(logits, normaliser, scale, target)


def normalisers(layer: Layer) -> tuple[Tensor, Tensor]:
    """For each row, the logsumexp of its logits, and the logit of its target."""
    return layer.multiply(_normaliser_and_pick)  # type: ignore[no-any-return]


def _in_one_pass(epilogue: Any, out: Tensor, **inputs: Tensor) -> Tensor:
    """A product with no terms is a pass over its epilogue's inputs."""
    empty = out.new_empty(len(out), 0), out.new_empty(0, out.shape[1])
    return ag.gemm(*empty, epilogue=epilogue, epilogue_inputs=inputs, out=out)


def scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """PyTorch takes over twice as long to multiply a 16-bit matrix by an f32 on its device."""
    if gradient.ndim != 2:
        return gradient * factor
    return _in_one_pass(lambda _, x, factor: x * factor, torch.empty_like(gradient), x=gradient, factor=factor)


def _block_height(layer: Layer) -> int:
    """A block is a quarter of the logits at most, and no larger than it must be to hide adding up the gradient."""
    (rows, features), classes = layer.input.shape, len(layer.weight)
    fewest = _SMALLEST_BLOCK_BYTES // max(1, classes * layer.input.element_size())
    height = max(1, fewest, min(ceil_div(rows, 4), max(features, 1024)))
    return max(1, ceil_div(rows, max(1, ceil_div(rows, height))))


def gradients(layer: Layer, scale: Tensor, needs: list[bool], known: tuple[Tensor, Tensor] | None) -> list[Tensor]:
    """The results of `normalisers`, and then the gradients of `sum(scale * losses)` for the input, weight and bias.

    If the first two are not `known`, the product that finds them also keeps its logits, which saves making it twice.
    A gradient that is not needed is empty.
    """
    x, weight, bias, target = layer
    height, (needs_x, needs_weight, needs_bias) = _block_height(layer), needs
    normaliser, pick = known or [x.new_empty(len(x), dtype=layer.real) for _ in range(2)]
    sum_type = layer.real if len(x) > _MOST_NARROW_SUMS * height else weight.dtype
    grad_x = x.new_empty(x.shape if needs_x else 0)
    grad_weight = weight.new_empty(weight.shape if needs_weight else 0, dtype=sum_type)
    grad_bias = x.new_zeros(len(weight) if needs_bias else 0, dtype=layer.real)
    room = x.new_empty(height, round_up(len(weight), 64))[:, : len(weight)]

    for first in range(0, max(1, len(x)), height):
        rows = slice(first, first + height)
        block = Layer(x[rows], weight, bias, target[rows])
        slopes = room[: len(block.input)]
        if known:
            block.multiply(_slope, slopes, normaliser=normaliser[rows], scale=scale[rows])
        else:
            own = block.multiply(_keeping_logits(x.dtype), (slopes, None, normaliser[rows], pick[rows]))[1]
            for_rows = {"normaliser": own[:, None], "scale": scale[rows, None], "target": block.target[:, None]}
            _in_one_pass(_kept_slope, slopes, logits=slopes, **for_rows)
        if needs_x:
            ag.gemm(slopes, weight, out=grad_x[rows])
        if needs_weight:
            ag.gemm(slopes.T, block.input, c=grad_weight if first else None, out=grad_weight)
        if needs_bias:
            grad_bias += slopes.sum(0, dtype=layer.real)
    del room, slopes
    return [normaliser, pick, grad_x, grad_weight.to(weight.dtype), grad_bias]
