"""Runs a call so that autograd, `vmap` and `torch.func.grad` can follow it."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from anygemm.autodiff.batching import batched
from anygemm.autodiff.calls import Call, filled, from_text
from anygemm.autodiff.framework import Framework
from anygemm.autodiff.gradients import Tape
from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.shapes import Shape

from .custom_op import LIBRARY, NAMES, launch, through_operator, torch_type
from .kinds import are_plain

_dtype_of = cache(as_dtype)


def _is_inside_func_grad() -> bool:
    return any(each.key() == _functorch.TransformType.Grad for each in _functorch.get_interpreter_stack() or ())


def _needed(values: Sequence[Any]) -> tuple[bool, ...] | None:
    """Which values autograd wants a gradient for. None if it wants none."""
    if not torch.is_grad_enabled():
        return None
    needed = tuple([isinstance(each, Tensor) and each.requires_grad for each in values])
    return needed if any(needed) else None


def is_unrecorded(values: Sequence[Any]) -> bool:
    """Whether PyTorch need not know of a call at all."""
    return not _needed(values) and are_plain(values)


class Torch(Framework):
    def run(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        tensors = [each for each in values if isinstance(each, Tensor)]
        if are_plain(values):
            if needed := _needed(values):
                return tuple(record(Tape(self, call, values, needed), *tensors)[: len(call.out_dtypes)])
            return launch(call, values)
        if torch.is_grad_enabled() and _is_inside_func_grad():  # which cannot look into an operator
            # Under vmap, a tensor does not say whether it requires gradients.
            needed = tuple(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in values)
            return AnygemmCall.apply(Tape(self, call, values, needed), *tensors)[: len(call.out_dtypes)]  # type: ignore[no-any-return]
        return through_operator(call, values)

    def run_into(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        return call.run(values) if is_unrecorded(values) else self.run(call, values)

    def dtype(self, array: Tensor) -> DType:
        return _dtype_of(array.dtype)

    def is_turned(self, matrix: Tensor) -> bool:
        strides = matrix.stride()
        return len(strides) > 1 and bool(strides[-2] == 1) and bool(strides[-1] != 1)

    def conjugate(self, array: Tensor) -> Tensor:
        return array.conj() if array.is_complex() else array

    def cast(self, array: Tensor, dtype: DType) -> Tensor:
        if _dtype_of(array.dtype) is dtype:
            return array
        return (array.real if array.is_complex() and dtype.kind != "complex" else array).to(torch_type(dtype))

    def full(self, like: Tensor, shape: Shape, dtype: DType, value: int = 0) -> Tensor:
        return torch.full(shape, value, dtype=torch_type(dtype), device=like.device)

    def broadcast(self, array: Tensor, shape: Shape) -> Tensor:
        return array.expand(shape)

    def permute(self, array: Tensor, axes: Sequence[int]) -> Tensor:
        return array.permute(axes)

    def swap(self, array: Tensor, first: int = -1, second: int = -2) -> Tensor:
        return array.transpose(first, second)

    def flip(self, array: Tensor, axes: Sequence[int]) -> Tensor:
        return array.flip(tuple(axes))

    def pad(self, array: Tensor, shape: Shape) -> Tensor:
        counts = [wanted - extent for wanted, extent in zip(shape, array.shape, strict=True)]
        return torch.constant_pad_nd(array, [side for count in reversed(counts) for side in (0, count)])

    def take_rows(self, matrix: Tensor, indices: Tensor) -> Tensor:
        indices, rows = indices.to(matrix.device, torch.int64), matrix.shape[0]
        with_zeros = torch.cat([matrix, matrix.new_zeros(1, matrix.shape[1])])
        return with_zeros.index_select(0, indices.clamp(-1, rows).remainder(rows + 1))

    def group_masks(self, like: Tensor, offsets: Tensor, rows: int) -> Tensor:
        ends, row = offsets.to(like.device, torch.int64).cummax(0).values, torch.arange(rows, device=like.device)
        return (row < ends[:, None]) & (row >= torch.constant_pad_nd(ends, [1, -1])[:, None])


TORCH = Torch()


class AnygemmCall(torch.autograd.Function):  # type: ignore[misc]
    """What is stored for the backward pass is among its outputs, so that second derivatives flow through it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tape: Tape, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tape.results(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.tape = tape = inputs[0]
        ctx.save_for_backward(*tape.kept(inputs[1:], output))
        ctx.set_materialize_grads(False)
        if not all(tape.recording.smooth):
            ctx.mark_non_differentiable(
                *[x for x, is_it in zip(output, tape.recording.smooth, strict=True) if not is_it]
            )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, asked = ctx.tape, iter(ctx.needs_input_grad[1:])
        needed = [
            number is None and next(asked) and is_it
            for number, is_it in zip(tape.numbers, tape.recording.needed, strict=True)
        ]
        found = tape.gradients(ctx.saved_tensors, gradients, needed)
        return None, *[each for each, number in zip(found, tape.numbers, strict=True) if number is None]


# `Function.apply` adds many microseconds of checks for `torch.func`, which its callers have ruled out.
record = super(torch.autograd.Function, AnygemmCall).apply


def _with_autograd(operator: Any, keys: Any, tensors: list[Tensor], text: str) -> Sequence[Tensor]:
    call, numbers = from_text(text)
    values = filled(numbers, tensors)
    if needed := _needed(values):
        return list(record(Tape(TORCH, call, values, needed), *tensors)[: len(call.out_dtypes)])
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, tensors, text)  # type: ignore[no-any-return]


def _mapped(tensors: Sequence[Tensor], axes: Sequence[int | None], text: str) -> list[Tensor]:
    """The results of a call that is mapped over these axes, with the mapped axis first."""
    call, numbers = from_text(text)
    tensors = [each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes, strict=True)]
    mapped = [each is True for each in filled([x if x is None else 0 for x in numbers], [x is not None for x in axes])]
    values = filled(numbers, tensors)
    if (results := batched(TORCH, call, values, mapped)) is not None:
        return list(results)
    rounds = zip(*(each.unbind() for each, is_it in zip(values, mapped, strict=True) if is_it), strict=True)
    shared = [None if is_it else each for each, is_it in zip(values, mapped, strict=True)]
    return [torch.stack(each) for each in zip(*(TORCH.run(call, filled(shared, own)) for own in rounds), strict=True)]


def _under_vmap(_: Any, axes: tuple[Any, ...], tensors: list[Tensor], text: str) -> tuple[list[Tensor], list[int]]:
    results = _mapped(tensors, axes[0], text)
    return results, [0] * len(results)


def _under_batched_gradients(tensors: list[Tensor], text: str) -> list[Tensor]:
    """`is_grads_batched` uses an older vmap, whose own loop takes no list. Only one level of it can be in use."""
    axes = [0 if _functorch.is_legacy_batchedtensor(each) else None for each in tensors]
    tensors = [
        x if axis is None else torch._remove_batch_dim(x, 1, 1, 0) for x, axis in zip(tensors, axes, strict=True)
    ]
    return [torch._add_batch_dim(each, 0, 1) for each in _mapped(tensors, axes, text)]


for _name in NAMES:
    LIBRARY.impl(
        _name, partial(_with_autograd, getattr(torch.ops.anygemm, _name).default), "Autograd", with_keyset=True
    )
    LIBRARY.impl(_name, _under_batched_gradients, "Batched")
    torch.library.register_vmap(f"anygemm::{_name}", _under_vmap, lib=LIBRARY)
