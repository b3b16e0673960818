"""Checks of convolutions, against a sum of shifted products in float64."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygemm import Config, conv, convolve2d
from anygemm import epilogue as ep
from anygemm_builder.mainloops.atoms import Types
from anygemm_builder.mainloops.stencil.groups import instruction_for
from anygemm_builder.model.dtypes import BF16, C64, F16, F32, I8, I32, DType

from .accuracy import Array, wide
from .guarded import DENSE, ODD, ROWS, Layout
from .subject import Skipped, Subject, sample


def correlate(x: Array, w: Array, stride: Any, padding: Any, dilation: Any, groups: int = 1) -> Array:
    """The reference for channels-last arrays. Each dimension has a stride, a (low, high) padding and a dilation."""
    x, w = np.pad(wide(x), [(0, 0), *padding, (0, 0)]), wide(w)
    last_tap = np.array(w.shape[1:-1]) - 1
    total: Any = 0
    for tap in np.ndindex(*w.shape[1:-1]):
        # A tap sees the input without the margins that the taps before and after it need.
        starts, stops = np.multiply(tap, dilation), x.shape[1:-1] - (last_tap - tap) * dilation
        shifted = x[:, *map(slice, starts, stops, stride)]
        pairs = zip(np.split(shifted, groups, -1), np.split(w[:, *tap], groups), strict=True)
        total = total + np.concatenate([channels @ filters.T for channels, filters in pairs], -1)
    return np.asarray(total)


@dataclass(frozen=True)
class Layer:
    sizes: tuple[int, ...]
    taps: tuple[int, ...]
    channels: int
    filters: int
    """The channels and the filters are those of one group."""
    groups: int = 1
    stride: int = 1
    dilation: int = 1
    channels_first: bool = False
    layout: Layout = DENSE
    dtype: DType | None = None


def _marked(acc: Any, extra: Any) -> Any:
    return acc + extra + 3 * ep.col + 5 * ep.row + 7 * ep.batch


def _check(subject: Subject, layer: Layer, config: Config, generator: np.random.Generator) -> None:
    """Runs a layer on a random number of images, with random padding and extents. Those cost no new kernel."""
    dtype, rank, groups = layer.dtype or subject.dtype, len(layer.sizes), layer.groups
    result = {I8: I32, C64: C64}.get(dtype, F32)
    sizes = [size + int(generator.integers(4)) for size in layer.sizes]
    padding = [tuple(generator.integers(0, taps + 1, 2).tolist()) for taps in layer.taps]
    x = sample(generator, (int(generator.integers(2, 4)), *sizes, groups * layer.channels), dtype)
    w = sample(generator, (groups * layer.filters, *layer.taps, layer.channels), dtype)
    expected = correlate(x, w, [layer.stride] * rank, padding, [layer.dilation] * rank, groups)
    bias, extra = (sample(generator, shape, result) for shape in (expected.shape[-1:], expected.shape))
    image, *position, channel = np.indices(expected.shape)
    expected += wide(bias) + extra + 3 * channel + 5 * np.ravel_multi_index(position, expected.shape[1:-1]) + 7 * image

    if layer.channels_first:
        x, w, extra, expected = (np.moveaxis(each, -1, 1) for each in (x, w, extra, expected))
    put, out = subject.put, subject.room(expected.shape, result, layer.layout)
    keywords = {"stride": layer.stride, "padding": padding, "dilation": layer.dilation, "groups": groups}
    keywords |= {"channel_axis": 1 if layer.channels_first else -1, "config": config, "bias": put(bias, result)}
    keywords |= {"epilogue": _marked, "epilogue_inputs": {"extra": put(extra, result, layer.layout)}}
    operands = put(x, dtype, layer.layout), put(w, dtype, layer.layout)
    subject.expect(f"{layer} on {x.shape} with {padding}", expected, *operands, out, conv, **keywords)


def _pitched_image(subject: Subject, config: Config) -> None:
    image, kernel = subject.put(np.ones((2, 4))), subject.put(np.ones((1, 3)))
    out = subject.room((2, 4), F32, Layout(multiple=8))
    subject.expect("a pitched image", [2, 3, 3, 2], image, kernel, out, convolve2d, mode="same", config=config)


def _infinity_stays_in_its_windows(subject: Subject, channels: int, config: Config) -> None:
    """A kernel that multiplied it by a zero weight, of padding or of another group, would make NaNs."""
    x, w = np.ones((1, 5, 6, 3 * channels)), np.ones((3 * channels, 3, 3, channels))
    x[0, 2, 3, channels] = np.inf
    expected = correlate(x, w, [1, 1], [(1, 1), (1, 1)], [1, 1], groups=3)
    operands, out = (subject.put(x, F16, DENSE), subject.put(w, F16, DENSE)), subject.room(expected.shape, F32)
    subject.expect("an infinity in one group", expected, *operands, out, conv, padding=1, groups=3, config=config)


def _whole_lines(subject: Subject, generator: np.random.Generator) -> None:
    """The atoms for GPUs, in both orders of axes. Their tiles end inside the image and inside the channels."""
    target = subject.device.target
    if target.max_work_items < 128:
        return
    depthwise = Config(atom="depthwise", tile=(4, 16, 49), block=(2, 2))
    _check(subject, Layer((9, 13), (3, 5), 1, 1, groups=24, dtype=BF16), depthwise, generator)
    _check(
        subject, Layer((9, 9), (8, 7), 1, 1, groups=20, stride=2, channels_first=True, dtype=F32), depthwise, generator
    )
    if instruction_for(Types(F16, F16, F32), target):
        layer = Layer((9, 11), (3, 3), 6, 20, groups=3, stride=2, channels_first=True, dtype=F16)
        _check(subject, layer, Config(atom="groups", tile=(4, 20, 49), block=(2, 20)), generator)
        _infinity_stays_in_its_windows(subject, 4, Config(atom="groups", tile=(3, 8, 49), block=(3, 4)))


def implicit(subject: Subject) -> None:
    """Convolves as a matrix product: in each rank and order of axes, in place and repacked."""
    generator, config = np.random.default_rng(11), subject.config()
    if config.block is None:  # a taller tile may have more windows than its loader has registers for
        config = replace(config, tile=(min(config.tile[0], 128), *config.tile[1:]))
    _pitched_image(subject, config)
    for layer, repack, split_k in (
        (Layer((13, 11), (3, 3), 64, 72), False, 1),
        (Layer((21, 17), (5, 4), 3, 40, stride=2), False, 1),
        (Layer((21, 17), (5, 4), 3, 40, stride=2), True, 1),
        (Layer((150,), (4,), 24, 9, groups=3, dilation=3, layout=ROWS), False, 2),
        (Layer((5, 6, 7), (2, 3, 2), 5, 6, groups=2, channels_first=True, layout=ODD), False, 1),
        (Layer((9, 14), (3, 2), 18, 140, stride=3, dilation=2, channels_first=True), True, 1),
    ):
        _check(subject, layer, replace(config, repack=(repack, False), split_k=split_k), generator)


def stencil(subject: Subject) -> None:
    """Convolves directly, with the `stencil` mainloop."""
    if {"planes", "channels"}.isdisjoint(subject.atoms):
        raise Skipped("it runs with a device's first mainloop, unless --atom leaves it out")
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
    _whole_lines(subject, generator)
