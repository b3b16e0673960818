"""Stages of generated cases. They vary run-time arguments freely, but keep to a short list of kernels."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from anygemm.operations.gemm import gemm
from anygemm.planning.collective import CollectiveBuilder
from anygemm.planning.plans import Plan
from anygemm_builder.model import dtypes
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, E4M3, E5M2, F16, F32, I8, U8, DType
from anygemm_builder.problem.tiling import slice_count

from .accuracy import require_equal, wide
from .guarded import COLUMNS, DENSE, ROWS, Layout
from .subject import Case, Subject, sample

_OPERAND_LAYOUTS = [(a, b, ROWS) for a, b in product((ROWS, COLUMNS), repeat=2)]


def _tile(subject: Subject) -> tuple[int, int, int]:
    tile = subject.config(subject.dtype, subject.dtype).tile
    assert tile is not None
    return tile


def one_tile(subject: Subject) -> None:
    """A single slab of a single tile: the atom, with as little else as can be."""
    subject.check(Case(*_tile(subject)))


def layouts(subject: Subject) -> None:
    """Whole tiles, with each operand stored each way."""
    rows, cols, slab = _tile(subject)
    for each, exact in product(_OPERAND_LAYOUTS, (True, False)):
        subject.check(Case(2 * rows, 2 * cols, max(256, 2 * slab), layouts=each, exact=exact))


def edges(subject: Subject) -> None:
    """Extents just under and over a tile, and far under."""
    sizes = [(2, 3, 7, side - 2, side - 1, side + 1, side + 2, 2 * side + 5) for side in _tile(subject)]
    generator = np.random.default_rng(1)
    for each in _OPERAND_LAYOUTS:
        for m, n, k in zip(*(generator.permutation(axis).tolist() for axis in sizes), strict=True):
            subject.check(Case(m, n, k, layouts=each))
    for m, n, k in ((1, 1, 1), (1, 37, 50), (37, 1, 50), (37, 50, 1)):
        subject.check(Case(m, n, k))


def random_strides(subject: Subject) -> None:
    """Seeded shapes, batches, pitches, offsets and scalars."""
    generator = np.random.default_rng(2)

    def draw(low: int, high: int) -> int:
        return int(generator.integers(low, high + 1))

    def layout(kind: str) -> Layout:
        if kind == "aligned":
            return Layout(extra=16 * draw(0, 2), offset=16 * draw(0, 2))
        if kind == "pairs":
            return Layout(column_major=True, multiple=4, extra=2, offset=2)
        if kind == "odd":
            return Layout(multiple=2, extra=1, offset=draw(0, 7), reversed=bool(draw(0, 1)))
        return Layout(column_major=True, multiple=1, extra=draw(0, 3), offset=draw(0, 7), step=draw(2, 3))

    kernels = [
        (("aligned", "aligned", "aligned"), None, False),
        (("odd", "pairs", "odd"), (F16, F16), False),
        (("spread", "odd", "spread"), None, False),
        (("pairs", "spread", "aligned"), (BF16, BF16), True),
    ]
    for (kinds, pair, repack), seed in product(kernels, range(12)):
        outer, inner = draw(2, 3), draw(2, 4)
        batches = ((outer, 1), (inner,)) if repack else [((), ()), ((inner,), (inner,)), ((), (inner,))][seed % 3]
        case = Case(
            m=draw(2, 300),
            n=draw(2, 300),
            k=draw(2, 300),
            types=pair,
            layouts=(layout(kinds[0]), layout(kinds[1]), layout(kinds[2])),
            batches=batches,
            alpha=draw(1, 4) / 2,
            beta=-draw(1, 4) / 2,
            exact=bool(seed % 2),
            overrides=Config(repack=(repack, repack)),
            seed=seed,
        )
        subject.check(case)


def floats(subject: Subject) -> None:
    _types(subject, [(each, each) for each in dtypes.ALL if each.is_inexact and each.size > 1])


def integers(subject: Subject) -> None:
    _types(subject, [(each, each) for each in dtypes.ALL if not each.is_inexact] + [(U8, I8)])


def fp8(subject: Subject) -> None:
    _types(subject, [(E4M3, E4M3), (E5M2, E4M3)])
    if subject.kernel(E4M3, E4M3):  # matrix units alone would stop counting at 2^14
        ones = np.ones((16, 2**16))
        subject.expect(
            "a long sum", 2**16, subject.put(ones, E4M3), subject.put(ones.T, E4M3, COLUMNS), subject.room((16, 16))
        )


def mixed_types(subject: Subject) -> None:
    _types(subject, [(I8, BF16), (F16, F32)])
    for precision in ("tf32", "tf32x3"):
        _types(subject, [(F32, F32)], precision)


def _types(subject: Subject, pairs: list[tuple[DType, DType]], precision: str = "ieee") -> None:
    """Those of the pairs that the mainloop takes."""
    for a, b in pairs:
        if not subject.kernel(a, b, precision):
            continue
        # Matrix units read some types differently in each layout; elsewhere, layout and type are independent.
        for each in _OPERAND_LAYOUTS[1:2] if subject.mainloop == "universal" else _OPERAND_LAYOUTS:
            out_type = F32 if a in dtypes.FP8 else None
            for exact in (True, False):
                subject.check(Case(133, 141, 301, (a, b), out_type, each, exact=exact, precision=precision))


def split_k(subject: Subject) -> None:
    """Uneven slices, with the same bits on every run and `c` added once."""
    slab = _tile(subject)[2]
    for splits, batch in ((2, ()), (3, (2,)), (7, ())):
        case = Case(70, 45, 9 * slab + 5, batches=(batch, batch), alpha=2, beta=-1, overrides=Config(split_k=splits))
        subject.check(case)
        runs = [subject.check(replace(case, exact=False)) for _ in range(2)]
        require_equal(runs[0], runs[1], f"{subject}, two runs of {case}")


def candidates(subject: Subject) -> None:
    """The best config of each kind that the builder lists for a few telling problems."""
    dtype, generator, seen = subject.dtype, np.random.default_rng(3), set()
    builder = CollectiveBuilder(subject.device.target)
    side = 50 if subject.device.kind == "cpu" else 700
    problems = [(3 * side + 8, 4 * side + 8, 328, ROWS), (3, 1000, 2104, COLUMNS), (1, 1001, 2103, DENSE)]
    for m, n, k, layout in problems:
        a, b = sample(generator, (m, k), dtype, True), sample(generator, (k, n), dtype, True)
        operands, expected = (subject.put(a), subject.put(b, layout=layout)), wide(a) @ wide(b)
        problem = Plan(gemm, operands, {"out": subject.room((m, n), dtype).array}, None).problem
        for candidate in builder.candidates(problem, Config(mainloop=subject.mainloop)):
            config: Any = candidate.config
            if candidate.refusal or (subject.atom and subject.atom not in candidate.mainloop.atom_names):
                continue
            split = slice_count(k, config.tile[2], config.split_k) > 1
            kind = (
                config.atom,
                config.schedule,
                config.cluster,
                config.loaders,
                config.store,
                config.repack,
                config.swap,
                split,
            )
            if kind not in seen:
                seen.add(kind)
                out = subject.room((m, n), dtype)
                gemm(*operands, out=out.array, config=config)
                what = f"{subject}, {problem}, {config}"
                require_equal(out.read(what), expected, what)
