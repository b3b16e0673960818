"""Times `conv` against PyTorch (cuDNN or oneDNN), and `convolve2d` against SciPy or, on a GPU, a plain copy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from anygemm import Config, conv, convolve2d
from anygemm.conformance.accuracy import Array, Reference
from anygemm.conformance.convolution import correlate
from anygemm_builder.model.dtypes import DType, widened

from .contest import Arena, Contest, Run, Specs, Workload, installed


def _reference(x: Array, w: Array, stride: int, groups: int = 1) -> Reference:
    padding = [(taps // 2, taps // 2) for taps in w.shape[1:3]]
    value = correlate(x, w, (stride, stride), padding, (1, 1), groups)
    magnitude = correlate(abs(x), abs(w), (stride, stride), padding, (1, 1), groups)
    return Reference(value, magnitude, w[0].size)


@dataclass(frozen=True)
class Layer(Workload):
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
    def flops(self) -> int:
        outputs = self.images * (self.side // self.stride) ** 2 * self.filters
        return 2 * outputs * self.taps**2 * (self.channels // self.groups)

    def operation(self, arrays: Specs) -> partial[Any]:
        x = arrays.random((self.images, self.side, self.side, self.channels), self.dtype)
        w = arrays.random((self.filters, self.taps, self.taps, self.channels // self.groups), self.dtype)
        return partial(conv, x, w, stride=self.stride, padding=self.taps // 2, groups=self.groups)

    def contest(self, arena: Arena) -> Contest:
        ours = self.ours(arena)
        x, w = ours.args

        def check(result: Any) -> None:
            reference = _reference(arena.wide(x[-1:]), arena.wide(w), self.stride, self.groups)
            reference.check(arena.wide(result[-1:]), widened(self.dtype), self.dtype, str(self))

        peers: dict[str, Run] = {}
        if torch := arena.torch:
            torch.backends.cudnn.benchmark = True
            tensors = (torch.as_tensor(each).permute(0, 3, 1, 2) for each in (x, w))
            options = {name: ours.keywords[name] for name in ("stride", "padding", "groups")}
            peers["cuDNN" if arena.on_gpu else "PyTorch"] = partial(torch.conv2d, *tensors, **options)
        return Contest(ours, peers, check)

    def __str__(self) -> str:
        stride = f" stride {self.stride}" if self.stride > 1 else ""
        taps = f"{self.taps}x{self.taps}{stride}{' depthwise' if self.groups > 1 else ''}"
        return f"{self.images} of {self.side}^2, {self.channels} to {self.filters}, {taps} {self.dtype}"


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
