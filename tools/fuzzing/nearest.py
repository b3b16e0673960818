"""Cases of `nearest`."""

import numpy as np

import anygemm as ag
from anygemm.conformance.accuracy import Array, require

from .operands import Operands
from .outputs import Output
from .trial import FLOATS, Trial


def _distances(x: Array, y: Array, metric: str) -> Array:
    products, x_squares, y_squares = x @ y.T, (x * x).sum(1)[:, None], (y * y).sum(1)
    if metric == "inner_product":
        return np.asarray(products)
    if metric == "cosine":
        return np.asarray(1 - products / np.sqrt(x_squares * y_squares))
    squares = x_squares - 2 * products + y_squares
    return np.asarray(np.sqrt(squares) if metric == "euclidean" else squares)


def nearest(trial: Trial) -> None:
    trial.begin("nearest", *FLOATS, *FLOATS, "int8", "e4m3fn")
    metric = trial.keywords["metric"] = trial.pick("sqeuclidean", "euclidean", "inner_product", "cosine")
    k = trial.keywords["k"] = trial.pick(1, 2, 10, 33, 200, 1024) if trial.wants("Top k", 0.6) else None
    m, n, features = trial.extent(500), trial.extent(3000), trial.extent(150)
    operands = Operands(trial)
    (x, on_x), (halves, on_y) = operands.a(m, features), operands.b(n, features)

    # A last column of NaN is the distance of index -1, which pads the rows that have too few candidates.
    table = np.pad(_distances(x, halves[0], metric), [(0, 0), (0, 1)], constant_values=np.nan)
    order = np.argsort(-table[:, :n] if metric == "inner_product" else table[:, :n], axis=1, kind="stable")
    best = np.pad(order, [(0, 0), (0, k or 1)], constant_values=-1)[:, : k or 1]
    shape, is_exact = (m, k) if k else (m,), metric in ("sqeuclidean", "inner_product")
    indices = Output(best.reshape(shape), "int64")
    dtype = "f64" if trial.dtype == "f64" else "f32"
    distances = Output(np.take_along_axis(table, best, 1).reshape(shape), dtype, is_exact)
    if not trial.framework and trial.chance(0.7):
        trial.keywords["out"] = indices.room(trial), distances.room(trial)

    returned = trial.run(ag.nearest, on_x, on_y)
    distances.check(returned.distances, "distances")
    if metric != "cosine":
        indices.check(returned.indices, "indices")
        return
    # Cosines are rounded, so any of the candidates that nearly tie may be chosen, but each only once.
    found = indices.read(returned.indices, "indices").reshape(m, -1)
    own = np.take_along_axis(table, found, 1)
    right = distances.expected.reshape(m, -1)
    require(np.isclose(own, right, atol=1e-5, equal_nan=True), own, right, "the distances of the chosen rows")
    ascending = np.sort(found, axis=1)
    is_new = (ascending[:, 1:] != ascending[:, :-1]) | (ascending[:, 1:] < 0)
    require(is_new, ascending[:, 1:], "another index", "the sorted indices")
