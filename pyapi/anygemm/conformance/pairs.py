"""Checks of two products that meet in one epilogue."""

from typing import Any

import numpy as np

from anygemm import Pair, gemm, grouped_gemm
from anygemm import epilogue as ep
from anygemm_builder.model.dtypes import BF16, F32, I32

from .accuracy import wide
from .guarded import COLUMNS, ODD, ROWS
from .quantized import Kind
from .reductions import with_room
from .subject import Subject, sample


def _gate(first: Any, second: Any) -> Any:
    """It tells the two apart, and is exact."""
    return ep.relu(first) * second + ep.col


def layouts(subject: Subject) -> None:
    """The halves may differ in layout, and the result may be stored by columns."""
    generator = np.random.default_rng(1)
    cases = [(COLUMNS, COLUMNS, ROWS), (ROWS, ROWS, ROWS), (ODD, ODD, ROWS), (ROWS, COLUMNS, COLUMNS)]
    sizes = [(259, 515, 72), (300, 200, 40), (70, 131, 33), (130, 9, 24)]
    for (m, n, k), (*of_halves, of_out) in zip(sizes, cases, strict=True):
        a, b, bias = (sample(generator, shape, subject.dtype) for shape in ((m, k), (2, k, n), (2, n)))
        pair = Pair(subject.put(b[0], layout=of_halves[0]), subject.put(b[1], layout=of_halves[1]))
        out = subject.room((m, n), F32, of_out)
        biases = Pair(subject.put(bias[0]), subject.put(bias[1]))
        with_room(gemm, subject.config(), subject.put(a), pair, bias=biases, epilogue=_gate, out=out.array)
        out.require(ep.evaluate(_gate, *(wide(a) @ wide(b) + wide(bias)[:, None])), f"a Pair of {of_halves}")


def with_reductions(subject: Subject) -> None:
    generator = np.random.default_rng(2)
    a, b = sample(generator, (2, 300, 16), subject.dtype), sample(generator, (2, 2, 16, 700), subject.dtype)
    pair, out = Pair(*(subject.put(each, layout=COLUMNS) for each in b)), subject.room((2, 300))
    with_room(gemm, subject.family, subject.put(a), pair, epilogue=lambda g, u: ep.sum(g * u), out=out.array)
    out.require((wide(a) @ wide(b)).prod(0).sum(-1), "a sum over a Pair")


def quantized(subject: Subject) -> None:
    dtype = BF16 if subject.takes(BF16) else subject.dtype
    halves = [Kind("int4").draw(subject.device, (150, 256), seed) for seed in range(2)]
    for m in (3, 200):
        a, out = sample(np.random.default_rng(m), (m, 256), dtype), subject.room((m, 150))
        pair = Pair(*(array.T for array, _ in halves))
        with_room(gemm, subject.family, subject.put(a, dtype), pair, epilogue=_gate, out=out.array)
        out.require(ep.evaluate(_gate, *(wide(a) @ weights.T for _, weights in halves)), "a quantised Pair")


def groups(subject: Subject) -> None:
    generator = np.random.default_rng(3)
    a, b = sample(generator, (90, 24), subject.dtype), sample(generator, (2, 2, 24, 150), subject.dtype)
    picks, group = generator.integers(0, 90, 300), (np.arange(300) >= 70).astype(int)
    expected = ep.evaluate(_gate, *np.einsum("rk,hrkn->hrn", wide(a)[picks], wide(b)[:, group]))
    pair, out = Pair(*(subject.put(each, layout=COLUMNS) for each in b)), subject.room((300, 150))
    indices = {"offsets": subject.put([70, 300], I32), "gather": subject.put(picks, I32)}
    with_room(grouped_gemm, subject.config(), subject.put(a), pair, **indices, epilogue=_gate, out=out.array)
    out.require(expected, "a Pair of stacks")

    rows, outs = [a[picks[:70]], a[picks[70:]]], [subject.room((count, 150)) for count in (70, 230)]
    pairs = [Pair(subject.put(b[0, each]), subject.put(b[1, each])) for each in range(2)]
    arrays = [each.array for each in outs]
    with_room(grouped_gemm, subject.config(), list(map(subject.put, rows)), pairs, epilogue=_gate, out=arrays)
    for out, part in zip(outs, (expected[:70], expected[70:]), strict=True):
        out.require(part, "a list of Pairs")
