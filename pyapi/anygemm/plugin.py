"""All that the Python half of a back end imports, beside `anygemm` itself. docs/bring-up.md shows how it is used."""

from pathlib import Path

from anygemm_builder.codegen.emitter import KernelParts, include_directory
from anygemm_builder.codegen.passes import pass_seconds
from anygemm_builder.mainloops.atoms import Atom, LaneLayout, Types
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.mainloops.gpu_atoms import TF32_ERROR, matrix_atoms, mma_layouts
from anygemm_builder.mainloops.helpers import (
    GPU_LAUNCH_SECONDS,
    composed,
    gpu_seconds,
    options,
    overlapped,
    owner_constants,
    split_options,
    tile_constants,
    tiling_of,
    with_defaults,
)
from anygemm_builder.mainloops.rules import blocks_divide_tile, fixed_rules, one_of, within_limits
from anygemm_builder.mainloops.universal_cpu import UniversalCpu
from anygemm_builder.mainloops.universal_gpu import UniversalGpu
from anygemm_builder.mainloops.universal_matrix import Registers, UniversalMatrix
from anygemm_builder.model import dtypes
from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.tensors import dense_strides
from anygemm_builder.problem.fields import Field, Slot, composite, rows_among, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Problem
from anygemm_builder.problem.sinks import Sink
from anygemm_builder.problem.tiling import StreamTiling, Tiling, TriangleTiling, slice_count, slice_depth
from anygemm_builder.problem.windows import TurnedWindows, Windows
from anygemm_builder.problem.workspace import Workspace

from ._core import View
from .arrays.foreign import interface_dtype, is_instance
from .arrays.libraries import OWN as OWN_ARRAYS
from .backends.instruction_sets import processor_features, widest_vector_bytes
from .backends.processor import processor_cores
from .backends.protocol import INTERFACE, Backend, Device, Lender, Library, Shortcut, Stream
from .backends.registry import status as backend_status
from .compilation.kernels import image as cached_compile

__all__ = [  # noqa: RUF022
    # Back ends, their devices and their arrays.
    "INTERFACE", "NATIVE_INCLUDE", "OWN_ARRAYS", "Backend", "Device", "Library", "Shortcut", "Stream", "View",
    "Lender", "backend_status", "cached_compile", "dense_strides", "include_directory", "interface_dtype",
    "is_instance", "processor_cores", "processor_features", "widest_vector_bytes",
    # The records that describe a problem and an atom.
    "WORKSPACE", "Atom", "DType", "LaneLayout", "Matrix", "Operand", "Problem", "Sink", "Tiling", "Types",
    "as_dtype", "dtypes", "Copy", "Workspace", "StreamTiling", "TriangleTiling", "Windows", "TurnedWindows",
    # Mainloops, their rules, and the steps that they share.
    "GPU_LAUNCH_SECONDS", "Choice", "Field", "KernelParts", "Mainloop", "Refusal", "Slot", "UniversalCpu",
    "UniversalGpu", "blocks_divide_tile", "ceil_div", "composed", "fixed_rules", "one_of", "options", "overlapped",
    "owner_constants", "pass_seconds", "round_up", "slice_count", "slice_depth", "split_options", "tile_constants",
    "rows_among", "tiling_of", "with_defaults", "within_limits", "words", "gpu_seconds", "composite",
    # Matrix instructions.
    "TF32_ERROR", "Registers", "UniversalMatrix", "matrix_atoms", "mma_layouts",
]  # fmt: skip

NATIVE_INCLUDE = Path(__file__).parent / "include"
"""The folder of `anygemm_backend.h`."""
