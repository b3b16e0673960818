"""Repeats a traced epilogue with PyTorch's own operators, which autograd and `torch.compile` can follow."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anygemm_builder.epilogue.evaluation import checked_axis
from anygemm_builder.epilogue.expression import TRANSCENDENTAL
from anygemm_builder.epilogue.recorded import Recorded
from anygemm_builder.epilogue.reductions import POSITIONS, Reducer

_OWN_NAMES: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    "rint": torch.round,
    "power": torch.pow,
    "conjugate": torch.conj,
    "cbrt": lambda x: x.sign() * x.abs().pow(1 / 3),
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "max": torch.amax,
    "min": torch.amin,
}
"""The operations that PyTorch does not have under NumPy's name."""


_GIVE_FLOATS = (*TRANSCENDENTAL - {"power"}, "divide", "sqrt", "hypot", "copysign")
_COUNT_BOOLS = ("subtract", "negative", "absolute", "floor_divide", "remainder", "fmod", "power", "floor", "rint")


class Replay:
    """An epilogue's values for some sums. As in a kernel, floats are computed in f32 at least."""

    def __init__(self, sums: Sequence[Tensor], has_axes: tuple[bool, bool]) -> None:
        """`has_axes` says whether the sums have an axis of rows, and one of columns."""
        self.sums, self.has_axes, self.like = sums, has_axes, sums[0]
        self.real = torch.float64 if self.like.dtype in (torch.float64, torch.complex128) else torch.float32
        self.known: list[tuple[Recorded, Tensor]] = []

    def result(self, expr: Recorded) -> Tensor:
        return _as_result(expr.op, self.value(expr), self.like)

    def value(self, expr: Recorded) -> Tensor:
        for earlier, value in self.known:
            if earlier is expr:
                return value
        value = self._computed(expr.op, [self.value(each) for each in expr.args], expr.detail)
        self.known.append((expr, value))
        return value

    def _computed(self, op: str, args: list[Tensor], detail: Any) -> Tensor:
        like = self.like
        if op == "acc":
            return self.sums[detail or 0].to(torch.promote_types(like.dtype, self.real))
        if op == "constant":
            return torch.full((), detail, dtype=self.real if isinstance(detail, float) else None, device=like.device)
        if op in ("row", "col", "batch", "axis"):
            return _coordinate(op, detail, like, self.has_axes)
        if op in ("cast", "astype"):
            return _converted(args[0], getattr(torch, detail.numpy_name), saturates=op == "cast")
        is_inexact = op in _GIVE_FLOATS or any(each.is_floating_point() for each in args)
        if is_inexact:
            args = [each if each.is_complex() or each.dtype is torch.float64 else each.to(self.real) for each in args]
        elif op in _COUNT_BOOLS:
            args = [each.int() if each.dtype is torch.bool else each for each in args]
        if op == "reduce":
            return _reduced(detail, args[0].expand(like.shape))
        return _OWN_NAMES[op](*args) if op in _OWN_NAMES else getattr(torch, op)(*args)


def _as_result(op: str, value: Tensor, like: Tensor) -> Tensor:
    if op == "reduce":
        return value
    keeps_type = op in ("cast", "astype") or value.dtype is torch.bool or (like.is_complex() != value.is_complex())
    return (value if keeps_type else value.to(like.dtype)).expand(like.shape).contiguous()


def _coordinate(op: str, detail: Any, like: Tensor, has_axes: tuple[bool, bool]) -> Tensor:
    batch_rank = like.ndim - sum(has_axes)
    if op == "axis":
        axes = [checked_axis(detail, like.ndim)]
    elif op == "batch":
        axes = list(range(batch_rank))
    else:
        axes = ([batch_rank] * has_axes[0]) if op == "row" else ([like.ndim - 1] * has_axes[1])
    shape = [like.shape[axis] if axis in axes else 1 for axis in range(like.ndim)]
    return torch.arange(math.prod(shape), device=like.device).reshape(shape)


def _reduced(reducer: Reducer, values: Tensor) -> Tensor:
    rule, axes = reducer.over(tuple(values.shape))
    if rule in POSITIONS:
        return getattr(torch, rule)(values.flatten(axes[0], axes[-1]) * 1, axes[0])
    return _OWN_NAMES[rule](values, axes) if rule in _OWN_NAMES else getattr(torch, rule)(values, axes)


def _converted(value: Tensor, dtype: torch.dtype, saturates: bool) -> Tensor:
    if not saturates or dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return value.to(dtype)
    limits = torch.iinfo(dtype)
    whole = value.round().nan_to_num() if value.is_floating_point() else value.long()
    return torch.where(whole >= limits.max, limits.max, whole.clamp(min=limits.min).to(dtype))
