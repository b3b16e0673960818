"""Tells whether PyTorch's dispatcher may be skipped, as a custom operator costs several launches' time.

Whatever PyTorch must see, such as a call under `torch.compile`, `vmap` or a tensor mode, goes to an operator.
"""

from collections.abc import Sequence

import torch

from anygemm import _core
from anygemm.arrays import torch_tensors

NOT_PLAIN, PLAIN, RECORDED = range(3)
"""How a call's tensors can be multiplied: only by an operator; directly; or directly, with a node for autograd."""

torch_tensors.teach_native_module()
_is_compiling, _is_transformed = torch.compiler.is_compiling, torch._C._are_functorch_transforms_active


def kind_of(*tensors: object) -> int:
    """Tells how tensors can be multiplied: `NOT_PLAIN`, `PLAIN` or `RECORDED`. Any of them may be None.

    Only real floating-point tensors that hold their values in memory, and that nothing traces, are plain or recorded.
    """
    return NOT_PLAIN if _is_compiling() or _is_transformed() else _core.kind_of_tensors(tensors)


def are_plain(values: Sequence[object]) -> bool:
    """Whether a call's values may skip the dispatcher. Numbers, indices and empty operands do not count."""
    floats = [x for x in values if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]
    return kind_of(*floats) != NOT_PLAIN or kind_of(*[x for x in floats if x.numel() or x.is_meta]) != NOT_PLAIN
