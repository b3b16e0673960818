"""One matrix-multiply library for every device.

The operations are `gemm`, `grouped_gemm`, `nearest`, `conv` and `convolve2d`. They take arrays of NumPy, PyTorch, JAX,
CuPy or dpnp, and run on the device that holds them. `anygemm.torch` and `anygemm.jax` add gradients, and
`anygemm.dask` works on chunked arrays.

The examples in these docstrings assume:

    import numpy as np
    import anygemm as ag
    from anygemm import epilogue as ep
"""

import importlib.metadata
from typing import TYPE_CHECKING, Any

from anygemm_builder.model.errors import (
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
from anygemm_builder.moved import redirect

from .backends.entry_points import import_plugins
from .backends.threads import get_num_threads, register_with_threadpoolctl, set_num_threads

if TYPE_CHECKING:
    from anygemm_builder.model.config import Config
    from anygemm_builder.model.target import Target
    from anygemm_builder.model.tensors import TensorSpec

    from . import epilogue
    from .arrays.array import Array
    from .arrays.memory import from_pointer, to_device
    from .arrays.packed import Packed
    from .arrays.packing import pack
    from .backends.protocol import Device
    from .backends.registry import devices
    from .operations.convolution import conv
    from .operations.filters import convolve2d
    from .operations.gemm import gemm
    from .operations.grouped import grouped_gemm
    from .operations.nearest import Neighbours, nearest
    from .operations.pairs import Pair
    from .operations.quantized.array import Quantized
    from .operations.quantized.quantize import quantize
    from .planning.collective import CollectiveBuilder
    from .planning.plans import Plan, plan
    from .planning.proofs import AtomWarning
    from .planning.tuning_store import TuningStoreWarning

# The same names, each imported when it is first used.
_MODULES = {
    "anygemm_builder.model.config": ["Config"],
    "anygemm_builder.model.target": ["Target"],
    "anygemm_builder.model.tensors": ["TensorSpec"],
    ".arrays.array": ["Array"],
    ".arrays.packed": ["Packed"],
    ".arrays.packing": ["pack", "unpickle_packed"],  # a pickled Packed names the second
    ".backends.protocol": ["Device"],
    ".planning.collective": ["CollectiveBuilder"],
    ".operations.convolution": ["conv"],
    ".operations.filters": ["convolve2d"],
    ".operations.grouped": ["grouped_gemm"],
    ".operations.gemm": ["gemm"],
    ".arrays.memory": ["from_pointer", "to_device"],
    ".operations.nearest": ["Neighbours", "nearest"],
    ".operations.pairs": ["Pair"],
    ".operations.quantized.array": ["Quantized"],
    ".operations.quantized.quantize": ["quantize"],
    ".planning.plans": ["Plan", "plan"],
    ".backends.registry": ["devices", "device_numbered"],  # a pickled Device names the second
    ".planning.proofs": ["AtomWarning"],
    ".planning.tuning_store": ["TuningStoreWarning"],
}

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "AtomWarning",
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
    "Packed",
    "Pair",
    "PlacementError",
    "Plan",
    "Quantized",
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
    "get_num_threads",
    "grouped_gemm",
    "nearest",
    "pack",
    "plan",
    "quantize",
    "set_num_threads",
    "to_device",
]

__version__: str
"""It is read from the installed package's metadata when it is first used."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.metadata.version(__name__)
        if name == "epilogue":
            return importlib.import_module(".epilogue", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(module, __name__), name))
        if name in ("torch", "jax", "dask"):
            raise AttributeError(f"module 'anygemm' has no attribute {name!r}; import anygemm.{name} first")
        return importlib.import_module(".guesses", __name__).refuse(__name__, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Pickles of release 4b60035 name these modules.
_OLD_MODULES = [
    "anygemm.convolution", "anygemm.explanation", "anygemm.grouped", "anygemm.grouped.indices",
    "anygemm.grouped.operation", "anygemm.matmul", "anygemm.memory", "anygemm.neighbours", "anygemm.placement",
    "anygemm.plans", "anygemm.registry", "anygemm.request", "anygemm.tuning_store",
    "anygemm_builder.conv.arguments", "anygemm_builder.tracing",
]  # fmt: skip
redirect(_OLD_MODULES, "anygemm.operations.old_pickles")

for _name in __all__:
    if _name.endswith("Error"):
        globals()[_name].__module__ = __name__  # the name that pickles use
import_plugins()
register_with_threadpoolctl()
del import_plugins, redirect, register_with_threadpoolctl
