"""One matrix-multiply library for every device."""

import importlib
from typing import TYPE_CHECKING, Any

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

from .entry_points import import_plugins

if TYPE_CHECKING:
    from anygemm_builder.config import Config
    from anygemm_builder.target import Target
    from anygemm_builder.tensors import TensorSpec

    from . import epilogue
    from .array import Array
    from .backend import Device
    from .collective import CollectiveBuilder
    from .convolution import conv, convolve2d
    from .grouped import grouped_gemm
    from .matmul import gemm
    from .memory import from_pointer, to_device
    from .neighbours import Neighbours, nearest
    from .plans import Plan, plan
    from .registry import devices
    from .tuning_store import TuningStoreWarning

# The same names, each imported when it is first used.
_MODULES = {
    "anygemm_builder.config": ["Config"],
    "anygemm_builder.target": ["Target"],
    "anygemm_builder.tensors": ["TensorSpec"],
    ".array": ["Array"],
    ".backend": ["Device"],
    ".collective": ["CollectiveBuilder"],
    ".convolution": ["conv", "convolve2d"],
    ".grouped": ["grouped_gemm"],
    ".matmul": ["gemm"],
    ".memory": ["from_pointer", "to_device"],
    ".neighbours": ["Neighbours", "nearest"],
    ".plans": ["Plan", "plan"],
    ".registry": ["devices"],
    ".tuning_store": ["TuningStoreWarning"],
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
        if name == "epilogue":
            return importlib.import_module(".epilogue", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(module, __name__), name))
        hint = f"; import anygemm.{name} first" if name in ("torch", "dask") else ""
        raise AttributeError(f"module 'anygemm' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


import_plugins()
del import_plugins
