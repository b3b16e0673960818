"""Questions about another library's object, asked without importing that library."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.errors import ArgumentTypeError


def is_instance(array: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a module that may not have been imported."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def interface_dtype(interface: Mapping[str, Any]) -> DType:
    """The element type in the array interface of a device's memory, where no copy can mend a mask or a byte order."""
    if interface.get("mask") is not None:
        raise ArgumentTypeError("it has a mask, which would be ignored; fill the masked elements, and pass plain data")
    dtype = as_dtype(interface["typestr"], "it")
    if interface["typestr"].startswith((">", "<")) and not np.dtype(interface["typestr"]).isnative:
        raise ArgumentTypeError(f"it is byte-swapped ({interface['typestr']}); pass a copy in this machine's order")
    return dtype
