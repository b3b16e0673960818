"""`linear_cross_entropy`, and the operators through which PyTorch sees it."""

import numbers
from typing import Any

import torch
from torch import Tensor

from anygemm import ArgumentError, ArgumentTypeError, OutOfRangeError, PlacementError, ShapeError

from . import autocast, logits
from .checks import check_tensors, refuse_func_grad

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Computes `cross_entropy(linear(input, weight, bias), target)` without the whole matrix of logits.

    Args:
        input: The hidden states, of shape (..., features).
        weight, bias: The last layer's parameters, of shapes (classes, features) and (classes,).
        target: The class of each row, as integers of shape (...).
        ignore_index: A target that gives no loss and no gradient, and is not counted in the mean.
        reduction: "mean", "sum", or "none" for the loss of each row.

    Returns:
        The loss, in f32; or in f64 if the input is.

    Example:
        >>> hidden, weight, target = torch.ones(2, 2), torch.ones(2, 2), torch.tensor([0, 1])
        >>> ag.torch.linear_cross_entropy(hidden, weight, target)  # both classes are equally likely
        tensor(0.6931)
    """
    reduction = reduction.strip().lower() if isinstance(reduction, str) else reduction
    _check(input, weight, target, bias, ignore_index, reduction)
    input, weight = autocast.narrowed(input, weight)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    layer = input.reshape(target.numel(), input.shape[-1]).to(dtype), weight.to(dtype), bias
    classes = target.reshape(-1).long()
    if classes.device.type == "cpu":
        classes = checked_targets(classes, len(weight), ignore_index).to(input.device)
    is_counted = classes != ignore_index

    # Unless f16 needs the loss's own gradient to keep the others in range, those can be found at once.
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in layer]
    if any(needs) and reduction != "none" and dtype is not torch.float16:
        total = loss_and_gradients(*layer, classes, is_counted, reduction == "mean", needs)
        return total[0]
    normaliser, pick = normalisers(*layer, classes)
    losses = _row_losses(normaliser, pick, classes, is_counted, len(weight))
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() / is_counted.sum() if reduction == "mean" else losses.sum()


def _check(input: Any, weight: Any, target: Any, bias: Any, ignore_index: object, reduction: object) -> None:
    check_tensors({"input": input, "weight": weight, "target": target, "bias": bias})
    refuse_func_grad({"input": input, "weight": weight, "bias": bias})
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not isinstance(ignore_index, numbers.Integral):
        raise ArgumentTypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if not (input.is_floating_point() and weight.is_floating_point()):
        raise ArgumentTypeError(f"input is {input.dtype} and weight is {weight.dtype}, but both must be real floats")
    if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
        raise ArgumentTypeError(f"target is {target.dtype}, but must hold the integer class of each row")
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"input has shape {tuple(input.shape)}, so weight must be (classes, its last extent), "
            f"but it has shape {tuple(weight.shape)}"
        )
    if target.shape != input.shape[:-1]:
        raise ShapeError(f"target has shape {tuple(target.shape)}, but input has the rows {tuple(input.shape[:-1])}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"bias has shape {tuple(bias.shape)}, but needs an entry for each of {len(weight)} classes")
    if target.device.type != "cpu" and target.device != input.device:
        raise PlacementError(f"target is on {target.device}, but input is on {input.device}")


def _row_losses(normaliser: Tensor, pick: Tensor, target: Tensor, is_counted: Tensor, classes: int) -> Tensor:
    """A target that names no class gives NaN."""
    losses = torch.where((target >= 0) & (target < classes), normaliser - pick, torch.nan)
    return torch.where(is_counted, losses, 0)


def _operator(function: Any, fake: Any) -> Any:
    operator = torch.library.custom_op(f"anygemm::loss{function.__name__}", function, mutates_args=())
    operator.register_fake(fake)
    return operator


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    with torch.no_grad():
        return logits.scaled(gradient, factor)


def _checked_targets(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    outside = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise OutOfRangeError(
            f"target holds {int(target[row])} at row {row}, but must be a class from 0 to {classes - 1}, "
            f"or the ignore_index {ignore_index}"
        )
    return target.clone()


def _normalisers(input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return logits.normalisers(logits.Layer(input, weight, bias, target))


def _late_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    normaliser: Tensor,
    pick: Tensor,
    scale: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    with torch.no_grad():
        return logits.gradients(logits.Layer(input, weight, bias, target), scale, needs, (normaliser, pick))[2:]


def _loss_and_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    is_counted: Tensor,
    mean: bool,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with torch.no_grad():
        layer, count = logits.Layer(input, weight, bias, target), is_counted.sum() if mean else 1
        scale = torch.where(is_counted, is_counted.to(layer.real) / count, 0)
        normaliser, pick, *found = logits.gradients(layer, scale, needs, None)
        loss = _row_losses(normaliser, pick, target, is_counted, len(weight)).sum() / count
    return loss, found[0], found[1], found[2]


def _empty_gradients(input: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any) -> list[Tensor]:
    real, needs = logits.Layer(input, weight, bias, target).real, rest[-1]
    layouts = (input.shape, input.dtype), (weight.shape, weight.dtype), (weight.shape[:1], real)
    return [
        input.new_empty(shape if need else 0, dtype=dtype) for need, (shape, dtype) in zip(needs, layouts, strict=True)
    ]


def _empty_normalisers(*layer: Any) -> tuple[Tensor, ...]:
    return tuple(layer[3].new_empty(layer[3].shape, dtype=logits.Layer(*layer).real) for _ in range(2))


def _empty_loss(*arguments: Any) -> tuple[Tensor, ...]:
    return arguments[0].new_empty((), dtype=logits.Layer(*arguments[:4]).real), *_empty_gradients(*arguments)


def _wanted(ctx: Any, found: list[Tensor]) -> list[Tensor | None]:
    if torch.is_grad_enabled():
        raise ArgumentError("linear_cross_entropy has no second derivative; for one, use linear and cross_entropy")
    return [each if need else None for each, need in zip(found, ctx.needs_input_grad, strict=False)]


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _from_layer(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """Only the difference of the two results is ever used, so the second gradient is minus the first."""
    return *_wanted(ctx, late_gradients(*ctx.saved_tensors, scale, list(ctx.needs_input_grad[:3]))), None


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _from_gradients(ctx: Any, scale: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_wanted(ctx, [scaled(each, scale) for each in ctx.saved_tensors]), None, None, None, None


checked_targets = _operator(_checked_targets, lambda target, *_: torch.empty_like(target))
scaled = _operator(_scaled, lambda gradient, _: torch.empty_like(gradient))
late_gradients = _operator(_late_gradients, _empty_gradients)
normalisers = _operator(_normalisers, _empty_normalisers)
normalisers.register_autograd(_from_layer, setup_context=_save_layer)
loss_and_gradients = _operator(_loss_and_gradients, _empty_loss)
loss_and_gradients.register_autograd(_from_gradients, setup_context=_save_gradients)
