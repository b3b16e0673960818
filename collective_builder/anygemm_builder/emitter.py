"""Writes the few lines of C++ that instantiate the headers' templates for one launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from .dtypes import DType
from .epilogue_source import epilogue_source
from .params import Field, Params, Slot, scalar_field, tensor_field
from .problem import Problem, Scalar
from .tiling import MAX_GROUPS, Tiling


def include_directory(package: str = "anygemm_builder") -> Path:
    """The folder that holds a package's `anygemm/*.hpp`."""
    return Path(str(files(package) / "py.typed")).parent / "include"


@dataclass(frozen=True)
class KernelParts:
    """What a mainloop contributes to a kernel. The emitter adds the scheduler and the epilogue."""

    headers: Sequence[str]
    constants: Mapping[str, int | DType]
    """Members of the C++ `Config`: numbers, flags and types."""
    fields: Sequence[Field]
    mainloop: str
    """A C++ type, which may name `Config`, `Params`, and what `definitions` defines."""
    tiling: Tiling
    items: int
    shared_bytes: int = 0
    """0 for a kernel that keeps everything in private memory."""
    sink: str = "Store<Params, Epilogue>"
    run: int = 1
    """The most adjacent columns of a span that one aligned access should move."""
    simd: bool = False
    max_groups: int = MAX_GROUPS
    definitions: str = ""


@dataclass(frozen=True)
class Launch:
    purpose: str
    source: str
    groups: int
    items: int
    cluster: int
    shared_bytes: int
    params: bytes
    slots: tuple[Slot, ...]


def _member(name: str, value: int | DType) -> str:
    if isinstance(value, DType):
        return f"  using {name} = {value.cpp};"
    return f"  static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"


def emit(purpose: str, problem: Problem, parts: KernelParts) -> Launch:
    def run_of(dtype: DType) -> int:
        return max(1, min(parts.run, 16 // dtype.size))

    inputs = [
        scalar_field(f"in{i}", each) if isinstance(each, Scalar) else tensor_field(f"in{i}", each, run_of(each.dtype))
        for i, each in enumerate(problem.inputs)
    ]
    outputs = [tensor_field(f"out{i}", each, run_of(each.dtype)) for i, each in enumerate(problem.outputs)]
    params = Params([parts.tiling.field(), *parts.fields, *inputs, *outputs])
    constants = {
        **parts.constants,
        **parts.tiling.constants(),
        "kItems": parts.items,
        "kSharedBytes": parts.shared_bytes,
    }
    constants.setdefault("kGroupsPerUnit", 1)
    sections = [
        f"#define AG_SIMD {int(parts.simd)}\n#define AG_SHARES_MEMORY {int(parts.shared_bytes > 0)}",
        "\n".join(f"#include <anygemm/{header}>" for header in (*parts.headers, "math.hpp", "entry.hpp")),
        "using namespace anygemm;",
        "\n".join(["struct Config {", *(_member(name, value) for name, value in constants.items()), "};"]),
        params.declaration(),
        epilogue_source(problem.epilogue, problem.inputs),
        parts.definitions,
        f"using Mainloop = {parts.mainloop};\n"
        f"using Kernel = GemmKernel<Config, TiledScheduler<Config>, Mainloop, {parts.sink}>;",
        "AG_ENTRY_POINT(Kernel, Params, Config)\n",
    ]
    cluster = parts.tiling.cluster[0] * parts.tiling.cluster[1]
    groups = min(parts.tiling.tiles, parts.max_groups // cluster * cluster)
    source = "\n\n".join(filter(None, sections))
    return Launch(purpose, source, groups, parts.items, cluster, parts.shared_bytes, params.data, params.slots)
