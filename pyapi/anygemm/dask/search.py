"""`nearest` by blocks. Each chunk of x searches each chunk of y, and the winners are compared by their distances."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import anygemm as ag
from anygemm.arrays.memory import to_host
from anygemm.arrays.placement import DeviceLike
from anygemm.operations.nearest import METRIC_NAMES, read_k

from .chunks import ANY_DEVICE, matrix, spec_of, starts

_FAN_IN = 8


def _search(x: Any, y: Any, start: Any, *, winner: Any, keywords: dict[str, Any]) -> Any:
    found = np.empty((len(x), keywords["k"]), winner)
    found[...] = -1, np.nan
    if len(y):
        indices, distances = map(to_host, ag.nearest(x, y, **keywords))
        found["distance"] = distances
        found["index"] = np.where(indices < 0, -1, indices + start[0])
    return found


def _best(found: Any, *, sign: int, k: int) -> Any:
    """Picks each row's best winners. NaN comes last, and a tie goes to the first row of y."""
    order = np.lexsort((found["index"], sign * found["distance"], found["index"] < 0))
    return np.take_along_axis(found, order[:, :k], 1)


def nearest(
    x: Any,
    y: Any,
    *,
    k: int | None = None,
    metric: str = "euclidean",
    backend: str = "auto",
    device: DeviceLike = None,
    config: ag.Config | None = None,
    precision: str = "ieee",
) -> ag.Neighbours:
    """Computes `anygemm.nearest` lazily, on Dask arrays.

    Args:
        x, y: (M, K) and (N, K) Dask arrays, or anything that Dask can make one of.
        k, metric: As for `anygemm.nearest`.
        backend, device, config, precision: As for `anygemm.gemm`. They apply on each worker.

    Returns:
        `Neighbours` of two Dask arrays, chunked as the rows of `x` are. The indices count over all of `y`.

    Example:
        >>> centres = da.from_array(np.float32([[9, 8], [3, 4], [7, 7], [0, 1]]), chunks=2)
        >>> ag.dask.nearest(np.float32([[0, 0], [9, 9]]), centres).indices.compute()
        array([3, 0])
    """
    x, y = matrix("x", x), matrix("y", y)
    metric = METRIC_NAMES.read(metric)
    options: dict[str, Any] = {"k": 1 if k is None else read_k(k), "metric": metric, "precision": precision}
    problem = ag.Plan(ag.nearest, (spec_of("x", x), spec_of("y", y)), options, ANY_DEVICE).problem
    winner = np.dtype([("index", np.int64), ("distance", problem.accumulator.numpy)])

    keywords = options | {"backend": backend, "device": device, "config": config}
    search = partial(_search, winner=winner, keywords=keywords)
    operands = (x.rechunk({1: -1}), "ik", y.rechunk({1: -1}), "jk", starts(y.chunks[0]), "j")
    meta = np.empty((0, 0), winner)
    width = options["k"]
    found = da.blockwise(
        search, "ij", *operands, concatenate=True, align_arrays=False, adjust_chunks={"j": width}, meta=meta
    )
    # A few chunks' winners meet at a time, so that no task holds those of all of y.
    best = partial(_best, sign=-1 if metric == "inner_product" else 1, k=width)
    while found.numblocks[1] > 1:
        joined = found.rechunk({1: _FAN_IN * width})
        found = joined.map_blocks(best, chunks=(found.chunks[0], (width,) * joined.numblocks[1]), meta=meta)
    winners = found[:, 0] if k is None else found
    return ag.Neighbours(winners["index"], winners["distance"])
