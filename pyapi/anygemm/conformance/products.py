"""Checks of generated products. They vary run-time arguments freely, but keep to a short list of kernels."""

import contextlib
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from anygemm import CollectiveBuilder, ConfigError, Plan, gemm
from anygemm.plugin import slice_count
from anygemm_builder.model.dtypes import BF16, F16

from .accuracy import require_equal, wide
from .case import Case
from .guarded import COLUMNS, DENSE, EACH_ORDER, ROWS, Layout
from .subject import Subject, sample


def layouts(subject: Subject) -> None:
    """Multiplies whole tiles, with each operand stored each way."""
    rows, cols, slab = subject.config().tile
    for each, exact in product(EACH_ORDER, (True, False)):
        Case(2 * rows, 2 * cols, max(256, 2 * slab), layouts=each, exact=exact).check(subject)


def edges(subject: Subject) -> None:
    """Tries extents that are just under a tile, just over it, and far under it."""
    sizes = [(2, 3, 7, side - 2, side - 1, side + 1, side + 2, 2 * side + 5) for side in subject.config().tile]
    generator = np.random.default_rng(1)
    for each in EACH_ORDER:
        for m, n, k in zip(*(generator.permutation(axis).tolist() for axis in sizes), strict=True):
            Case(m, n, k, layouts=each).check(subject)
    for m, n, k in ((1, 1, 1), (1, 37, 50), (37, 1, 50), (37, 50, 1)):
        Case(m, n, k).check(subject)


def random_strides(subject: Subject) -> None:
    """Draws shapes, batches, pitches, offsets and scalars."""
    generator = np.random.default_rng(2)

    def draw(low: int, high: int) -> int:
        return int(generator.integers(low, high + 1))

    for seed in range(12):
        aligned = Layout(extra=16 * draw(0, 2), offset=16 * draw(0, 2))
        pairs = Layout(column_major=True, multiple=4, extra=2, offset=2)
        odd = Layout(multiple=2, extra=1, offset=draw(0, 7), reversed=bool(draw(0, 1)))
        spread = Layout(column_major=True, multiple=1, extra=draw(0, 3), offset=draw(0, 7), step=draw(2, 3))
        outer, inner = (draw(2, 3), 1), (draw(2, 4),)
        batches = [((), ()), (inner, inner), ((), inner)][seed % 3]
        for each, dtype, repack in (
            ((aligned, aligned, aligned), subject.dtype, False),
            ((odd, pairs, odd), F16, False),
            ((spread, odd, spread), subject.dtype, False),
            ((pairs, spread, aligned), BF16, True),
        ):
            if not subject.takes(dtype):
                continue
            case = Case(draw(2, 300), draw(2, 300), draw(2, 300), (dtype, dtype), layouts=each, seed=seed)
            case = replace(case, alpha=draw(1, 4) / 2, beta=-draw(1, 4) / 2, exact=bool(seed % 2))
            config = subject.config(dtype, repack=(repack, repack))
            replace(case, batches=(outer, inner) if repack else batches, config=config).check(subject)


def split_k(subject: Subject) -> None:
    """Cuts K into uneven slices. `c` must be added once, and every run must give the same bits."""
    for splits, batch in ((2, ()), (3, (2,)), (7, ())):
        config = subject.config(split_k=splits)
        case = Case(70, 45, 9 * config.tile[2] + 5, batches=(batch, batch), alpha=2, beta=-1, config=config)
        case.check(subject)
        first, second = (replace(case, exact=False).check(subject) for _ in range(2))
        require_equal(first, second, f"two runs of {case}, {config}")


def candidates(subject: Subject) -> None:
    """Runs the best config of each kind that the builder lists, for a square, a flat and an unaligned problem."""
    builder, seen = CollectiveBuilder(subject.device.target, [subject.mainloop]), set()
    side = 50 if subject.device.kind == "cpu" else 700
    for m, n, k, layout in ((3 * side + 8, 4 * side + 8, 328, ROWS), (3, 1000, 2104, COLUMNS), (1, 1001, 2103, DENSE)):
        operands = subject.put(np.zeros((m, k))), subject.put(np.zeros((k, n)), layout=layout)
        problem = Plan(gemm, operands, {"out": subject.room((m, n), subject.dtype).array}, None).problem
        for candidate in builder.candidates(problem):
            config: Any = candidate.config
            if candidate.refusal:
                break  # the refused ones come last
            is_split = slice_count(k, config.tile[2], config.split_k) > 1
            kind = is_split, replace(config, tile=None, block=None, stages=None, split_k=None, producers=None)
            if kind not in seen:
                seen.add(kind)
                Case(m, n, k, layouts=(ROWS, layout, ROWS), config=config).check(subject)


def gram(subject: Subject) -> None:
    """Multiplies a matrix by its own transpose, on one triangle of tiles if the mainloop can."""
    generator = np.random.default_rng(3)
    for n, k, split_k in ((37, 50, 1), (150, 900, 2), (203, 77, 1)):
        values, c = (sample(generator, shape, subject.dtype) for shape in ((n, k), (n, n)))
        x, out = subject.put(values), subject.room((n, n), subject.dtype)
        keywords: dict[str, Any] = {"c": subject.put(c), "config": subject.config(split_k=split_k)}
        triangle = replace(keywords["config"], schedule="triangle", tile=(64, 64, keywords["config"].tile[2]))
        with contextlib.suppress(ConfigError):
            Plan(gemm, (x, x.T), keywords | {"config": triangle}, None)
            keywords["config"] = triangle
        expected = wide(values) @ wide(values).T + wide(c)
        subject.expect(f"a Gram matrix of {n}x{k}", expected, x, x.T, out, **keywords)
