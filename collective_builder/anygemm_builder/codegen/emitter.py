"""Writes the few lines of C++ that instantiate the headers' templates for one launch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import cast

from anygemm_builder.epilogue.source import InputKind, epilogue_headers, epilogue_source
from anygemm_builder.epilogue.tracing import PARAMETER_BYTES, too_many_arrays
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
    """The work-items in a work-group."""
    shared_bytes: int = 0
    """The work-group memory. It is 0 for a kernel that keeps everything in private memory."""
    sink: str | None = None
    """A C++ type to use in place of the portable form of the problem's sink."""
    run: int = 1
    """The most adjacent columns of a span that one aligned access should move."""
    store_run: int = 0
    """Replaces `run` for the first `regrouped` outputs, if the sink regroups those before it writes them."""
    simd: bool = False
    """Whether a `Vec` is one SIMD register, as on a CPU."""
    max_groups: int = MAX_GROUPS
    definitions: str = ""
    """C++ that goes before the mainloop's type, such as the wrapper of an instruction."""
    regrouped: int = 1
    """How many of the first outputs `store_run` applies to."""

    @property
    def groups(self) -> int:
        """How many work-groups are launched."""
        cluster = math.prod(self.tiling.cut.cluster)
        return min(self.tiling.groups, self.max_groups // cluster * cluster)

    @property
    def groups_per_unit(self) -> int:
        """How many work-groups a compute unit runs at once."""
        return cast(int, self.constants.get("kGroupsPerUnit", 1))


def _member(name: str, value: int | DType) -> str:
    if isinstance(value, DType):
        return f"  using {name} = {value.cpp};"
    return f"  static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"


def _epilogue_fields(problem: Problem, parts: KernelParts) -> list[Field]:
    def widest(matrix: Matrix, is_regrouped: bool = False) -> int:
        run = parts.store_run if parts.store_run and is_regrouped else parts.run
        return max(1, min(run, 16 // matrix.dtype.size))

    found = []
    for index, each in enumerate(problem.inputs):
        name = f"in{index}"
        found.append(each.field(name) if isinstance(each, Scalar) else each.field(name, widest(each)))
    first_reduced = len(problem.outputs) - len(problem.sink.reductions)
    for index, output in enumerate(problem.outputs):
        name = f"out{index}"
        if index < first_reduced:
            found.append(problem.sink.output_field(name, output, widest(output, index < parts.regrouped)))
        else:
            found.append(problem.sink.reductions[index - first_reduced].field(name, output))
    return found


def _kind(given: Matrix | Scalar) -> InputKind:
    if isinstance(given, Scalar):
        return InputKind(given.dtype, True, False, False)
    return InputKind(given.dtype, False, given.col_stride != 0 or given.cols == 1, bool(given.row_stride))


def _epilogue(problem: Problem) -> str:
    paired = problem.accumulator if problem.is_paired else None
    return epilogue_source(problem.epilogue, tuple(map(_kind, problem.inputs)), paired)


def emit(purpose: str, problem: Problem | None, parts: KernelParts) -> Launch:
    """Writes one launch. A helper pass may have no problem: it then has no epilogue, and does its own writing."""
    params = Params([parts.tiling.field(), *parts.fields, *(_epilogue_fields(problem, parts) if problem else ())])
    if problem and len(params.data) > PARAMETER_BYTES:
        raise too_many_arrays(len(problem.inputs), len(problem.outputs))
    headers = ("entry.hpp", *parts.headers, parts.tiling.header, *(problem.headers if problem else ()), "math.hpp")
    headers += epilogue_headers(problem.epilogue) if problem else ()
    sink = parts.sink or (problem.sink.cpp_type if problem else "NoSink")
    scheduler = f"{parts.tiling.scheduler}<Config>"
    if problem and problem.repeats_tiles:
        scheduler, sink = f"Twice<{scheduler}>", parts.sink or f"PairedSink<Config, Params, Epilogue, {sink}>"
    constants = {
        **parts.constants,
        **parts.tiling.constants(),
        "kItems": parts.items,
        "kSharedBytes": parts.shared_bytes,
        "kGroupsPerUnit": parts.groups_per_unit,
    }
    switches = {
        "AG_SIMD": parts.simd,
        "AG_SHARES_MEMORY": parts.shared_bytes > 0,
        "AG_ATOMICS": problem is not None and problem.sink.atomic,
    }
    sections = [
        "\n".join(f"#define {name} {int(value)}" for name, value in switches.items()),
        "\n".join(f"#include <anygemm/{header}>" for header in dict.fromkeys(headers) if header),
        "using namespace anygemm;",
        "\n".join(["struct Config {", *(_member(name, value) for name, value in constants.items()), "};"]),
        params.declaration(),
        _epilogue(problem) if problem else "",
        parts.definitions,
        f"using Mainloop = {parts.mainloop};\nusing Kernel = GemmKernel<Config, {scheduler}, Mainloop, {sink}>;",
        "AG_ENTRY_POINT(Kernel, Params, Config)\n",
    ]
    cluster = math.prod(parts.tiling.cut.cluster)
    source = "\n\n".join(filter(None, sections))
    grid = parts.groups, parts.items, cluster, parts.shared_bytes
    return Launch(purpose, source, *grid, params.data, params.slots, params.rows_at)
