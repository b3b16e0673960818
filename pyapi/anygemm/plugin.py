"""All that the Python half of a back end imports. docs/bring-up.md shows how it is used."""

from pathlib import Path

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.mainloops.universal_cpu import UniversalCpu
from anygemm_builder.mainloops.universal_gpu import UniversalGpu
from anygemm_builder.problem.problem import Problem

from .backends.protocol import INTERFACE, Backend, Device, Library, Stream
from .compilation.kernels import image as cached_compile

__all__ = [
    "INTERFACE",
    "NATIVE_INCLUDE",
    "Backend",
    "Choice",
    "Device",
    "KernelParts",
    "Library",
    "Mainloop",
    "Problem",
    "Refusal",
    "Stream",
    "UniversalCpu",
    "UniversalGpu",
    "cached_compile",
]

NATIVE_INCLUDE = Path(__file__).parent / "include"
"""The folder of `anygemm_backend.h`."""
