"""Cases of `conv` and `convolve2d`."""

from typing import Any

import numpy as np

import anygemm as ag
from anygemm.conformance.accuracy import Array
from anygemm.conformance.convolution import correlate

from .operands import Operands
from .outputs import check_all
from .sinks import Sink
from .trial import ANY_TYPE, Trial

_PAD_MODES: dict[str, Any] = {"wrap": "wrap", "symm": "symmetric", "nearest": "edge", "mirror": "reflect"}
"""What `numpy.pad` calls each boundary other than "fill"."""


def conv(trial: Trial) -> None:
    trial.begin("conv", *ANY_TYPE)
    rank, groups, channel_axis = trial.pick(1, 2, 2, 3), trial.pick(1, 1, 1, 2, 16), trial.pick(-1, 1)
    channels, filters = (trial.extent(64 // groups) for _ in "ck")
    taps = [trial.pick(1, 2, 3) for _ in range(rank)]
    stride = [trial.pick(1, 1, 2) for _ in range(rank)]
    dilation = [trial.pick(1, 1, 2) for _ in range(rank)]
    padding = [(trial.pick(0, 1, 2), trial.pick(0, 1)) for _ in range(rank)]
    sizes = [(t - 1) * d + trial.extent((200, 20, 6)[rank - 1]) for t, d in zip(taps, dilation, strict=True)]
    trial.keywords |= {"stride": stride, "padding": padding, "dilation": dilation}
    trial.keywords |= {"groups": groups, "channel_axis": channel_axis}

    def ordered(outer: int, *rest: int) -> tuple[int, ...]:
        return (outer, rest[-1], *rest[:-1]) if channel_axis == 1 else (outer, *rest)

    operands = Operands(trial)
    sink = Sink(trial, ("col", "batch"))
    x, on_x = operands.a(*ordered(trial.pick(1, 3), *sizes, groups * channels))
    halves, on_w = operands.b(*ordered(groups * filters, *taps, channels))
    x = np.moveaxis(x, channel_axis, -1)
    sums = [correlate(x, np.moveaxis(w, channel_axis, -1), stride, padding, dilation, groups) for w in halves]
    if trial.chance(0.5):
        biases, trial.keywords["bias"] = operands.bias(groups * filters)
        sums = [each + bias for each, bias in zip(sums, biases, strict=True)]

    sums = [np.moveaxis(each, -1, channel_axis) for each in sums]
    shape = sums[0].shape
    indices: list[Array] = list(np.indices(shape, sparse=True))
    outputs = sink.expected(sums, sink.weight(shape, shape[-1:]), col=indices[channel_axis], batch=indices[0])
    sink.direct(outputs, [each.room(trial) for each in outputs])
    check_all(outputs, trial.run(ag.conv, on_x, on_w))


def _convolved(image: Array, kernel: Array, mode: str, boundary: str, fillvalue: int) -> Array:
    """The reference for an image of (channels, height, width)."""
    margins = {
        "full": [(taps - 1, taps - 1) for taps in kernel.shape],
        "same": [(taps // 2, (taps - 1) // 2) for taps in kernel.shape],
        "valid": [(0, 0), (0, 0)],
    }[mode]
    if boundary == "fill":
        padded = np.pad(image, [(0, 0), *margins], constant_values=fillvalue)
    else:
        padded = np.pad(image, [(0, 0), *margins], _PAD_MODES[boundary])
    return correlate(padded[..., None], kernel[None, ::-1, ::-1, None], (1, 1), [(0, 0)] * 2, (1, 1))[..., 0]


def convolve2d(trial: Trial) -> None:
    trial.begin("convolve2d", "uint8", "uint8", *ANY_TYPE)
    mode, boundary = trial.pick("full", "same", "same", "valid"), trial.pick("fill", "fill", *_PAD_MODES)
    fillvalue, channel_axis = trial.pick(0, 2) if boundary == "fill" else 0, trial.pick(None, None, 0, -1, -1, 1)
    taps = [trial.pick(1, 2, 3, 3, 4, 5, 11) for _ in "hw"]
    sizes = [trial.extent(150) + (each - 1) * (mode == "valid") for each in taps]
    trial.keywords |= {"mode": mode, "boundary": boundary, "fillvalue": fillvalue, "channel_axis": channel_axis}
    if channel_axis is not None:
        sizes.insert(channel_axis % 3, trial.pick(1, 3, 3, 4, 17))

    operands = Operands(trial)
    sink = Sink(trial, ())
    (image, on_image), (halves, on_kernel) = operands.a(*sizes), operands.b(*taps)
    planes = image[None] if channel_axis is None else np.moveaxis(image, channel_axis, 0)
    sums = [_convolved(planes, kernel, mode, boundary, fillvalue) for kernel in halves]
    sums = [each[0] if channel_axis is None else np.moveaxis(each, 0, channel_axis) for each in sums]
    shape = sums[0].shape
    if trial.chance(0.3):
        biases, trial.keywords["bias"] = operands.bias(*shape)
        sums = [each + bias for each, bias in zip(sums, biases, strict=True)]

    outputs = sink.expected(sums, sink.weight(shape, shape[-1:]))
    sink.direct(outputs, [each.room(trial) for each in outputs])
    check_all(outputs, trial.run(ag.convolve2d, on_image, on_kernel))
