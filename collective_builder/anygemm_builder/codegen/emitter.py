"""Writes the few lines of C++ that instantiate the headers' templates for one launch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from anygemm_builder.epilogue.source import InputKind, epilogue_source
from anygemm_builder.model.dtypes import DType
from anygemm_builder.problem.fields import Field
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Problem, Scalar
from anygemm_builder.problem.tiling import MAX_GROUPS, Tiling

from .parameters import Params
from .schedule import Launch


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
    sink: str | None = None
    """In place of the problem's own."""
    run: int = 1
    """The most adjacent columns of a span that one aligned access should move."""
    store_run: int = 0
    """The same for the first output, if the sink regroups it."""
    simd: bool = False
    max_groups: int = MAX_GROUPS
    definitions: str = ""


def _member(name: str, value: int | DType) -> str:
    if isinstance(value, DType):
        return f"  using {name} = {value.cpp};"
    return f"  static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"


def _epilogue_fields(problem: Problem, parts: KernelParts) -> list[Field]:
    def tensor(name: str, matrix: Matrix) -> Field:
        run = parts.store_run if parts.store_run and name == "out0" else parts.run
        return matrix.field(name, max(1, min(run, 16 // matrix.dtype.size)))

    inputs = (
        each.field(f"in{i}") if isinstance(each, Scalar) else tensor(f"in{i}", each)
        for i, each in enumerate(problem.inputs)
    )
    return [*inputs, *(tensor(f"out{i}", each) for i, each in enumerate(problem.outputs))]


def _kind(given: Matrix | Scalar) -> InputKind:
    if isinstance(given, Scalar):
        return InputKind(given.dtype, True, False, False)
    return InputKind(given.dtype, False, given.col_stride != 0 or given.cols == 1, bool(given.row_stride))


def emit(purpose: str, problem: Problem | None, parts: KernelParts) -> Launch:
    """A pass without a problem has no epilogue, and does its own writing."""
    params = Params([parts.tiling.field(), *parts.fields, *(_epilogue_fields(problem, parts) if problem else ())])
    headers = ("entry.hpp", *parts.headers, *(problem.headers if problem else ()), "math.hpp")
    sink = parts.sink or (problem.sink if problem else "NoSink")
    constants = {
        **parts.constants,
        **parts.tiling.constants(),
        "kItems": parts.items,
        "kSharedBytes": parts.shared_bytes,
    }
    constants.setdefault("kGroupsPerUnit", 1)
    switches = {
        "AG_SIMD": parts.simd,
        "AG_SHARES_MEMORY": parts.shared_bytes > 0,
        "AG_ATOMICS": problem is not None and any(each.atomic for each in problem.outputs),
    }
    sections = [
        "\n".join(f"#define {name} {int(value)}" for name, value in switches.items()),
        "\n".join(f"#include <anygemm/{header}>" for header in headers),
        "using namespace anygemm;",
        "\n".join(["struct Config {", *(_member(name, value) for name, value in constants.items()), "};"]),
        params.declaration(),
        epilogue_source(problem.epilogue, [_kind(each) for each in problem.inputs]) if problem else "",
        parts.definitions,
        f"using Mainloop = {parts.mainloop};\n"
        f"using Kernel = GemmKernel<Config, {parts.tiling.scheduler}<Config>, Mainloop, {sink}>;",
        "AG_ENTRY_POINT(Kernel, Params, Config)\n",
    ]
    cluster = math.prod(parts.tiling.cut.cluster)
    groups = min(parts.tiling.groups, parts.max_groups // cluster * cluster)
    source = "\n\n".join(filter(None, sections))
    return Launch(purpose, source, groups, parts.items, cluster, parts.shared_bytes, params.data, params.slots)
