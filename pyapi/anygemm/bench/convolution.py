"""Times `conv` against PyTorch (cuDNN or oneDNN), and `convolve2d` against SciPy or, on a GPU, a plain copy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, Device, Plan, TensorSpec, conv, convolve2d
from anygemm.conformance.accuracy import Array, Reference
from anygemm.conformance.convolution import correlate
from anygemm_builder.model.dtypes import DType, widened

from .contest import Arena, Contest, Run, installed


def _reference(x: Array, w: Array, stride: int, groups: int = 1) -> Reference:
    padding = [(taps // 2, taps // 2) for taps in w.shape[1:3]]
    value = correlate(x, w, (stride, stride), padding, (1, 1), groups)
    magnitude = correlate(abs(x), abs(w), (stride, stride), padding, (1, 1), groups)
    return Reference(value, magnitude, w[0].size)


@dataclass(frozen=True)
class Layer:
    """A layer of square images and filters, padded by half a filter. Every contender has its channels last."""

    images: int
    side: int
    channels: int
    filters: int
    taps: int
    dtype: DType
    stride: int = 1
    groups: int = 1
    config: Config | None = None

    @property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        x = (self.images, self.side, self.side, self.channels)
        w = (self.filters, self.taps, self.taps, self.channels // self.groups)
        return x, w

    @property
    def flops(self) -> int:
        return 2 * self.images * (self.side // self.stride) ** 2 * int(np.prod(self._shapes[1]))

    @property
    def _options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.taps // 2, "groups": self.groups}

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        specs = tuple(TensorSpec(shape, self.dtype) for shape in self._shapes)
        return Plan(conv, specs, self._options | {"config": self.config, "device": device}, target)

    def contest(self, arena: Arena) -> Contest:
        x, w = (arena.random(shape, self.dtype) for shape in self._shapes)

        def check(result: Any) -> None:
            reference = _reference(arena.wide(x[-1:]), arena.wide(w), self.stride, self.groups)
            reference.check(arena.wide(result[-1:]), widened(self.dtype), self.dtype, str(self))

        peers: dict[str, Run] = {}
        if torch := arena.torch:
            torch.backends.cudnn.benchmark = True
            tensors = (torch.as_tensor(each).permute(0, 3, 1, 2) for each in (x, w))
            peers["cuDNN" if arena.on_gpu else "PyTorch"] = partial(torch.conv2d, *tensors, **self._options)
        return Contest(partial(conv, x, w, **self._options, config=self.config, device=arena.device), peers, check)

    def __str__(self) -> str:
        stride = f" stride {self.stride}" if self.stride > 1 else ""
        taps = f"{self.taps}x{self.taps}{stride}{' depthwise' if self.groups > 1 else ''}"
        return f"{self.images} of {self.side}^2, {self.channels} to {self.filters}, {taps} {self.dtype}"


@dataclass(frozen=True)
class Filter:
    """A filter over one square image, in mode "same"."""

    side: int
    taps: tuple[int, int]
    dtype: DType
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * self.side**2 * self.taps[0] * self.taps[1]

    def plan(self, device: Device | None, target: str | None = None) -> Plan:
        specs = TensorSpec((self.side, self.side), self.dtype), TensorSpec(self.taps, self.dtype)
        return Plan(convolve2d, specs, {"mode": "same", "config": self.config, "device": device}, target)

    def contest(self, arena: Arena) -> Contest:
        image, kernel = arena.random((self.side, self.side), self.dtype), arena.random(self.taps, self.dtype)

        def check(result: Any) -> None:
            # The last 64 rows are checked. The reference starts 64 rows higher, so that its top edge does not count.
            strip, flipped = arena.wide(image[-128:]), arena.wide(kernel)[::-1, ::-1]
            reference = _reference(strip[None, ..., None], flipped[None, ..., None], stride=1)
            last = Reference(reference.value[0, -64:, :, 0], reference.magnitude[0, -64:, :, 0], reference.k)
            last.check(arena.wide(result[-64:]), widened(self.dtype), self.dtype, str(self))

        peers: dict[str, Run] = {}
        if arena.on_gpu:
            peers["a plain copy"] = image.clone
        elif ndimage := installed("scipy.ndimage"):
            peers["ndimage.convolve"] = partial(ndimage.convolve, image, kernel, mode="constant")
            if 1 in self.taps:
                axis = int(self.taps[0] == 1)
                peers["ndimage.convolve1d"] = partial(ndimage.convolve1d, image, kernel.ravel(), axis, mode="constant")
        ours = partial(convolve2d, image, kernel, "same", config=self.config, device=arena.device)
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        return f"{self.taps[0]}x{self.taps[1]} filter on {self.side}^2 {self.dtype}"
