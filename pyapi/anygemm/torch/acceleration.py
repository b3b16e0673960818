"""`accelerate`, which moves a model's layers to anygemm, and `left_on_pytorch`, which lists those that did not move."""

from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

import anygemm as ag
from anygemm import ArgumentError, ArgumentTypeError, Quantized
from anygemm.operations.fused import flag
from anygemm.operations.quantized.quantize import FORMAT_NAMES
from anygemm_builder.model.quantized import FORMATS
from anygemm_builder.problem.problem import PRECISION_NAMES

from . import layers
from .quantized_layers import QuantizedConv1D, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

_METHODS = ("forward", "_conv_forward")
_OTHERS = (nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
"""Layers that multiply matrices inside one of PyTorch's own functions."""


def accelerate(
    model: Model,
    *,
    frozen: bool = False,
    quantize: str | None = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Model:
    """Makes a model's linear layers run on anygemm, and its convolutions where that is faster.

    The model is changed in place. Its parameters stay as they are, so it can be trained, moved, copied and saved as
    before. `left_on_pytorch` lists the layers that were not taken.

    Args:
        model: Any `torch.nn.Module`.
        frozen: A promise that the weights will not change, so that they may be packed. It is for inference.
        quantize: A format of `anygemm.quantize`, such as "int4". Each linear layer's weight is replaced by its codes,
            unless another kind of module shares it. The weights must be loaded, and not quantised in another format.
        precision, batch_invariant: As for `anygemm.gemm`.

    Returns:
        `model`.

    Example:
        >>> model = ag.torch.accelerate(torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.ReLU()))
        >>> model(torch.ones(2, 2)).shape
        torch.Size([2, 2])
    """
    _check_model(model)
    options = flag("frozen", frozen), PRECISION_NAMES.read(precision), flag("batch_invariant", batch_invariant)
    unused = _never_called(model)
    # Every weight is quantised before any layer changes, so that an error leaves the model as it was.
    codes = {} if quantize is None else _quantized_weights(model, FORMAT_NAMES.read(quantize), unused)
    for layer in model.modules():
        if layer in codes:
            _quantize_layer(layer, codes.pop(layer))
        if quantize and isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # or it takes its first layer's weights for tensors
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0  # or in inference it takes a shortcut past its linear layers
        mixin = _mixin_for(layer)
        if mixin and not isinstance(layer, layers.Accelerated) and not _obstacle(layer, unused):
            own: type = type(layer)
            layer.__class__ = layers.accelerated_class(own, mixin)
        if isinstance(layer, layers.Accelerated):
            _align_parameters(layer)
            vars(layer).update(anygemm_options=options, anygemm_obstacle=None)
            if not frozen:
                vars(layer).pop("anygemm_frozen", None)
    return model


def _align_parameters(layer: nn.Module) -> None:
    """Moves each misaligned parameter to new memory, or every call would have to copy it. Tied ones stay tied."""
    for parameter in layer.parameters(recurse=False):
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided and layers.is_misaligned(parameter):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()


def _check_quantizable(model: nn.Module, format: str) -> None:
    """Raises if a linear layer has no original values to make codes of this format from."""
    for name, layer in model.named_modules():
        subject = f"the weight of {name or 'the model'}"
        if isinstance(layer, QuantizedLinear):
            held, wanted = layer.weight._storage.encoding, FORMATS[format]
            if (held.element, held.scale) != (wanted.element, wanted.scale):
                raise ArgumentError(f"{subject} is {held} already; for {format!r}, load the original weights again")
        elif _mixin_for(layer) in (layers.Linear, layers.Conv1D) and any(x.is_meta for x in layer.parameters()):
            raise ArgumentError(f"{subject} is on the meta device, with no values to quantise; load the weights first")


def _quantized_weights(model: nn.Module, format: str, never_called: set[nn.Module]) -> dict[nn.Module, Quantized]:
    """The (N, K) codes for each layer that can take them."""
    _check_quantizable(model, format)

    def can_take(layer: nn.Module) -> bool:
        if _mixin_for(layer) not in (layers.Linear, layers.Conv1D) or parametrize.is_parametrized(layer):
            return False
        is_plain = type(layer.weight) is nn.Parameter and layer.weight.is_floating_point()
        is_ours = type(layer).__module__ == layers.__name__
        return is_plain and (is_ours or not (isinstance(layer, layers.Accelerated) or _obstacle(layer, never_called)))

    able = {layer: name for name, layer in model.named_modules() if can_take(layer)}
    kept = {id(each) for layer in model.modules() if layer not in able for each in layer.parameters(recurse=False)}
    made: dict[tuple[int, bool], Quantized] = {}
    found = {}
    for layer, name in able.items():
        weight, by_rows = layer.weight, isinstance(layer, nn.Linear)
        if id(weight) in kept:
            continue
        try:
            if (key := (id(weight), by_rows)) not in made:
                made[key] = ag.quantize(weight if by_rows else weight.t(), format)
        except ag.Error as error:
            raise type(error)(f"the weight of {name or 'the model'} cannot be quantised: {error}") from None
        found[layer] = made[key]
    return found


def _quantize_layer(layer: nn.Module, codes: Quantized) -> None:
    own = type(layer).__bases__[1] if isinstance(layer, layers.Accelerated) else type(layer)
    layer.register_buffer("anygemm_place", torch.empty(0, dtype=torch.uint8, device=layer.weight.device), False)
    del layer.weight
    vars(layer).pop("anygemm_frozen", None)
    layer.__class__ = layers.accelerated_class(
        own, QuantizedLinear if isinstance(layer, nn.Linear) else QuantizedConv1D
    )
    layer.hold(codes)


def left_on_pytorch(model: nn.Module) -> dict[str, str]:
    """Lists the layers of a model that multiply matrices but run on PyTorch.

    A layer that `accelerate` took is listed too if one of its calls since then had to go to PyTorch.

    Args:
        model: Any `torch.nn.Module`, usually one that has been through `accelerate`.

    Returns:
        A dict from each such layer's name to the reason.

    Example:
        >>> model = torch.nn.ModuleDict({"memory": torch.nn.GRU(2, 2), "head": torch.nn.Linear(2, 2)})
        >>> ag.torch.left_on_pytorch(ag.torch.accelerate(model))
        {'memory': "it multiplies inside one of PyTorch's own functions"}
    """
    _check_model(model)
    reasons, unused = {}, _never_called(model)
    for name, layer in model.named_modules():
        if isinstance(layer, layers.Accelerated):
            reason = layer.anygemm_obstacle
        elif _mixin_for(layer):
            reason = _obstacle(layer, unused) or "it has not been through accelerate"
        elif isinstance(layer, nn.modules.conv._ConvNd):
            reason = "anygemm is not the faster for a convolution of this kind"
        else:
            reason = "it multiplies inside one of PyTorch's own functions" if isinstance(layer, _OTHERS) else None
        if reason:
            reasons[name] = reason
    return reasons


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _library_class(layer: nn.Module) -> type | None:
    """The class of PyTorch or Hugging Face whose `forward` we can replace, if the layer is one."""
    for each in type(layer).__mro__:
        if each in (nn.Linear, nn.Conv2d) or (
            each.__name__ == "Conv1D" and each.__module__.startswith("transformers.")
        ):
            return each
    return None


def _mixin_for(layer: nn.Module) -> type | None:
    """The class from `layers` that would accelerate this layer, if there is one."""
    if isinstance(layer, nn.Linear):
        return layers.Linear
    if isinstance(layer, nn.Conv2d):
        return layers.Conv2d if layers.Conv2d.is_faster(layer) else None
    return layers.Conv1D if _library_class(layer) else None


def _never_called(model: nn.Module) -> set[nn.Module]:
    """The layers whose weights PyTorch reads without calling their `forward`."""
    return {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}


def _obstacle(layer: nn.Module, never_called: set[nn.Module]) -> str | None:
    """Why a layer cannot be accelerated, though its kind can. None if nothing is in the way."""
    own, library = type(layer), _library_class(layer)
    if "forward" in vars(layer) or any(getattr(own, x, None) is not getattr(library, x, None) for x in _METHODS):
        return "it has a forward method of its own"
    if layer in never_called:
        return "MultiheadAttention reads its weight, and never calls it"
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is a lazy layer; run the model once, then accelerate it"
    if parametrize.is_parametrized(layer):
        return "it is parametrised, so PyTorch manages its class; accelerate the model first, then parametrise it"
    return None
