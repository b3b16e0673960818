"""What `accelerate(quantize=...)` makes of a linear layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anygemm import ArgumentError, ArgumentTypeError, Quantized

from . import linear_layer
from .layers import Accelerated

_SAVED = ("codes", "scale", "zero", "offset", "global_scale", "g_idx", "element")
"""The arguments of `Quantized` that a state_dict holds, if they are arrays. `element` is one only if it is a table."""


class QuantizedLinear(Accelerated):
    """The first base class of a quantised layer. Its `weight` is a `Quantized`, and no longer a parameter."""

    anygemm_kind = "quantized linear"
    by_rows = True
    """Whether the weight is (N, K)."""

    anygemm_place: Tensor
    """An empty buffer. PyTorch moves it with the layer, and the weight follows it."""

    def forward(self, input: Any) -> Any:
        _, precision, invariant = self.anygemm_options
        return linear_layer.layer(input, self._by_rows(), self.bias, None, True, precision, invariant)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, Quantized):
            raise ArgumentTypeError(f"the weight of a quantised layer must be a Quantized, not {type(value).__name__}")
        super().__setattr__(name, value)

    def _by_rows(self) -> Any:
        return self.weight if self.by_rows else self.weight.T

    def hold(self, weight: Quantized) -> None:
        """Takes an (N, K) weight."""
        vars(self)["weight"] = weight if self.by_rows else weight.T
        self._by_rows()  # it is kept with the weight, so torch.compile finds it there

    def _rebuilt(self, arguments: dict[str, Any]) -> Quantized:
        """The (N, K) weight, made again on the layer's device from what its `arguments` method gives."""
        codes = torch.as_tensor(arguments["codes"]).to(self.anygemm_place.device)
        weight = Quantized(**arguments | {"codes": codes})
        return weight.T if self._by_rows()._turned else weight

    def _follow(self) -> None:
        if self.anygemm_place.is_meta:
            raise ArgumentError("a quantised layer holds its values, so it cannot move to the meta device")
        if getattr(self.weight._memory, "device", None) != self.anygemm_place.device:
            self.hold(self._rebuilt(self.weight.arguments()))

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """`to`, `cuda` and the like come through here."""
        applied = super()._apply(*args, **keywords)
        self._follow()
        return applied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._follow()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        for _, key, array in _saved(self.weight.arguments(), prefix):
            destination[key] = torch.from_numpy(array)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, unexpected, errors = rest
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]
        arguments = self.weight.arguments()
        for name, key, own in _saved(arguments, prefix):
            if key not in state:
                missing.append(key)
                return
            unexpected[:] = [each for each in unexpected if each != key]
            given = state[key].cpu()
            if given.shape != own.shape or given.dtype != torch.from_numpy(own).dtype:
                errors.append(
                    f"{key} is {given.dtype} of shape {tuple(given.shape)}, but must be {own.dtype} of {own.shape}"
                )
                return
            arguments[name] = given.numpy().view(arguments[name].dtype)
        self.hold(self._rebuilt(arguments))


class QuantizedConv1D(QuantizedLinear):
    anygemm_kind = "quantized conv1d"
    by_rows = False

    def forward(self, x: Any) -> Any:
        return QuantizedLinear.forward(self, x)


def _saved(arguments: dict[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """The name of each argument that is saved, its key, and its array. The key of the codes also names their kind."""
    kind = arguments["element"] if isinstance(arguments["element"], str) else "codes"
    for name in _SAVED:
        if isinstance(array := arguments.get(name), np.ndarray):
            if array.itemsize == 1 or array.dtype.name == "bfloat16":  # as bits, since PyTorch reads few such types
                array = array.view(np.uint8 if array.itemsize == 1 else np.int16)
            yield name, f"{prefix}weight_{kind if name == 'codes' else name}", array
