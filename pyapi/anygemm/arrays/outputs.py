"""Checks on the arrays that a call writes."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from anygemm import _core
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import ArgumentError, OutOfMemoryError
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.grouped.lists import Layouts

from .transfer import host_bytes

_MOST_ENUMERATED = 2**22


def check_writable(name: str, view: _core.View) -> None:
    if not view.writable:
        raise ArgumentError(f"{name} is read-only, or not memory that can be written in place; pass a writable array")
    if _overlaps_itself(view):
        raise ArgumentError(
            f"{name} has shape {view.shape} and byte strides {view.strides}, so its elements may share memory; "
            "pass an array that is not broadcast or overlapping"
        )


def _overlaps_itself(view: _core.View) -> bool:
    if not all(view.shape):
        return False
    size = reach = BY_CODE[view.dtype].size
    axes = sorted((abs(stride), extent) for stride, extent in zip(view.strides, view.shape, strict=True) if extent > 1)
    for stride, extent in axes:
        if stride < reach:  # the axes interleave, and only listing the addresses can tell
            if math.prod(view.shape) > _MOST_ENUMERATED:
                return True
            offsets = sum(np.ix_(*(stride * np.arange(extent) for stride, extent in axes)))
            return bool((np.diff(np.sort(offsets, axis=None)) < size).any())
        reach += stride * (extent - 1)
    return False


def check_distinct(views: Mapping[str, _core.View]) -> None:
    for (name, view), (other_name, other) in combinations(views.items(), 2):
        if np.shares_memory(host_bytes(view), host_bytes(other)):  # compares addresses, and reads nothing
            raise ArgumentError(f"{name} and {other_name} share memory; each output needs its own")


def too_large(spec: TensorSpec | Layouts, why: str) -> OutOfMemoryError:
    size = f"{len(spec.rows)} arrays" if isinstance(spec, Layouts) else f"shape {spec.shape}"
    return OutOfMemoryError(
        f"the result, of {size} and type {spec.dtype}, needs {spec.nbytes / 2**30:,.1f} GiB, but {why}; "
        "compute it in blocks"
    )
