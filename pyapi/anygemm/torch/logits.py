"""The products behind `linear_cross_entropy`. No more than a block of the logits' rows ever exists.

A *normaliser* is the logsumexp of a row's logits, and a *pick* is the logit of its target. The *slopes* are the
gradient of the loss with respect to the logits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import anygemm as ag
from anygemm import epilogue as ep
from anygemm_builder.model.shapes import ceil_div, round_up

_SMALLEST_BLOCK_BYTES = 2**24
_MOST_NARROW_SUMS = 8
"""A 16-bit gradient is rounded once for each block. With more blocks than this, it is added up in f32."""
_SAMPLED_CLASSES = 1024
_REACH = 50
"""How far a row's logits may lie from their shift, either way, for all that is made of their exp to stay in range."""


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


def _slope(logits: Any, normaliser: Any, scale: Any, target: Any) -> Any:
    return (ep.exp(logits - normaliser) - (ep.col == target)) * scale


def _power(logits: Any, shift: Any) -> Any:
    return ep.exp(logits - shift)


def _power_and_more(logits: Any, shift: Any, target: Any) -> Any:
    return _power(logits, shift), *_normaliser_and_pick(logits, target)


def _times(sums: Any, factor: Any) -> Any:
    return sums * factor


def normalisers(layer: Layer) -> tuple[Tensor, Tensor]:
    """The normaliser and the pick of each row."""
    return layer.multiply(_normaliser_and_pick)  # type: ignore[no-any-return]


def scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Multiplies a gradient by an f32 factor on its device.

    PyTorch is slow at that for a 16-bit matrix, so it is done by the epilogue of a product with no terms.
    """
    if gradient.ndim != 2:
        return gradient * factor
    empty = gradient.new_empty(len(gradient), 0), gradient.new_empty(0, gradient.shape[1])
    return ag.gemm(*empty, epilogue=lambda _, x, factor: x * factor, epilogue_inputs={"x": gradient, "factor": factor})


def _block_height(layer: Layer) -> int:
    """How many rows of logits to compute at a time.

    A block is about a quarter of them at most, and just large enough to hide the cost of adding up the gradient.
    """
    (rows, features), classes = layer.input.shape, len(layer.weight)
    fewest = _SMALLEST_BLOCK_BYTES // max(1, classes * layer.input.element_size())
    height = max(1, fewest, min(ceil_div(rows, 4), max(features, 1024)))
    return max(1, ceil_div(rows, max(1, ceil_div(rows, height))))


def _unscaled_slopes(block: Layer, slopes: Tensor, normaliser: Tensor, pick: Tensor) -> Tensor:
    """Fills `slopes`, `normaliser` and `pick` in one product. Returns by what factor each row of slopes is too large.

    The slopes need the normaliser, which is not known until the product ends. So the logits are shifted by a guess at
    it, which comes from a few classes.
    """
    x, weight, bias, target = block
    few = slice(_SAMPLED_CLASSES)
    shift = ag.gemm(x, weight[few].T, bias=None if bias is None else bias[few], epilogue=ep.logsumexp) + _REACH - 1
    block.multiply(_power_and_more, (slopes, normaliser, pick), shift=shift)

    # If a guess was too far off, the product is made again. A group of no rows skips that with no word from the host.
    all_near = ((normaliser - shift).abs() < _REACH).all()
    shift = torch.where(all_near, shift, normaliser)
    again: dict[str, Any] = {
        "offsets": ~all_near[None] * len(x),
        "scatter": torch.arange(len(x), device=x.device),
        "out": slopes,
    }
    ag.grouped_gemm(x, weight.T[None], bias=bias, epilogue=_power, epilogue_inputs={"shift": shift[:, None]}, **again)

    excess = torch.exp(normaliser - shift)
    at_target = excess * torch.expm1(pick - normaliser)
    slopes.scatter_(1, target.clamp(0, len(weight) - 1)[:, None], at_target.to(slopes.dtype)[:, None])
    return excess


def gradients(layer: Layer, scale: Tensor, needs: list[bool], known: tuple[Tensor, Tensor] | None) -> list[Tensor]:
    """The results of `normalisers`, and then the gradients of `sum(scale * losses)` for the input, weight and bias.

    If the first two are not `known`, the product that finds them also gives the slopes, whose type then needs the range
    of f32. A gradient that is not needed is empty.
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
        slopes, factors = room[: len(block.input)], torch.ones_like(scale[rows])
        if known:
            block.multiply(_slope, slopes, normaliser=normaliser[rows], scale=scale[rows])
        else:
            factors = scale[rows] / _unscaled_slopes(block, slopes, normaliser[rows], pick[rows])
        if needs_x:
            ag.gemm(slopes, weight, epilogue=_times, epilogue_inputs={"factor": factors[:, None]}, out=grad_x[rows])
        if needs_weight:
            ag.gemm(slopes.T, scaled(block.input, factors[:, None]), c=grad_weight if first else None, out=grad_weight)
        if needs_bias:
            ag.gemm(factors.to(x.dtype), slopes, c=grad_bias, out=grad_bias)
    del room, slopes
    return [normaliser, pick, grad_x, grad_weight.to(weight.dtype), grad_bias]
