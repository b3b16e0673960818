"""`nearest` by blocks. Each chunk of x searches each chunk of y, and the winners are compared by their distances."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from anygemm.arrays.memory import to_host
from anygemm.arrays.placement import DeviceLike
from anygemm.operations import nearest as neighbours
from anygemm.planning.plans import Plan
from anygemm_builder.model.config import Config

from .chunks import ANY_DEVICE, matrix, spec_of, starts


def _search(x: Any, y: Any, start: Any, *, winner: Any, keywords: dict[str, Any]) -> Any:
    found = np.empty((len(x), 1), winner)
    found[...] = -1, np.nan
    if len(y):
        indices, found["distance"][:, 0] = map(to_host, neighbours.nearest(x, y, **keywords))
        found["index"][:, 0] = np.where(indices < 0, -1, indices + start[0])
    return found


def _best(found: Any, axis: Any, keepdims: bool, *, sign: int) -> Any:
    """The columns are in the order of y, and the sort is stable and puts NaN last."""
    order = np.lexsort((sign * found["distance"], found["index"] < 0))
    return np.take_along_axis(found, order[:, :1], 1)[:, slice(None) if keepdims else 0]


def nearest(
    x: Any,
    y: Any,
    *,
    metric: str = "euclidean",
    backend: str = "auto",
    device: DeviceLike = None,
    config: Config | None = None,
    precision: str = "ieee",
) -> neighbours.Neighbours:
    """`anygemm.nearest`, as two Dask arrays that are chunked as the rows of `x` are. Indices count over all of `y`."""
    x, y = matrix("x", x), matrix("y", y)
    options = {"metric": metric, "precision": precision}
    problem = Plan(neighbours.nearest, (spec_of("x", x), spec_of("y", y)), options, ANY_DEVICE).problem
    winner = np.dtype([("index", np.int64), ("distance", problem.accumulator.numpy)])

    search = partial(
        _search, winner=winner, keywords=options | {"backend": backend, "device": device, "config": config}
    )
    operands = (x.rechunk({1: -1}), "ik", y.rechunk({1: -1}), "jk", starts(y.chunks[0]), "j")
    found = da.blockwise(
        search,
        "ij",
        *operands,
        concatenate=True,
        align_arrays=False,
        adjust_chunks={"j": 1},
        meta=np.empty((0, 0), winner),
    )
    best = partial(_best, sign=-1 if metric == "inner_product" else 1)
    winners = da.reduction(found, best, best, axis=1, dtype=winner, name="nearest", meta=np.empty(0, winner))
    return neighbours.Neighbours(winners["index"], winners["distance"])
