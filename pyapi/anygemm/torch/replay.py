"""Repeats a traced epilogue with PyTorch's own operators, which autograd and `torch.compile` can follow."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anygemm_builder.epilogue.evaluation import checked_axis
from anygemm_builder.epilogue.reductions import POSITIONS, Reducer
from anygemm_builder.epilogue.tracing import Trace, constant_value
from anygemm_builder.model.dtypes import as_dtype

Steps = Sequence[tuple[str, tuple[int, ...], Any]]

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


def plain_steps(trace: Trace) -> Steps:
    """The trace's steps as nothing but tuples, numbers and names."""

    def detail(step: Any) -> Any:
        if step.op == "constant":
            return constant_value(step)
        if step.op == "reduce":
            return tuple(step.detail)
        return step.detail.numpy_name if step.op in ("cast", "astype") else step.detail

    return tuple((step.op, step.args, detail(step)) for step in trace.steps)


def replay(steps: Steps, outputs: Sequence[int], sums: Sequence[Tensor], has_axes: tuple[bool, bool]) -> list[Tensor]:
    """`has_axes` says whether the sums have an axis of rows, and one of columns. It works in f32 at least."""
    like = sums[0]
    wide = torch.promote_types(like.dtype, torch.float32)
    values: list[Tensor] = []
    for op, positions, detail in steps:
        args = [values[each] for each in positions]
        if op == "acc":
            values.append(sums[detail or 0].to(wide))
        elif op == "constant":
            dtype = wide.to_real() if isinstance(detail, float) else None
            values.append(torch.full((), detail, dtype=dtype, device=like.device))
        elif op in ("row", "col", "batch", "axis"):
            values.append(_coordinate(op, detail, like, has_axes))
        elif op == "reduce":
            values.append(_reduced(Reducer(*detail), args[0].expand(like.shape)))
        elif op in ("cast", "astype"):
            values.append(_converted(args[0], getattr(torch, detail), saturates=op == "cast"))
        else:
            args = [each.to(wide) if each.is_floating_point() and each.itemsize < 4 else each for each in args]
            values.append(_OWN_NAMES[op](*args) if op in _OWN_NAMES else getattr(torch, op)(*args))
    return [_as_result(steps[each][0], values[each], like) for each in outputs]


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
    if saturates and as_dtype(dtype).is_integer:
        limits = torch.iinfo(dtype)
        value = (value.round().nan_to_num() if value.is_floating_point() else value).clamp(limits.min, limits.max)
    return value.to(dtype)
