"""The `forward` methods that `accelerate` gives to layers. Each reads its parameters afresh on every call."""

import copyreg
import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

import anygemm as ag
from anygemm.arrays.packing import borrow
from anygemm.arrays.placement import default_device, device_holding
from anygemm.operations.linear import linear

from . import eager, kinds, linear_layer

_is_autocasting = torch._C._is_any_autocast_enabled


class _Frozen(NamedTuple):
    """A packed weight, and what shows that it is still the layer's."""

    packed: Any
    source: Tensor
    version: int


_MIXINS: dict[str, type] = {}
"""By their `anygemm_kind`."""


class Accelerated:
    """The first base class of an accelerated layer. The second is the layer's own class."""

    anygemm_kind: str
    """What pickles call this kind of layer."""
    anygemm_options: tuple[bool, str, bool] = False, "ieee", False
    """`frozen`, `precision` and `batch_invariant`. Pickles hold it, so its form must not change."""
    anygemm_obstacle: str | None = None
    """Why a call ran on PyTorch, if any has."""
    anygemm_frozen: _Frozen | None = None
    weight: Any
    bias: Any

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _MIXINS.setdefault(cls.anygemm_kind, cls)

    def on_pytorch(self, obstacle: str, x: Any) -> Any:
        if not torch.compiler.is_compiling():
            vars(self)["anygemm_obstacle"] = obstacle
        return super().forward(x)  # type: ignore[misc]

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """`to`, `half` and the like come through here. A packed weight would keep the old memory alive."""
        applied = super()._apply(*args, **keywords)  # type: ignore[misc]
        if self.anygemm_frozen and not _is_same_memory(self.weight, self.anygemm_frozen.source):
            del vars(self)["anygemm_frozen"]
        return applied

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        assert isinstance(state, dict)
        kept = {name: value for name, value in state.items() if name not in ("anygemm_frozen", "anygemm_obstacle")}
        if type(self).__module__ != __name__:  # a subclass of the user's own
            return copyreg.__newobj__, (type(self),), kept  # type: ignore[attr-defined]
        return blank_layer, (type(self).__bases__[1], self.anygemm_kind), kept


class Linear(Accelerated):
    anygemm_kind = "linear"
    by_rows = True
    """Whether the weight is (N, K)."""

    def forward(self, input: Any) -> Any:
        """Multiplies by the quickest path that the input allows, and leaves to PyTorch what anygemm cannot take."""
        weight, bias, (frozen, precision, invariant) = self.weight, self.bias, self.anygemm_options
        kind = kinds.kind_of(input, weight, bias)
        if kind == kinds.NOT_PLAIN and _is_padded_batch(input):
            parts = input.unbind()
            rows = Linear.forward(self, torch.cat(parts))
            return torch.nested.as_nested_tensor(list(rows.split([len(each) for each in parts])))
        if kind == kinds.NOT_PLAIN and (obstacle := _obstacle(input, weight, bias)):
            return self.on_pytorch(obstacle, input)
        try:
            if kind == kinds.NOT_PLAIN or _is_autocasting():
                return linear_layer.layer(input, weight, bias, None, self.by_rows, precision, invariant)
            if kind == kinds.RECORDED:
                return eager.record_linear(input, weight, bias, (self.by_rows, precision, invariant))
            operand = self._packed(weight) if frozen else weight
            return linear(input, operand, bias, None, self.by_rows, precision, invariant)
        except ag.ShapeError:  # this raises it again, in a layer's terms
            return linear_layer.layer(input, weight, bias, None, self.by_rows, precision, invariant)
        except (ag.BackendError, ag.PlacementError):
            if obstacle := _device_obstacle(weight):
                return self.on_pytorch(obstacle, input)
            raise

    def _packed(self, weight: Tensor) -> Any:
        """The packed form of a frozen weight. It is packed again after any write that autograd can see."""
        frozen, version = self.anygemm_frozen, 0 if weight.is_inference() else weight._version
        if frozen is None or frozen.version != version or not _is_same_memory(weight, frozen.source):
            # A GPU reads aligned 16-bit weights as they are, and a parametrised weight is new on every call.
            as_it_is = weight.is_cuda and weight.element_size() == 2 and weight.shape[-1] % 8 == 0
            if as_it_is or not isinstance(weight, torch.nn.Parameter):
                return weight
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():  # packing waits for the stream
                return weight
            source = weight.detach()
            packed = ag.pack(source) if is_misaligned(source) else borrow(source)
            frozen = vars(self)["anygemm_frozen"] = _Frozen(packed, source, version)
        return frozen.packed


class Conv1D(Linear):
    """For Hugging Face's `Conv1D`, which is a linear layer with a weight of (K, N)."""

    anygemm_kind = "conv1d"
    by_rows = False

    def forward(self, x: Any) -> Any:
        return Linear.forward(self, x)


class Conv2d(Accelerated):
    """For the convolutions that `is_faster` accepts."""

    anygemm_kind = "conv2d"
    MOST_STEM_CHANNELS, MOST_TERMS = 4, 512 * 9

    stride: Any
    padding: Any
    dilation: Any

    @staticmethod
    def is_faster(layer: Any) -> bool:
        """Whether anygemm beats PyTorch on this layer, which it does in two cases.

        cuDNN is slow on the few channels of a first layer. And PyTorch adds a bias in a second pass, which is a large
        share of the time when the sums are short.
        """
        if layer.groups != 1 or layer.padding_mode != "zeros":
            return False
        is_short = layer.in_channels * math.prod(layer.kernel_size) <= Conv2d.MOST_TERMS
        return bool(layer.in_channels <= Conv2d.MOST_STEM_CHANNELS or (layer.bias is not None and is_short))

    def forward(self, input: Any) -> Any:
        weight, bias = self.weight, self.bias
        kind = kinds.kind_of(input, weight, bias)
        if kind == kinds.RECORDED:
            return self.on_pytorch("a convolution is taken only where no gradient is recorded", input)
        if kind == kinds.NOT_PLAIN or _is_autocasting() or input.ndim != 4 or input.dtype != weight.dtype:
            return self.on_pytorch("a convolution is taken only for a plain batch of images, in eager mode", input)
        if not input.is_cuda or input.element_size() != 2:
            return self.on_pytorch("PyTorch is as fast, except with 16-bit floats on an NVIDIA GPU", input)
        if input.shape[1] > self.MOST_STEM_CHANNELS and not (input.stride(1) == weight.stride(1) == 1):
            return self.on_pytorch("PyTorch is as fast, unless the input and the weight are channels-last", input)
        if obstacle := _device_obstacle(weight):
            return self.on_pytorch(obstacle, input)
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return ag.conv(input, weight, bias=bias, channel_axis=1, **steps)


@cache
def accelerated_class(own: type, mixin: type) -> type:
    """A subclass of a layer's own class and a mixin. It keeps the own class's name, by which libraries know layers."""
    return type(own.__name__, (mixin, own), {"__module__": __name__})


def blank_layer(own: type, kind: str) -> Any:
    """An accelerated layer for a pickle to fill in."""
    return object.__new__(accelerated_class(own, _MIXINS[kind]))


blank_layer.__module__ = "anygemm.torch"  # the name that pickles use


def _is_padded_batch(x: Any) -> bool:
    """Whether it is the kind of nested tensor that `nn.TransformerEncoder` makes of a batch with a padding mask."""
    return type(x) is Tensor and x.is_nested and x.dim() == 3


def is_misaligned(tensor: Tensor) -> bool:
    """Whether its address is no multiple of its element size, as with weights that are mapped from some files."""
    return bool(tensor.data_ptr() % tensor.element_size())


def _is_same_memory(weight: Tensor, source: Tensor) -> bool:
    return bool(
        weight.data_ptr() == source.data_ptr() and weight.shape == source.shape and weight.stride() == source.stride()
    )


def _is_differentiated_by_func() -> bool:
    """Whether a transform of `torch.func` other than `vmap` may be active, at any depth."""
    if not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    return torch.compiler.is_compiling() or any(
        each.key() != functorch.TransformType.Vmap for each in functorch.get_interpreter_stack()
    )


def _obstacle(x: Any, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why a call must go to PyTorch, as not even anygemm's operator can take it. None if the operator can."""
    if _is_differentiated_by_func():
        return "it is inside torch.func.grad or a similar transform"
    for name, tensor in (("input", x), ("weight", weight), ("bias", weight if bias is None else bias)):
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"its {name} is a {type(tensor).__name__}, not a plain tensor"
        if tensor.is_nested or tensor.layout != torch.strided:
            return f"its {name} is a nested or sparse tensor"
        if tensor.device.type not in ("cpu", "cuda", "xpu"):
            return f"its {name} is on the device {tensor.device}, which anygemm does not reach"
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return f"its {name} is {tensor.dtype}, which is not a floating-point type"
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return "it is inside a forward-mode derivative"
    return None


def _device_obstacle(weight: Tensor) -> str | None:
    try:
        device = default_device() if weight.is_cpu else device_holding(weight.__dlpack_device__(), "its weight")
        device.native.require_usable()
    except (ag.BackendError, ag.PlacementError) as error:
        return str(error)
    return None
