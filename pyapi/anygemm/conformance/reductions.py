"""Checks of reductions in epilogues, against the same epilogue on NumPy arrays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm import Config, ConfigError, conv, from_pointer, gemm, grouped_gemm
from anygemm import epilogue as ep
from anygemm_builder.model.dtypes import F32, I32, I64, as_dtype

from .accuracy import Array, require, require_equal, wide
from .convolution import correlate
from .guarded import COLUMNS
from .subject import Skipped, Subject, sample


def along_rows(acc: Any) -> Any:
    return ep.sum(acc), ep.argmax(acc), ep.min(acc), ep.logsumexp(acc / 8), ep.argmin(acc, (-2, -1))


def down_columns(acc: Any) -> Any:
    return ep.argmin(acc, -2), ep.logsumexp(acc / 8, -2)


def every_way(acc: Any) -> Any:
    return ep.sum(acc * acc), acc, ep.argmax(acc, -2), ep.max(acc, (-2, -1))


def with_room(run: Callable[..., Any], config: Config, *args: Any, **keywords: Any) -> None:
    """Runs a call with a pinned config, or with another tile if that leaves no work-group memory for the sink."""
    try:
        run(*args, config=config, **keywords)
    except ConfigError:
        try:
            run(*args, config=replace(config, tile=None, block=None), **keywords)
        except ConfigError as error:
            if "has no room for a Pair" in str(error):  # which a mainloop need not offer
                raise Skipped(str(error)) from None
            raise


def expect(subject: Subject, run: Any, a: Any, b: Any, sums: Array, epilogue: Any, config: Config, **more: Any) -> None:
    """The sums are exact, so only a logsumexp may differ, by its rounding."""
    expected = ep.evaluate(epilogue, sums)
    outs = [subject.room(each.shape or (1,), F32 if each.dtype.kind == "f" else I64) for each in expected]
    arrays = [out.array if each.shape else _scalar(subject, out) for out, each in zip(outs, expected, strict=True)]
    with_room(run, config, a, b, epilogue=epilogue, out=tuple(arrays), **more)
    for index, (out, each) in enumerate(zip(outs, expected, strict=True)):
        what = f"output {index} of {epilogue.__name__} on {sums.shape}, {config}"
        found = out.read(what).reshape(each.shape)
        require(np.isclose(found, each, rtol=1e-6, atol=1e-6, equal_nan=True), found, each, what)


def _scalar(subject: Subject, room: Any) -> Any:
    return from_pointer(room.array.address, (), as_dtype(room.array.dtype), device=subject.device, owner=room.array)


def _product(subject: Subject, shape: tuple[int, ...], epilogue: Any, config: Config, c: Array | None = None) -> None:
    *batch, m, n, k = shape
    generator = np.random.default_rng(m)
    a, b = sample(generator, (*batch, m, k), subject.dtype), sample(generator, (k, n), subject.dtype)
    sums, more = wide(a) @ wide(b), {}
    if c is not None:
        sums, more = sums + c, {"c": subject.put(c, F32)}
    expect(subject, gemm, subject.put(a), subject.put(b, layout=COLUMNS), sums, epilogue, config, **more)


def rows(subject: Subject) -> None:
    """Small integers tie often, and the lowest index must win."""
    for shape in ((259, 515, 40), (3, 9001, 8), (3, 1300, 2, 8)):
        _product(subject, shape, along_rows, subject.config(swap=False))


def columns(subject: Subject) -> None:
    """First as the rows of the transposed product, and then where rows are reduced too."""
    _product(subject, (515, 131, 24), down_columns, subject.family)
    for shape in ((259, 515, 40), (70001, 3, 8), (2, 130, 300, 8)):
        _product(subject, shape, every_way, subject.config(swap=False))


def special_values(subject: Subject) -> None:
    special = np.zeros((7, 300))
    special[0], special[1], special[2, 5:] = -np.inf, np.inf, -np.inf
    special[3, [200, 299]], special[4, [7, 150]], special[5, [0, 9]] = np.nan, np.inf, (np.inf, np.nan)
    special[6] = 2.0**100
    _product(subject, (7, 300, 8), along_rows, subject.config(swap=False), special)


def split_and_empty(subject: Subject) -> None:
    """In these cases a helper pass feeds the sink."""
    _product(subject, (37, 150, 2048), every_way, subject.config(swap=False, split_k=2))
    _product(subject, (37, 150, 0), every_way, subject.config(swap=False))


def groups(subject: Subject) -> None:
    def reduced(acc: Any) -> Any:
        return ep.sum(acc), acc, ep.argmax(acc)

    generator, ends = np.random.default_rng(3), [70, 70, 290]
    a, b = sample(generator, (300, 24), subject.dtype), sample(generator, (3, 24, 300), subject.dtype)
    sums = np.zeros((300, 300))  # the rows after the last group are zero
    for group, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        sums[first:end] = wide(a[first:end]) @ wide(b[group])
    offsets = subject.put(ends, I32)
    expect(subject, grouped_gemm, subject.put(a), subject.put(b), sums, reduced, subject.config(), offsets=offsets)

    pairs = [(a[:130], b[0]), (a[:5], b[1, :, :7])]
    outs = [subject.room((len(left),), I64) for left, _ in pairs]
    lists = ([subject.put(pair[side]) for pair in pairs] for side in (0, 1))
    with_room(grouped_gemm, subject.config(), *lists, epilogue=ep.argmax, out=[each.array for each in outs])
    for out, (left, right) in zip(outs, pairs, strict=True):
        require_equal(out.read("a list"), (wide(left) @ wide(right)).argmax(1), "argmax in a list")


def _valid(x: Array, w: Array, groups: int = 1) -> Array:
    return correlate(x, w, (1, 1), [(0, 0), (0, 0)], (1, 1), groups)


def convolutions(subject: Subject) -> None:
    """With groups or with channels first, an axis of the result may be a batch axis of the kernel."""
    generator = np.random.default_rng(4)
    x, w = sample(generator, (2, 9, 21, 16), subject.dtype), sample(generator, (40, 3, 3, 8), subject.dtype)
    sums = _valid(x, w, groups=2)
    expect(subject, conv, subject.put(x), subject.put(w), sums, every_way, subject.config(), groups=2)
    first = [np.moveaxis(each, -1, 1) for each in (x, w, sums)]
    operands = subject.put(first[0]), subject.put(first[1])
    expect(subject, conv, *operands, first[2], every_way, subject.config(), groups=2, channel_axis=1)


def stencils(subject: Subject) -> None:
    if not subject.is_first:
        raise Skipped("only a device's first subject tests the stencil mainloop")
    generator = np.random.default_rng(5)
    image, taps = sample(generator, (1, 70, 300, 1), F32), sample(generator, (1, 3, 3, 1), F32)
    operands = subject.put(image.reshape(1, 1, 70, 300), F32), subject.put(taps.reshape(1, 1, 3, 3), F32)
    sums = _valid(image, taps).reshape(1, 1, 68, 298)
    expect(subject, conv, *operands, sums, every_way, Config(atom="planes"), channel_axis=1)

    x, w = sample(generator, (2, 6, 40, 70), F32), sample(generator, (70, 3, 3, 1), F32)
    operands = subject.put(x, F32), subject.put(w, F32)
    expect(subject, conv, *operands, _valid(x, w, groups=70), every_way, Config(atom="channels"), groups=70)
