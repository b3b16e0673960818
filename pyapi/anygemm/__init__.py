"""One matrix-multiply library for every device."""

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
from .convolution import conv, convolve2d
from .grouped import grouped_gemm
from .matmul import gemm
from .memory import from_pointer, to_device
from .neighbours import Neighbours, nearest
from .plans import Plan, plan
from .registry import devices, import_plugins
from .tuning_store import TuningStoreWarning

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

import_plugins()
del import_plugins
