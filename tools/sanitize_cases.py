"""The calls that `sanitize.py` makes. Each checks its result, and its extents end inside a tile."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.conformance.convolution import correlate
from anygemm.conformance.quantized import Kind
from anygemm.operations.segments import segment_products
from anygemm_builder.model.dtypes import as_dtype

Fields = dict[str, Any]
"""Some fields of a `Config`."""


def integers(dtype: str, *shapes: tuple[int, ...]) -> Iterator[Any]:
    """An array of small whole numbers for each shape. Each has an allocation of its own, of its exact size."""
    generator, lowest = np.random.default_rng(0), 0 if dtype.startswith("uint") else -2
    return (generator.integers(lowest, 3, shape).astype(as_dtype(dtype).numpy) for shape in shapes)


def exact(a: Any, b: Any) -> Any:
    wide = complex if a.dtype.kind == "c" else float
    return a.astype(wide) @ b.astype(wide)


def on(device: ag.Device, config: Fields) -> dict[str, Any]:
    """The keywords that place a call. With no fields it is a plain call."""
    return {"device": device, "config": ag.Config(**config) if config else None}


def plain(device: ag.Device, dtype: str, config: Fields, m: int, n: int, k: int) -> None:
    """A product stored by rows, and one stored by columns whose K is split."""
    for arranged, split_k in ((np.ascontiguousarray, 1), (np.asfortranarray, 2)):
        a, b, bias = map(arranged, integers(dtype, (m, k), (k, n), (n,)))
        assert_array_equal(ag.gemm(a, b, bias=bias, **on(device, config | {"split_k": split_k})), exact(a, b) + bias)


def atom(device: ag.Device, types: tuple[str, str], config: Fields, m: int, precision: str = "ieee") -> None:
    """A product whose K ends inside a packed word. B is stored along K, which every atom takes."""
    (a,), (w,) = integers(types[0], (m, 71)), integers(types[1], (45, 71))
    assert_array_equal(ag.gemm(a, w.T, precision=precision, **on(device, config)), exact(a, w.T))


def padded_lines(device: ag.Device, dtype: str, config: Fields) -> None:
    """Lines that start aligned, and end inside a vector. The allocation ends with the last element."""
    flat = integers(dtype, (36 * 80 + 71,), (20 * 80 + 71,))
    a, w = (sliding_window_view(each, 71)[::80] for each in flat)
    assert_array_equal(ag.gemm(a, w.T, **on(device, config)), exact(a, w.T))


def small_products(device: ag.Device) -> None:
    """Products that are smaller than a vector, alone and in batches."""
    for shapes in (((3, 5), (5, 2)), ((7, 3, 3), (7, 3, 3)), ((67,), (67,)), ((67, 33), (33,)), ((33,), (33, 67))):
        a, b = integers("f32", *shapes)
        assert_array_equal(ag.gemm(a, b, device=device), a @ b)


def gram(device: ag.Device, dtype: str, config: Fields, n: int, k: int) -> None:
    (values,) = integers(dtype, (n, k))
    x = ag.to_device(values, device)
    found = ag.gemm(x, x.T, **on(device, config | {"schedule": "triangle"}))
    assert_array_equal(found.numpy(), exact(values, values.T))


def new_lengths(device: ag.Device) -> None:
    """Plain calls, whose kernels are planned for more rows than there are. The second weight is packed."""
    (w,) = integers("f16", (136, 72))
    for m, b in product((300, 257, 258, 40, 33, 1), (w.T, ag.pack(w, device).T)):
        a, c = integers("f16", (m, 72), (m, 136))
        assert_array_equal(ag.gemm(a, b, c=c, device=device), exact(a, w.T) + c)


def batch_invariance(device: ag.Device, dtype: str) -> None:
    a, b = integers(dtype, (130, 1031), (1031, 19))
    for m in (1, 7, 130):
        assert_array_equal(ag.gemm(a[:m].copy(), b, batch_invariant=True, device=device), exact(a[:m], b))


def packed(device: ag.Device) -> None:
    """Packed integers, points and filters. The second round reads what the first derived from them."""
    a, b = integers("int8", (37, 71), (71, 45))
    x, y, w = integers("f32", (37, 19), (83, 19), (21, 3, 19))
    packed_b, packed_y, packed_w = (ag.pack(each, device) for each in (b, y, w))
    for _ in range(2):
        assert_array_equal(ag.gemm(a, packed_b, device=device), exact(a, b))
        assert_allclose(ag.nearest(x, packed_y, device=device).distances, distances(x, y).min(1), rtol=1e-6)
        assert_array_equal(ag.conv(x[None], packed_w, device=device), correlate(x[None], w, [1], [(0, 0)], [1], 1))


def threads(device: ag.Device) -> None:
    """Several callers at once, who share the dispatcher and the helper threads."""
    a, b = integers("f32", (260, 130), (130, 140))
    rounds = 6 if device.kind == "cpu" else 2  # only a CPU has helper threads

    def multiply(m: int) -> None:
        assert_array_equal(ag.gemm(a[:m].copy(), b, device=device), exact(a[:m], b))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(multiply, [260, 259, 3, 200] * rounds))


def many_layouts(device: ag.Device) -> None:
    """More layouts than a dispatcher keeps, so that it drops variants; and calls that it refuses."""
    (b,) = integers("f32", (3, 8))
    config = ag.Config(mainloop="universal", swap=False)
    for m in range(2, 14):  # a dispatcher for lists keeps eight
        (a,) = integers("f32", (m, 3))
        lists = [[ag.to_device(each, device)] for each in (a, b)]
        assert_array_equal(ag.grouped_gemm(*lists, config=config)[0].numpy(), a @ b)
    for wrong in (b, b.astype(object), b.T.astype(">f4")[None, :, :2], "text", None):
        np.testing.assert_raises(ag.Error, ag.gemm, wrong, b, device=device)


def grouped(device: ag.Device, dtype: str, config: Fields, m: int, n: int, k: int) -> None:
    """A list, and a stack whose rows are gathered, and added atomically and in order."""
    a, b = integers(dtype, (m, k), (2, k, n))
    rows, expected = np.random.default_rng(1).integers(0, m, m), exact(a, b[1])
    lists = [[ag.to_device(each, device)] for each in (a, b[1])]
    assert_array_equal(ag.grouped_gemm(*lists, **on(device, config))[0].numpy(), expected)
    for deterministic in (False, True):
        out = np.zeros((m, n), np.float32)
        indices: dict[str, Any] = {"offsets": [0, m], "gather": rows, "scatter": rows}
        ag.grouped_gemm(a, b, **indices, out=out, accumulate=True, deterministic=deterministic, **on(device, config))
        assert_array_equal(out, expected * np.bincount(rows, minlength=m)[:, None])


def crowded_stack(device: ag.Device, m: int) -> None:
    """Ordered sums of so many rows that sorted runs are merged. Half of them go to one place, and some nowhere."""
    a, b = integers("f32", (m, 3), (2, 3, 11))
    rows, ends = np.random.default_rng(2).integers(-1, 50, m), [m // 3, m]
    rows[::2] = 25
    out, expected = np.zeros((50, 11), np.float32), np.zeros((51, 11))
    np.add.at(expected, rows, np.concatenate([a[: ends[0]] @ b[0], a[ends[0] :] @ b[1]]))
    ag.grouped_gemm(a, b, offsets=ends, scatter=rows, out=out, accumulate=True, deterministic=True, device=device)
    assert_array_equal(out, expected[:50])


def ordered_lists(device: ag.Device, arrays: int, by_columns: bool) -> None:
    """Groups that take turns at so many arrays. One is far wider than the others, and one is empty."""
    sizes, generator = [(70, 5), (0, 9), (131, 3), (5, 171)], np.random.default_rng(3)
    a, b = list(integers("f32", *((m, 3) for m, _ in sizes))), list(integers("f32", *((3, n) for _, n in sizes)))
    rows = [generator.integers(0, 40, m) for m, _ in sizes]
    cols = [generator.integers(0, 171, n) if by_columns else np.arange(n) for _, n in sizes]
    outs, expected = [np.zeros((40, 171), np.float32) for _ in range(arrays)], np.zeros((arrays, 40, 171))
    for group in range(len(sizes)):
        np.add.at(expected[group % arrays], np.ix_(rows[group], cols[group]), a[group] @ b[group])
    out = outs[0] if arrays == 1 else [outs[group % arrays] for group in range(len(sizes))]
    scatter = list(zip(rows, cols, strict=True)) if by_columns else rows
    ag.grouped_gemm(a, b, scatter=scatter, out=out, accumulate=True, deterministic=True, device=device)
    assert_array_equal(outs, expected)


def split_groups(device: ag.Device) -> None:
    """A stack whose K is split, with an empty group, and rows after the last group."""
    a, b = integers("f16", (37, 523), (3, 523, 19))
    found = ag.grouped_gemm(a, b, offsets=[5, 5, 30], **on(device, {"split_k": 3}))
    assert_array_equal(found, np.concatenate([exact(a[:5], b[0]), exact(a[5:30], b[2]), np.zeros((7, 19))]))


def distances(x: Any, y: Any) -> Any:
    return np.linalg.norm(x.astype(float)[:, None] - y.astype(float), axis=-1)


def search(device: ag.Device, dtype: str, config: Fields, m: int, n: int, k: int) -> None:
    x, y = integers(dtype, (m, k), (n, k))
    assert_allclose(ag.nearest(x, y, **on(device, config)).distances, distances(x, y).min(1), rtol=1e-6)


def cosine_search(device: ag.Device) -> None:
    x, y = integers("f32", (37, 19), (83, 19))
    cosines = exact(x, y.T) / np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1))
    found = ag.nearest(x, y, k=3, metric="cosine", device=device)
    assert_allclose(found.distances, np.sort(1 - cosines)[:, :3], atol=1e-5)


def top_k(device: ag.Device, config: Fields) -> None:
    """Searches whose pools fill, one whose lists are merged, and one that has too few candidates."""
    for m, n, k in ((137, 648, 9), (2, 2500, 9), (3, 37, 40)):
        x, y = integers("f16", (m, 24), (n, 24))
        best = np.sort(exact(x, y.T))[:, ::-1][:, :k]
        found = ag.nearest(x, y, k=k, metric="inner_product", **on(device, config))
        assert_array_equal(found.distances, np.pad(best, ((0, 0), (0, max(0, k - n))), constant_values=np.nan))


def assert_each_close(found: tuple[Any, ...], expected: tuple[Any, ...]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)


def pair(device: ag.Device, config: Fields) -> None:
    """A pair with reductions each way."""
    a, *halves = integers("f16", (137, 24), (24, 648), (24, 648))

    def epilogue(first: Any, second: Any) -> Any:
        return first - second, ep.sum(first * second), ep.argmax(second, -2)

    expected = ep.evaluate(epilogue, *(exact(a, each) for each in halves))
    assert_each_close(ag.gemm(a, ag.Pair(*halves), epilogue=epilogue, **on(device, config)), expected)


def grouped_pair(device: ag.Device) -> None:
    a, *halves = integers("f16", (70, 24), (2, 24, 37), (2, 24, 37))
    found = ag.grouped_gemm(a, ag.Pair(*halves), offsets=[0, 70], epilogue=lambda g, u: g - u, device=device)
    assert_array_equal(found, exact(a, halves[0][1] - halves[1][1]))


def reductions(device: ag.Device, config: Fields, k: int) -> None:
    """Reductions of a batch, along each axis and both. The matrix itself is never stored."""
    a, b = integers("f16", (2, 67, k), (k, 131))

    def epilogue(acc: Any) -> Any:
        return ep.logsumexp(acc), ep.min(acc, -2), ep.argmin(acc, (-2, -1))

    assert_each_close(ag.gemm(a, b, epilogue=epilogue, **on(device, config)), ep.evaluate(epilogue, exact(a, b)))


def functions(device: ag.Device) -> None:
    """The epilogue's functions that have headers of their own, on zeros and negative numbers too."""
    a, b = integers("f32", (19, 5), (5, 21))

    def epilogue(acc: Any) -> Any:
        whole = ep.cast(acc, "int32")
        return ep.gelu(acc) + 9, np.power(abs(acc), 1.5), np.cbrt(acc), acc % 3, (whole * 2**30) // (whole - 1)

    with np.errstate(all="ignore"):
        assert_each_close(ag.gemm(a, b, epilogue=epilogue, device=device), ep.evaluate(epilogue, a @ b))


def positions(device: ag.Device) -> None:
    """An epilogue that reads an element's place, a value for each row, and one for each column."""
    a, b, per_row, per_col = integers("f32", (2, 19, 5), (5, 21), (19, 1), (21,))

    def epilogue(acc: Any, per_row: Any, per_col: Any) -> Any:
        return ep.regions(acc * per_row + per_col, [9], ["relu", "tanh"]) + ep.row + ep.col + ep.batch

    inputs = {"per_row": per_row, "per_col": per_col}
    found = ag.gemm(a, b, epilogue=epilogue, epilogue_inputs=inputs, device=device)
    assert_allclose(found, ep.evaluate(epilogue, a @ b, **inputs), atol=1e-5)


def even_shares(device: ag.Device, schedule: str, atom: str) -> None:
    """Stream-K, alone and over a triangle."""
    (values,) = integers("f32", (1100, 96))
    x, config = ag.to_device(values, device), ag.Config(schedule=schedule, atom=atom, tile=(64, 64, 32), split_k=1)
    assert_array_equal(ag.gemm(x, x.T, precision="tf32x3", config=config).numpy(), values @ values.T)


def backward_passes(device: ag.Device) -> None:
    """Several staged outputs; a pass with no K that sums columns; and products over each group's own K."""
    a, b, w = integers("f16", (137, 72), (137, 72), (40, 72))
    x = exact(a, w.T)
    assert_array_equal(ag.gemm(a, w.T, epilogue=lambda acc: (acc, -acc, acc + 1), device=device), (x, -x, x + 1))
    found = ag.gemm(a[:, :0], b[:0], bias=a, epilogue=lambda acc: (acc, ep.sum(acc, -2)), device=device)
    assert_array_equal(found[1], a.sum(0))
    found = segment_products(a, b, offsets=[5, 5, 130], device=device)
    assert_array_equal(found[2], exact(a[5:130].T, b[5:130]))


def layer(device: ag.Device, dtype: str, config: Fields, x_shape: Any, w_shape: Any, stride: int = 1) -> None:
    """A padded convolution. The shapes have their channels last, and they imply the number of groups."""
    x, w = integers(dtype, x_shape, w_shape)
    axes, groups = x.ndim - 2, x.shape[-1] // w.shape[-1]
    expected = correlate(x, w, [stride] * axes, [(1, 1)] * axes, [1] * axes, groups)
    assert_array_equal(ag.conv(x, w, stride=stride, padding=1, groups=groups, **on(device, config)), expected)


def layer_with_channels_first(device: ag.Device, dtype: str, config: Fields, x_shape: Any, w_shape: Any) -> None:
    """As `layer`, on copies in PyTorch's order of axes."""
    x, w = integers(dtype, x_shape, w_shape)
    groups = x.shape[-1] // w.shape[-1]
    expected = correlate(x, w, [1, 1], [(1, 1)] * 2, [1, 1], groups)
    x, w, expected = (np.moveaxis(each, -1, 1).copy() for each in (x, w, expected))
    assert_array_equal(ag.conv(x, w, padding=1, groups=groups, channel_axis=1, **on(device, config)), expected)


def weight_gradient(device: ag.Device, dtype: str) -> None:
    """A convolution whose images are adjacent in memory."""
    x, w = integers(dtype, (3, 9, 7, 32), (3, 9, 7, 24))
    expected = correlate(x.swapaxes(0, -1), w.swapaxes(0, -1), (1, 1), [(1, 1)] * 2, (1, 1))
    held = [ag.to_device(each, device) for each in (x, w)]
    turned = [
        ag.from_pointer(each.address, view.shape, each.dtype, byte_strides=view.strides, device=device)
        for each, view in zip(held, (x.swapaxes(0, -1), w.swapaxes(0, -1)), strict=True)
    ]
    assert_array_equal(ag.conv(*turned, padding=1, config=ag.Config(repack=(False, False))).numpy(), expected)


PAD_MODES: Any = {"fill": "constant", "wrap": "wrap", "symm": "symmetric", "nearest": "edge", "mirror": "reflect"}
"""NumPy's name for each boundary."""


def image(device: ag.Device, dtype: str, config: Fields, shape: Any, taps: tuple[int, int], boundary: str) -> None:
    """A full convolution. A third axis holds colours."""
    (pixels,), (kernel,) = integers(dtype, shape), integers("f32", taps)
    margins = [(side - 1, side - 1) for side in taps] + [(0, 0)] * (pixels.ndim - 2)
    windows = sliding_window_view(np.pad(pixels, margins, PAD_MODES[boundary]), taps, (0, 1))
    channel_axis = -1 if pixels.ndim == 3 else None
    found = ag.convolve2d(pixels, kernel, "full", boundary, channel_axis=channel_axis, **on(device, config))
    assert_array_equal(found, (windows * kernel[::-1, ::-1]).sum((-2, -1)))


def quantize(device: ag.Device, format: str, options: dict[str, Any]) -> None:
    """Quantises a stack whose last blocks are partial, and expands it again."""
    (w,) = integers("f16", (2, 37, 139))
    assert_allclose(ag.quantize(ag.to_device(w, device), format, **options).dequantize().numpy(), w, atol=0.3)


def quantized(device: ag.Device, format: str, block: int, m: int, config: Fields) -> None:
    """Quantises on the device, and multiplies with the codes along K, across it, and on both sides."""
    generator = np.random.default_rng(4)
    x, w, y = (generator.standard_normal(each).astype(np.float16) for each in ((m, 601), (72, 601), (m, 72)))
    a, b = (ag.quantize(ag.to_device(each, device), format, block=block) for each in (x, w))
    left, right = (each.dequantize().numpy() for each in (a, b))
    cases = [(x, b.T, x @ right.T), (a, b.T, left @ right.T), (y, b, y @ right)]
    for first, second, expected in cases[: 1 if "tile" in config else None]:
        found = ag.gemm(first, second, config=ag.Config(**config), precision="int8", out_dtype="f32")
        assert_allclose(found, expected, atol=2)


def checkpoint(device: ag.Device, kind: Kind, m: int) -> None:
    """Weights in one of the encodings that checkpoints have."""
    (a,), (codes, weights) = integers("f16", (m, 139)), kind.draw(device, (37, 139))
    assert_array_equal(ag.gemm(a, codes.T, out_dtype="f32", device=device), exact(a, weights.T))


def quantized_stack_and_pair(device: ag.Device) -> None:
    kind, (a,) = Kind("int4", (1, 64)), integers("f16", (21, 139))
    codes, weights = kind.draw(device, (2, 37, 139))
    found = ag.grouped_gemm(a, codes.T, offsets=[0, 21], out_dtype="f32", device=device)
    assert_array_equal(found, exact(a, weights[1].T))
    (gate, gate_weights), (up, up_weights) = (kind.draw(device, (37, 139), seed) for seed in range(2))
    found = ag.gemm(a, ag.Pair(gate.T, up.T), epilogue=lambda g, u: g - u, out_dtype="f32", device=device)
    assert_array_equal(found, exact(a, (gate_weights - up_weights).T))
