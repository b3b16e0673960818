"""Stages of nearest-neighbour searches, against brute force in float64."""

from itertools import product
from typing import Any

import numpy as np

from anygemm.operations.nearest import nearest
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, I64, DType, widened

from .accuracy import Array, Failure, limits, require, require_equal, wide
from .guarded import COLUMNS, DENSE, ROWS, Layout
from .subject import Subject, sample


def distances(x: Array, y: Array, metric: str) -> Array:
    """Between the rows of arrays that broadcast, without cancellation."""
    x, y = wide(x), wide(y)
    if metric == "inner_product":
        return np.asarray((x * y).sum(-1))
    if metric == "cosine":
        lengths = [np.linalg.norm(each, axis=-1, keepdims=True) for each in (x, y)]
        with np.errstate(invalid="ignore"):
            apart = ((x / lengths[0] - y / lengths[1]) ** 2).sum(-1) / 2
        return np.where((lengths[0] * lengths[1])[..., 0] == 0, 1, apart)
    squares = ((x - y) ** 2).sum(-1)
    return np.asarray(np.sqrt(squares) if metric == "euclidean" else squares)


def check_distances(found: Array, x: Array, winners: Array, metric: str, dtype: DType, what: str) -> None:
    """Each is accurate relative to itself. An inner product's terms may cancel, so it is relative to those."""
    expected = distances(x, winners, metric)
    scale = distances(abs(x), abs(winners), metric) if metric == "inner_product" else expected
    eps = limits(widened(dtype))[0]
    require(
        abs(found - expected) <= (x.shape[-1] + 8) * eps * (scale + eps * (metric == "cosine")), found, expected, what
    )


def _search(
    subject: Subject,
    x: Any,
    y: Any,
    metric: str,
    dtype: DType | None = None,
    layouts: tuple[Layout, Layout] = (ROWS, ROWS),
    precision: str = "ieee",
) -> tuple[Array, Array, str]:
    dtype = dtype or subject.dtype
    what = f"{subject}, {metric} for {np.shape(x)} among {np.shape(y)} in {dtype}"
    outs = [subject.room((len(x),), each) for each in (I64, widened(dtype))]
    operands = (subject.put(each, dtype, layout) for each, layout in zip((x, y), layouts, strict=True))
    config = subject.config(dtype, dtype, precision)
    nearest(*operands, metric=metric, out=(outs[0].array, outs[1].array), config=config, precision=precision)
    return outs[0].read(what), outs[1].read(what), what


def _expect(
    subject: Subject, x: Any, y: Any, indices: Any, expected: Any, metric: str = "euclidean", **options: Any
) -> None:
    found, measured, what = _search(subject, x, y, metric, **options)
    require_equal(found, indices, what)
    require_equal(measured, expected, what)


def known_cases(subject: Subject) -> None:
    generator = np.random.default_rng(8)
    points = sample(generator, (100, 5), subject.dtype, exact=False)
    for metric in ("euclidean", "cosine"):
        _expect(subject, points, points, np.arange(100), 0, metric)
    fives = np.full((4097, 1), 5.0)
    fives[[3, 130, 4096]] = 1
    _expect(subject, [[0]], fives, 3, 1)

    nan, inf = np.nan, np.inf
    _expect(subject, [[0, 0], [nan, 0], [8, 9]], [[nan, 0], [inf, 0], [3, 4], [8, 8]], [2, -1, 3], [5, nan, 1])
    _expect(subject, [[0, 0], [1, 1]], [[0, nan], [nan, nan]], -1, nan)
    _expect(subject, [[0, 0], [-1, 0], [2, 0]], [[nan, 1], [3, 0], [0, 0]], [1, 2, 1], [1, 1, 0], "cosine")
    _expect(subject, [[1, 2], [-1, 0]], [[nan, 9], [3, 1], [2, 2]], [2, 2], [6, -2], "inner_product")

    precision = next((each for each in ("ieee", "tf32x3") if subject.kernel(F32, F32, each)), None)
    if precision:
        _expect(subject, [[4096]], [[4096.5], [4096.25]], 1, 0.25, dtype=F32, precision=precision)
    if precision == "ieee":
        x, y = (sample(generator, (rows, 32), F32, exact=False) + np.float32(1000) for rows in (2000, 300))
        y[::2, 0], y[::2, 1] = nan, 1e30  # which must not move the centre
        found, measured, what = _search(subject, x, y, "euclidean", F32)
        agreed = np.mean(found == 2 * distances(x[:, None], y[1::2], "sqeuclidean").argmin(1) + 1)
        if agreed < 0.995:
            raise Failure(f"{what}: far from the origin, only {agreed:.1%} of the indices are right")
        check_distances(measured, x, y[found], "euclidean", F32, what)


def shapes(subject: Subject) -> None:
    """Both extremes, edges and pitches. With small integers the scores are exact, so the lowest index must win."""
    generator, odd = np.random.default_rng(9), Layout(multiple=2, extra=1, offset=1, reversed=True)
    for (m, n, k), layouts in product(
        [(2, 9000, 3), (3000, 3, 2), (259, 515, 100), (131, 70, 769)], [(ROWS, ROWS), (odd, COLUMNS)]
    ):
        x, y = sample(generator, (m, k), subject.dtype, True), sample(generator, (n, k), subject.dtype, True)
        every = distances(x[:, None], y, "sqeuclidean")
        _expect(subject, x, y, every.argmin(1), every.min(1), "sqeuclidean", layouts=layouts)


def metrics(subject: Subject) -> None:
    """The winner is within rounding error of the best."""
    generator = np.random.default_rng(10)
    for metric, dtype in (("cosine", F16), ("inner_product", BF16), ("euclidean", F16), ("euclidean", F64)):
        if not subject.kernel(dtype, dtype):
            continue
        x, y = (sample(generator, (rows, 37), dtype, exact=False) for rows in (150, 700))
        x[:50] = (wide(y[:50]) + 0.01 * wide(x[:50])).astype(x.dtype)  # where a distance from the score would cancel
        found, measured, what = _search(subject, x, y, metric, dtype, (DENSE, DENSE))
        every = distances(x[:, None], y, metric) * (-1 if metric == "inner_product" else 1)
        chosen = every[np.arange(150), found]
        require(
            (found >= 0) & (chosen - every.min(1) <= 1000 * limits(widened(dtype))[0]), found, every.argmin(1), what
        )
        check_distances(measured, x, y[found], metric, dtype, what)
