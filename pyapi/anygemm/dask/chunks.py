"""What both operations ask of their Dask arrays."""

import math
from typing import Any

import dask.array as da
import numpy as np

from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import TensorSpec

ANY_DEVICE = Target()
"""A whole call is planned for this first, so that mistakes show where it is made, which may have no device."""


def chunked(name: str, given: Any) -> Any:
    try:
        array = da.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be made a Dask array: {error}") from None
    if any(map(math.isnan, array.shape)):
        raise ShapeError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    # Dask cannot line up chunks of no elements, which filtering leaves.
    return array.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in array.chunks)) if array.size else array


def matrix(name: str, given: Any) -> Any:
    array = chunked(name, given)
    if array.ndim != 2:
        raise ShapeError(f"{name} has shape {array.shape}, but anygemm.dask takes matrices; reshape it to two axes")
    return array


def spec_of(name: str, array: Any) -> TensorSpec:
    return TensorSpec(array.shape, as_dtype(array.dtype, name))


def starts(chunks: tuple[int, ...]) -> Any:
    """A Dask array with a chunk of one element for each of these chunks: where that one begins."""
    return da.from_array(np.cumsum((0, *chunks[:-1])), chunks=1)
