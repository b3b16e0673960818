"""The operator `anygemm::call`, through which PyTorch sees any of our operations. `framework` adds its rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm.autodiff.calls import Call, filled, from_text, to_text
from anygemm.autodiff.results import result_shapes, result_types
from anygemm_builder.model.dtypes import DType, as_dtype

LIBRARY = torch.library.Library("anygemm", "FRAGMENT")
NAMES = ("call", "call_with_numbers")
"""The second reads numbers from host tensors, and a CUDA graph would keep those that it was recorded with."""


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy_name)


def _is_number(call: Call, position: int, values: Sequence[Any]) -> bool:
    """Whether a tensor only carries a number. `torch.compile` keeps such a number out of its graph."""
    value = values[position]
    if not isinstance(value, Tensor) or value.ndim or not value.is_cpu:
        return False
    return not values[0].is_cpu or call.names[position : position + 1] in (("alpha",), ("beta",))


def through_operator(call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
    tensors = [each for each in values if isinstance(each, Tensor)]
    text = to_text(call, [None if isinstance(each, Tensor) else each for each in values])
    name = NAMES[any(_is_number(call, at, values) for at in range(len(values)))]
    return getattr(torch.ops.anygemm, name).default(tensors, text)  # type: ignore[no-any-return]


def launch(call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
    """Runs the kernels, and leaves the call's outs as they are."""
    if call.outs:
        copies = [each.clone(memory_format=torch.contiguous_format) for each in values[-call.outs :]]
        values = [*values[: -call.outs], *copies]
    return call.run(values)


def _run(tensors: list[Tensor], text: str) -> list[Tensor]:
    call, numbers = from_text(text)
    values = filled(numbers, tensors)
    values = [each.item() if _is_number(call, at, values) else each for at, each in enumerate(values)]
    with torch.no_grad():
        return [each.contiguous() for each in launch(call, values)]


def _empty_results(tensors: list[Tensor], text: str) -> list[Tensor]:
    call, numbers = from_text(text)
    values = filled(numbers, tensors)
    shapes = [tuple(each.shape) if isinstance(each, Tensor) else () for each in values]
    kinds: Any = tuple(as_dtype(each.dtype) if isinstance(each, Tensor) else type(each) for each in values)
    results = zip(result_shapes(call, shapes), result_types(call, kinds), strict=True)
    return [tensors[0].new_empty(shape, dtype=torch_type(dtype)) for shape, dtype in results]


for _name, _tags in zip(NAMES, ((), (torch.Tag.cudagraph_unsafe,)), strict=True):
    LIBRARY.define(f"{_name}(Tensor[] tensors, str text) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, *_tags))
    LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anygemm::{_name}", _empty_results, lib=LIBRARY)
