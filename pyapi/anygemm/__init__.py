"""One matrix-multiply library for every device."""

import importlib
from typing import TYPE_CHECKING, Any

from anygemm_builder.config import Config
from anygemm_builder.errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    ConfigError,
    EpilogueError,
    Error,
    OutOfMemoryError,
    OutOfRangeError,
    PlacementError,
    ShapeError,
)
from anygemm_builder.target import Target
from anygemm_builder.tensors import TensorSpec

from . import epilogue
from .array import Array
from .backend import Device
from .collective import CollectiveBuilder
from .matmul import gemm
from .memory import from_pointer, to_device
from .registry import devices, import_plugins
from .tuning_store import TuningStoreWarning

if TYPE_CHECKING:
    from .convolution import conv, convolve2d
    from .grouped import grouped_gemm
    from .neighbours import Neighbours, nearest
    from .plans import Plan, plan

_ON_FIRST_USE = {
    "conv": ".convolution",
    "convolve2d": ".convolution",
    "grouped_gemm": ".grouped",
    "Neighbours": ".neighbours",
    "nearest": ".neighbours",
    "Plan": ".plans",
    "plan": ".plans",
}

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "BackendError",
    "CollectiveBuilder",
    "Config",
    "ConfigError",
    "Device",
    "EpilogueError",
    "Error",
    "Neighbours",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PlacementError",
    "Plan",
    "ShapeError",
    "Target",
    "TensorSpec",
    "TuningStoreWarning",
    "conv",
    "convolve2d",
    "devices",
    "epilogue",
    "from_pointer",
    "gemm",
    "grouped_gemm",
    "nearest",
    "plan",
    "to_device",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'anygemm' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


import_plugins()
del import_plugins
