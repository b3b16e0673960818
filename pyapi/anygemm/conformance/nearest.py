"""Checks of nearest-neighbour searches, against brute force in float64."""

from itertools import product
from typing import Any

import numpy as np

from anygemm import nearest
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, I64, DType, widened

from .accuracy import Array, Failure, limits, require, require_equal, wide
from .guarded import COLUMNS, DENSE, ODD, ROWS
from .reductions import with_room
from .subject import Subject, sample


def distances(x: Array, y: Array, metric: str) -> Array:
    """Measures between the rows of arrays that broadcast. It uses differences, so nothing cancels."""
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
    """Bounds each distance's error relative to itself. An inner product may cancel, so its terms set its bound."""
    expected = distances(x, winners, metric)
    scale = distances(abs(x), abs(winners), metric) if metric == "inner_product" else expected
    eps = limits(widened(dtype))[0]
    allowed = (x.shape[-1] + 8) * eps * (scale + eps if metric == "cosine" else scale)
    require(abs(found - expected) <= allowed, found, expected, what)


def _search(
    subject: Subject,
    x: Any,
    y: Any,
    metric: str,
    dtype: Any = None,
    layouts: Any = (ROWS, ROWS),
    k: Any = None,
    **keywords: Any,
) -> tuple[Array, Array, str]:
    """Returns the indices, the distances, and a description of the search."""
    dtype = dtype or subject.dtype
    what = f"{metric} for {np.shape(x)} among {np.shape(y)} in {dtype}"
    shape = (len(x), k) if k else (len(x),)
    indices, measured = subject.room(shape, I64), subject.room(shape, widened(dtype))
    x, y = subject.put(x, dtype, layouts[0]), subject.put(y, dtype, layouts[1])
    config = subject.config(dtype, **keywords)
    with_room(nearest, config, x, y, k=k, metric=metric, out=(indices.array, measured.array), **keywords)
    return indices.read(what), measured.read(what), what


def _expect(subject: Subject, x: Any, y: Any, best: Any, expected: Any, metric: str = "euclidean", **more: Any) -> None:
    found, measured, what = _search(subject, x, y, metric, **more)
    require_equal(found, best, what)
    require_equal(measured, expected, what)


def known_cases(subject: Subject) -> None:
    generator = np.random.default_rng(8)
    points = sample(generator, (100, 5), subject.dtype, exact=False)
    for metric in ("euclidean", "cosine"):
        _expect(subject, points, points, np.arange(100), 0, metric)
    fives = np.full((4097, 1), 5.0)
    fives[[3, 130, 4096]] = 1
    _expect(subject, [[0]], fives, 3, 1)

    _expect(subject, np.zeros((2, 0)), np.zeros((3, 0)), 0, 0)  # any read would meet the poison round them

    nan, inf = np.nan, np.inf
    _expect(subject, [[0, 0], [nan, 0], [8, 9]], [[nan, 0], [inf, 0], [3, 4], [8, 8]], [2, -1, 3], [5, nan, 1])
    _expect(subject, [[0, 0], [1, 1]], [[0, nan], [nan, nan]], -1, nan)
    _expect(subject, [[0, 0], [-1, 0], [2, 0]], [[nan, 1], [3, 0], [0, 0]], [1, 2, 1], [1, 1, 0], "cosine")
    _expect(subject, [[1, 2], [-1, 0]], [[nan, 9], [3, 1], [2, 2]], [2, 2], [6, -2], "inner_product")

    precision = next((each for each in ("ieee", "tf32x3") if subject.takes(F32, each)), None)
    if precision:
        _expect(subject, [[4096]], [[4096.5], [4096.25]], 1, 0.25, dtype=F32, precision=precision)
    if precision == "ieee":
        x, y = (sample(generator, (rows, 32), F32, exact=False) + np.float32(1000) for rows in (2000, 300))
        y[::2, 0], y[::2, 1] = nan, 1e30  # rows that are invalid must not move the centre of the others
        found, measured, what = _search(subject, x, y, "euclidean", F32)
        agreed = np.mean(found == 2 * distances(x[:, None], y[1::2], "sqeuclidean").argmin(1) + 1)
        if agreed < 0.995:
            raise Failure(f"{what}: far from the origin, only {agreed:.1%} of the indices are right")
        check_distances(measured, x, y[found], "euclidean", F32, what)


def shapes(subject: Subject) -> None:
    """Tries extreme shapes, edges and pitches. Small integers give exact scores, so the lowest index must win ties."""
    generator, sizes = np.random.default_rng(9), [(2, 9000, 3), (3000, 3, 2), (259, 515, 100), (131, 70, 769)]
    for (m, n, k), layouts in product(sizes, [(ROWS, ROWS), (ODD, COLUMNS)]):
        x, y = sample(generator, (m, k), subject.dtype), sample(generator, (n, k), subject.dtype)
        every = distances(x[:, None], y, "sqeuclidean")
        _expect(subject, x, y, every.argmin(1), every.min(1), "sqeuclidean", layouts=layouts)


def metrics(subject: Subject) -> None:
    """In each metric, the winner must be within rounding error of the best."""
    generator = np.random.default_rng(10)
    for metric, dtype in (("cosine", F16), ("inner_product", BF16), ("euclidean", F16), ("euclidean", F64)):
        if not subject.takes(dtype):
            continue
        x, y = (sample(generator, (rows, 37), dtype, exact=False) for rows in (150, 700))
        x[:50] = (wide(y[:50]) + 0.01 * wide(x[:50])).astype(x.dtype)  # where a distance from the score would cancel
        found, measured, what = _search(subject, x, y, metric, dtype, (DENSE, DENSE))
        every = distances(x[:, None], y, metric) * (-1 if metric == "inner_product" else 1)
        excess = every[np.arange(150), found] - every.min(1)
        require((found >= 0) & (excess <= 1000 * limits(widened(dtype))[0]), found, every.argmin(1), what)
        check_distances(measured, x, y[found], metric, dtype, what)


def several(subject: Subject) -> None:
    """The k nearest. Scores are exact and tie often, also where the candidates run from the worst to the best."""
    generator = np.random.default_rng(11)
    for m, n, k in ((259, 3000, 10), (2, 40000, 100), (70, 1500, 1024), (3, 5, 7), (140, 4000, 2)):
        x, y = sample(generator, (m, 8), subject.dtype), sample(generator, (n, 8), subject.dtype)
        y = y[np.argsort(-distances(x[0], y, "sqeuclidean"))]
        y[1::7, 0] = x[-1, 3] = np.nan
        every = np.pad(distances(x[:, None], y, "sqeuclidean"), [(0, 0), (0, k)], constant_values=np.nan)
        order = every.argsort(1, kind="stable")[:, :k]
        expected = np.take_along_axis(every, order, 1)
        _expect(subject, x, y, np.where(np.isnan(expected), -1, order), expected, "sqeuclidean", k=k)
