"""Stages of convolutions, against a sum of shifted products in float64."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygemm import epilogue as ep
from anygemm.operations.convolution import conv, convolve2d
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, C64, F32, I8, I32, DType

from .accuracy import Array, require_equal, wide
from .guarded import DENSE, ROWS, Layout
from .subject import Subject, sample


def correlate(x: Array, w: Array, stride: Any, padding: Any, dilation: Any, groups: int = 1) -> Array:
    """Channels last, with a stride, a (low, high) and a dilation for each dimension."""
    x, w = np.pad(wide(x), [(0, 0), *padding, (0, 0)]), wide(w)
    shape = [(x.shape[1 + i] - (w.shape[1 + i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in range(len(stride))]
    total: Any = 0
    for tap in np.ndindex(*w.shape[1:-1]):
        shifted = x[
            :,
            *(
                slice(t * d, t * d + (n - 1) * s + 1, s)
                for t, d, n, s in zip(tap, dilation, shape, stride, strict=True)
            ),
        ]
        pairs = zip(np.split(shifted, groups, -1), np.split(w[:, *tap], groups), strict=True)
        total = total + np.concatenate([some @ filters.T for some, filters in pairs], -1)
    return np.asarray(total)


@dataclass(frozen=True)
class Layer:
    sizes: tuple[int, ...]
    taps: tuple[int, ...]
    channels: int
    """In each group, as are the filters."""
    filters: int
    groups: int = 1
    stride: int = 1
    dilation: int = 1
    channels_first: bool = False
    layout: Layout = DENSE
    dtype: DType | None = None


def _marked(acc: Any, extra: Any) -> Any:
    return acc + extra + 3 * ep.col + 5 * ep.row + 7 * ep.batch


def _check(subject: Subject, layer: Layer, config: Config, generator: np.random.Generator) -> None:
    """With random images, padding and extents, which cost no new kernel."""
    dtype, rank, groups = layer.dtype or subject.dtype, len(layer.sizes), layer.groups
    result = {I8: I32, C64: C64}.get(dtype, F32)
    sizes = [size + int(generator.integers(4)) for size in layer.sizes]
    padding = [tuple(generator.integers(0, taps + 1, 2).tolist()) for taps in layer.taps]
    x = sample(generator, (int(generator.integers(2, 4)), *sizes, groups * layer.channels), dtype, True)
    w = sample(generator, (groups * layer.filters, *layer.taps, layer.channels), dtype, True)
    expected = correlate(x, w, [layer.stride] * rank, padding, [layer.dilation] * rank, groups)
    bias, extra = (sample(generator, shape, result, True) for shape in (expected.shape[-1:], expected.shape))
    image, *position, channel = np.indices(expected.shape)
    expected += wide(bias) + extra + 3 * channel + 5 * np.ravel_multi_index(position, expected.shape[1:-1]) + 7 * image

    x, w, extra, expected = (
        np.moveaxis(each, -1, 1) if layer.channels_first else each for each in (x, w, extra, expected)
    )
    out, what = (
        subject.room(expected.shape, result, layer.layout),
        f"{subject}, {layer} on {x.shape} with {padding}, {config}",
    )
    conv(
        subject.put(x, dtype, layer.layout),
        subject.put(w, dtype, layer.layout),
        stride=layer.stride,
        padding=padding,
        dilation=layer.dilation,
        groups=groups,
        channel_axis=1 if layer.channels_first else -1,
        bias=subject.put(bias, result),
        epilogue=_marked,
        epilogue_inputs={"extra": subject.put(extra, result, layer.layout)},
        out=out.array,
        config=config,
    )
    require_equal(out.read(what), expected, what)


def _pitched_image(subject: Subject, config: Config) -> None:
    out, what = subject.room((2, 4), F32, Layout(multiple=8)), f"{subject}, a pitched image, {config}"
    convolve2d(subject.put(np.ones((2, 4))), subject.put(np.ones((1, 3))), "same", out=out.array, config=config)
    require_equal(out.read(what), [2, 3, 3, 2], what)


def implicit(subject: Subject) -> None:
    """As a matrix product: each rank and order, as it lies and repacked."""
    generator, config = np.random.default_rng(11), subject.config(subject.dtype, subject.dtype)
    _pitched_image(subject, config)
    odd = Layout(multiple=2, extra=1, offset=1, reversed=True)
    for layer, repack, split_k in (
        (Layer((13, 11), (3, 3), 64, 72), False, 1),
        (Layer((21, 17), (5, 4), 3, 40, stride=2), False, 1),
        (Layer((21, 17), (5, 4), 3, 40, stride=2), True, 1),
        (Layer((150,), (4,), 24, 9, groups=3, dilation=3, layout=ROWS), False, 2),
        (Layer((5, 6, 7), (2, 3, 2), 5, 6, groups=2, channels_first=True, layout=odd), False, 1),
        (Layer((9, 14), (3, 2), 18, 140, stride=3, dilation=2, channels_first=True), True, 1),
    ):
        _check(subject, layer, replace(config, repack=(repack, False), split_k=split_k), generator)


def stencil(subject: Subject) -> None:
    """Directly. This mainloop is the same for all of a device's, so only the first of them tests it."""
    if not subject.is_first:
        return
    generator, planes, channels = np.random.default_rng(12), Config(atom="planes"), Config(atom="channels")
    shifted = Layout(multiple=1, offset=1)
    _pitched_image(subject, planes)
    for layer, config in (
        (Layer((70, 530), (3, 5), 1, 1, dtype=F32), planes),
        (Layer((3000,), (131,), 2, 1, channels_first=True, dtype=BF16), planes),
        (Layer((40, 45), (11, 9), 1, 2, groups=3, stride=2, layout=ROWS, dtype=I8), planes),
        (Layer((6, 20, 33), (2, 2, 3), 2, 2, dilation=2, channels_first=True, dtype=C64), planes),
        (Layer((15, 18), (3, 3), 1, 1, groups=48, dtype=BF16), channels),
        (Layer((23,), (3,), 1, 1, groups=10, dtype=C64), channels),
        (Layer((7, 41), (2, 11), 1, 1, groups=32, stride=2, dtype=I8), channels),
        (Layer((5, 6, 9), (2, 3, 2), 1, 1, groups=21, stride=2, dilation=2, layout=shifted, dtype=F32), channels),
    ):
        _check(subject, layer, config, generator)
