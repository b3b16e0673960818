"""Times `conv` against PyTorch (cuDNN or oneDNN), and `convolve2d` against SciPy or, on a GPU, a plain copy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, conv, convolve2d
from anygemm.conformance.accuracy import Array, Reference
from anygemm.conformance.convolution import correlate
from anygemm.conformance.filters import convolved
from anygemm_builder.model.dtypes import U8, DType, widened

from .contest import Arena, Contest, Run, Specs, Workload, installed


def _reference(x: Array, w: Array, stride: int, groups: int = 1) -> Reference:
    padding = [(taps // 2, taps // 2) for taps in w.shape[1:3]]
    value = correlate(x, w, (stride, stride), padding, (1, 1), groups)
    magnitude = correlate(abs(x), abs(w), (stride, stride), padding, (1, 1), groups)
    return Reference(value, magnitude, w[0].size)


@dataclass(frozen=True)
class Layer(Workload):
    """A layer of square images and filters, padded by half a filter. Every contender gets the same arrays."""

    images: int
    side: int
    channels: int
    filters: int
    taps: int
    dtype: DType
    stride: int = 1
    groups: int = 1
    config: Config | None = None
    channels_first: bool = False

    @property
    def flops(self) -> int:
        outputs = self.images * (self.side // self.stride) ** 2 * self.filters
        return 2 * outputs * self.taps**2 * (self.channels // self.groups)

    def operation(self, arrays: Specs) -> partial[Any]:
        def make(count: int, side: int, channels: int) -> Any:
            shape = (count, channels, side, side) if self.channels_first else (count, side, side, channels)
            return arrays.random(shape, self.dtype)

        x, w = make(self.images, self.side, self.channels), make(self.filters, self.taps, self.channels // self.groups)
        axis = 1 if self.channels_first else -1
        return partial(conv, x, w, stride=self.stride, padding=self.taps // 2, groups=self.groups, channel_axis=axis)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        x, w = ours.args

        def wide(array: Any) -> Array:
            return np.moveaxis(arena.wide(array), ours.keywords["channel_axis"], -1)

        def check(result: Any) -> None:
            reference = _reference(wide(x[-1:]), wide(w), self.stride, self.groups)
            reference.check(wide(result[-1:]), widened(self.dtype), self.dtype, str(self))

        peers: dict[str, Run] = {}
        if torch := arena.torch:
            torch.backends.cudnn.benchmark = True
            tensors = (torch.as_tensor(each).movedim(ours.keywords["channel_axis"], 1) for each in (x, w))
            options = {name: ours.keywords[name] for name in ("stride", "padding", "groups")}
            peers["cuDNN" if arena.on_gpu else "PyTorch"] = partial(torch.conv2d, *tensors, **options)
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        stride = f" stride {self.stride}" if self.stride > 1 else ""
        groups = {self.channels: " depthwise", 1: ""}.get(self.groups, f" in {self.groups} groups")
        taps, order = f"{self.taps}x{self.taps}{stride}{groups}", ", channels first" * self.channels_first
        return f"{self.images} of {self.side}^2, {self.channels} to {self.filters}, {taps} {self.dtype}{order}"


@dataclass(frozen=True)
class Filter(Workload):
    """A filter over one square image, in mode "same"."""

    side: int
    taps: tuple[int, int]
    dtype: DType
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * self.side**2 * self.taps[0] * self.taps[1]

    def operation(self, arrays: Specs) -> partial[Any]:
        image, kernel = arrays.random((self.side, self.side), self.dtype), arrays.random(self.taps, self.dtype)
        return partial(convolve2d, image, kernel, mode="same")

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        image, kernel = ours.args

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
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        return f"{self.taps[0]}x{self.taps[1]} filter on {self.side}^2 {self.dtype}"


@dataclass(frozen=True)
class Photograph(Workload):
    """A 5x5 blur of an 8-bit RGB image to 8 bits, with mirrored borders. A GPU's peer is ours with zero borders."""

    side: int
    peer: str = "scipy.ndimage"
    """On a CPU, this or "cv2"."""
    config: Config | None = None

    @property
    def flops(self) -> int:
        return 2 * 3 * self.side**2 * 25

    def operation(self, arrays: Specs) -> partial[Any]:
        weights = np.random.default_rng(0).random((5, 5), np.float32)
        image, kernel = arrays.random((self.side, self.side, 3), U8), arrays.put(weights / weights.sum())
        return partial(convolve2d, image, kernel, mode="same", boundary="mirror", channel_axis=-1, out_dtype="uint8")

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        image, kernel = ours.args

        def check(result: Any) -> None:
            strip, weights = arena.wide(image[-128:]), arena.wide(kernel)
            exact = np.stack([convolved(strip[..., each], weights, "same", "mirror") for each in range(3)], -1)
            if not abs(arena.wide(result[-64:]) - exact[-64:]).max() < 0.501:
                raise AssertionError(f"{self}: a pixel is not the nearest to the exact result")

        peers: dict[str, Run] = {}
        if arena.on_gpu:
            peers["zero borders"] = partial(ours, boundary="fill")
        elif (library := installed(self.peer)) and self.peer == "cv2":
            peers["OpenCV"] = partial(library.filter2D, image, -1, kernel[::-1, ::-1].copy())
        elif library:
            peers["ndimage.convolve"] = partial(library.convolve, image, kernel[..., None], mode="mirror")
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        return f"5x5 filter on {self.side}^2 RGB uint8, mirrored"
