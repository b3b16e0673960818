"""Casts operands as autocast does, through its cache of parameters that have been cast already."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _Intercept(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the first argument that autocast hands on to `addbmm`, and stops that operator from running."""

    cast: Tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if operator is not torch.ops.aten.addbmm.default:
            return operator(*args, **keywords or {})
        self.cast = args[0]
        return args[0].new_empty(0)


def narrowed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands in autocast's type, or as they are if it is off."""
    if a.is_meta or not torch.is_autocast_enabled(a.device.type):
        return a, b
    dtype = torch.get_autocast_dtype(a.device.type)
    return _cast(a, dtype), _cast(b, dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_floating_point() or x.dtype in (torch.float64, dtype):
        return x
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not _is_cached(x):
        return x.to(dtype)
    # Python has no function for autocast's cache, but every operator that autocast narrows goes through it.
    if x.is_cuda:
        return torch._VF.einsum("...->...", (x,))  # which gives a view of its argument, and is quick
    # This one saves nothing of its first argument for a backward pass.
    unused = torch.empty(0, 0, 0, dtype=dtype, device=x.device)
    with _Intercept() as intercept:
        torch.addbmm(x, unused, unused)
    return intercept.cast


def _is_cached(x: Tensor) -> bool:
    if torch._C._are_functorch_transforms_active():  # the interception would see a tensor with their wrappers off
        return False
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.dtype == torch.float32
    return plain and x.requires_grad and x.is_leaf and torch.is_autocast_cache_enabled()
