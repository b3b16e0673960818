"""Checks and conversions of Dask arrays, shared by `gemm` and `nearest`."""

import math
from typing import Any

import dask.array as da
import numpy as np

from anygemm import ArgumentTypeError, Packed, Pair, Quantized, ShapeError, Target, TensorSpec
from anygemm_builder.model.dtypes import as_dtype

ANY_DEVICE = Target()
"""The target for which a whole call is planned first. Mistakes then show on the client, which may have no device."""


def chunked(name: str, given: Any) -> Any:
    if isinstance(given, Pair):
        raise ArgumentTypeError(f"{name} is a Pair, but anygemm.dask takes no Pair; make one call for each half")
    if isinstance(given, Quantized):
        raise ArgumentTypeError(f"{name} is quantised, which anygemm.dask does not take; pass its dequantize()")
    if isinstance(given, Packed):  # what it has derived cannot go to another process
        given = given.numpy()
    try:
        # `asarray` would turn the chunks of most array libraries into NumPy's.
        own_library = hasattr(given, "__array_namespace__") and not isinstance(given, da.Array | np.ndarray)
        array = da.from_array(given, asarray=False) if own_library else da.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be made a Dask array: {error}") from None
    if any(map(math.isnan, array.shape)):
        raise ShapeError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    # Dask cannot line up chunks of no elements, which filtering leaves.
    nonempty = tuple(tuple(size for size in sizes if size) for sizes in array.chunks)
    return array.rechunk(nonempty) if array.size else array


def matrix(name: str, given: Any) -> Any:
    array = chunked(name, given)
    if array.ndim != 2:
        raise ShapeError(f"{name} has shape {array.shape}, but must be a matrix; reshape it to two axes")
    return array


def spec_of(name: str, array: Any) -> TensorSpec:
    return TensorSpec(array.shape, as_dtype(array.dtype, name))


def starts(chunks: tuple[int, ...]) -> Any:
    """Returns the index at which each chunk begins, as a Dask array with one element in each chunk."""
    return da.from_array(np.cumsum((0, *chunks[:-1])), chunks=1)
