"""The gradients of `conv`. Each is one more convolution, so it runs on the same mainloops."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from anygemm_builder.epilogue.tracing import Step, Trace
from anygemm_builder.model.shapes import Shape, ceil_div
from anygemm_builder.problem.geometry import Axis

from .backward import Backward
from .calls import Call
from .results import axes_of

Padding = Sequence[tuple[int, int]]


class ConvBackward(Backward):
    """Below, x is (N, *space, C), w is (K, *taps, C / groups), and a gradient is (N, *outputs, K)."""

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.call, self.specs[0].shape, self.specs[1].shape)

    @cached_property
    def channels_first(self) -> bool:
        return bool(self.call.option("channel_axis") == 1)

    def is_last_axis(self, step: Step) -> bool:
        return (step.op == "col" and not self.channels_first) or super().is_last_axis(step)

    def broadcast_shape(self, position: int) -> Shape:
        shape = self.specs[position].shape
        is_bias = self.call.names[position : position + 1] == ("bias",) and len(shape) == 1
        return (*shape, *[1] * len(self.axes)) if is_bias and self.channels_first else shape

    def empty_product(self, like: Any, trace: Trace) -> tuple[Call, list[Any]]:
        shape, taps = self.shape, [1] * len(self.axes)
        if not trace.uses("row", "col", "batch"):
            return self.empty_matrices(like, (*shape[:-1], 0), (0, shape[-1]))
        if self.channels_first:
            _, values = self.empty_matrices(like, (shape[0], 0, *shape[2:]), (shape[1], 0, *taps))
        else:
            _, values = self.empty_matrices(like, (*shape[:-1], 0), (shape[-1], *taps, 0))
        return _call(1, 0, 1, 1, self.call.option("channel_axis")), values

    def right_gradient(self, gradient: Any, right: int) -> Any:
        """The images become the channels, and the gradient the filters. Stride and dilation change places."""
        if 0 in self.shape or 0 in self.specs[0].shape:
            return self.framework.full(gradient, self.specs[1].shape, self.dtype(1))
        x, axes, groups = self.framework.conjugate(self._last(self.values[0])), self.axes, self.call.option("groups")
        swap = self.framework.swap
        if groups == 1:
            x = swap(x, 0, -1)
        else:
            x = swap(x.reshape(*x.shape[:-1], groups, -1), 0, -1)
            x = x.reshape(*x.shape[:-2], -1)
        # A stride may leave the end of the padding unread, or that of x.
        highs = [axis.padding[1] - int((axis.size + sum(axis.padding) - axis.reach) % axis.stride) for axis in axes]
        x = _cropped(x, [(0, max(0, axis.size + min(0, high))) for axis, high in zip(axes, highs, strict=True)])
        padding = [(axis.padding[0], max(0, high)) for axis, high in zip(axes, highs, strict=True)]
        steps = [axis.dilation for axis in axes], [axis.stride for axis in axes]
        result = self._conv(x, swap(self._last(gradient), 0, -1), *steps, padding, 1)
        return self._as_given(swap(_cropped(result, [(0, axis.taps) for axis in axes]), 0, -1))

    def left_gradient(self, gradient: Any, right: int, so_far: Any) -> Any:
        """The gradient is filtered backwards. With a stride, each phase of x's pixels has its own filters."""
        if 0 in self.shape or 0 in self.specs[0].shape:
            return self.framework.full(gradient, self.specs[0].shape, self.dtype(0))
        w = self._reversed_filters(self.framework.conjugate(self._last(self.values[1])))
        dilations = [axis.dilation if axis.stride == 1 else 1 for axis in self.axes]
        padding, ranges = [], []
        for axis, taps, dilation in zip(self.axes, w.shape[1:-1], dilations, strict=True):
            span, before = (int(taps) - 1) * dilation, axis.padding[0]
            low = max(0, span - before // axis.stride)
            high = max(0, int((before + axis.size - 1) // axis.stride + 1 - axis.outputs))
            padding.append((low, high))
            ranges.append((before - (span - low) * axis.stride, axis.size))
        result = self._conv(self._last(gradient), w, [1] * len(ranges), dilations, padding, 0)
        return self._as_given(_cropped(self._interleaved(result), ranges))

    def _reversed_filters(self, w: Any) -> Any:
        """Filters from K channels to groups x phases x C / groups."""
        framework, groups, rank = self.framework, self.call.option("groups"), len(self.axes)
        if groups == 1 and all(axis.stride == 1 for axis in self.axes):
            return framework.swap(framework.flip(w, range(1, rank + 1)), 0, -1)
        for at, axis in enumerate(self.axes, 1):
            w = self._spread(w, at, axis) if axis.stride > 1 and axis.dilation > 1 else w
        # Each axis of taps is split in two: a tap of each phase's filter, and the phase.
        split = [(ceil_div(taps, _phases(x)), _phases(x)) for taps, x in zip(w.shape[1:-1], self.axes, strict=True)]
        w = self._padded(w, (w.shape[0], *map(math.prod, split), w.shape[-1]))
        w = w.reshape(groups, -1, *chain(*split), w.shape[-1])
        taps, phases = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
        w = framework.permute(framework.flip(w, taps), [0, *phases, w.ndim - 1, *taps, 1])
        return w.reshape(-1, *w.shape[-rank - 1 :])

    def _spread(self, w: Any, at: int, axis: Axis) -> Any:
        """Writes out the zeros between the taps of a dilated axis."""
        before, after = w.shape[:at], w.shape[at + 1 :]
        w = self._padded(w.reshape(*before, axis.taps, 1, *after), (*before, axis.taps, axis.dilation, *after))
        return w.reshape(*before, -1, *after)[(*[slice(None)] * at, slice(axis.reach))]

    def _interleaved(self, result: Any) -> Any:
        """Moves each phase from among the channels to its own pixels. A phase that no tap reaches is zero."""
        if all(axis.stride == 1 for axis in self.axes):
            return result
        (images, *pixels, _), rank, groups = result.shape, len(self.axes), self.call.option("groups")
        result = result.reshape(images, *pixels, groups, *map(_phases, self.axes), -1)
        pairs = [at for number in range(rank) for at in (1 + number, 2 + rank + number)]
        result = self.framework.permute(result, [0, *pairs, 1 + rank, result.ndim - 1])
        spaced = [(count, axis.stride) for count, axis in zip(pixels, self.axes, strict=True)]
        if (shape := (images, *chain(*spaced), *result.shape[-2:])) != result.shape:
            result = self.framework.pad(result, shape)
        elif groups == 1 and rank > 1:
            result = self._copied(result.reshape(*shape[:-3], -1))
        return result.reshape(images, *map(math.prod, spaced), -1)

    def _copied(self, array: Any) -> Any:
        """A row-major copy. PyTorch's own moves an element at a time."""
        shape, dtype = array.shape, self.framework.dtype(array)
        _, empty = self.empty_matrices(array, (*shape[:-1], 0), (0, shape[-1]))
        return self.framework.run(Call("gemm", ("a", "b", "bias"), out_dtypes=(dtype,)), [*empty, array])[0]

    def _padded(self, array: Any, shape: Shape) -> Any:
        return array if array.shape == shape else self.framework.pad(array, shape)

    def _conv(self, x: Any, w: Any, stride: list[int], dilation: list[int], padding: Padding, position: int) -> Any:
        call = _call(tuple(stride), tuple(padding), tuple(dilation), self.call.option("groups"), -1)
        dtype = self.dtype(position) if self.recording.product.kind != "complex" else None
        call = Call(call.operation, call.names, call.options + self.call.with_options("precision"), out_dtypes=(dtype,))
        return self.framework.run(call, [x, w])[0]

    def _last(self, array: Any) -> Any:
        return self.framework.permute(array, [0, *range(2, array.ndim), 1]) if self.channels_first else array

    def _as_given(self, array: Any) -> Any:
        last = array.ndim - 1
        return self.framework.permute(array, [0, last, *range(1, last)]) if self.channels_first else array


def _call(stride: Any, padding: Any, dilation: Any, groups: int, channel_axis: int) -> Call:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Call("conv", ("x", "w"), (*options.items(), ("channel_axis", channel_axis)))


def _phases(axis: Axis) -> int:
    return int(min(axis.stride, axis.reach))


def _cropped(array: Any, ranges: Sequence[tuple[int, int]]) -> Any:
    """`ranges` has a start and a length for each axis of space."""
    if all(length == extent for (_, length), extent in zip(ranges, array.shape[1:], strict=False)):
        return array
    return array[(slice(None), *(slice(start, start + length) for start, length in ranges))]
