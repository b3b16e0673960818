"""The launches around a sink that reduces: how its kernel walks, where partial results go, and how they are merged."""

import math
from collections.abc import Iterator
from dataclasses import replace

from anygemm_builder.codegen.emitter import KernelParts, emit
from anygemm_builder.codegen.passes import group_size
from anygemm_builder.codegen.schedule import Launch
from anygemm_builder.model.dtypes import U32
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field, words
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.reductions import COLUMNS, Reduction, States
from anygemm_builder.problem.tiling import Cut
from anygemm_builder.problem.walking import Walking
from anygemm_builder.problem.workspace import Workspace

_STATE_BYTES = 2**23
"""The most memory that partial results may take for the sake of the cache."""
_FAN_IN = 64
"""The most partial results that one work-item of a GPU merges."""


def walked(
    problem: Problem, parts: KernelParts, target: Target, overhead: float = 0.3, most_across: int = 2**16
) -> Walking:
    """The kernel's tiling, with its tiles gathered into patches. Starting a walk costs as much as `overhead` tiles."""
    units = target.compute_units
    resident = max(2, parts.groups_per_unit) if problem.k else 8  # with nothing to multiply, groups wait for memory
    slots = units if target.kind == "cpu" else min(parts.max_groups, resident * units)
    # A wave reads its rows of A again at every step, so it must not have more of them than the cache holds.
    row_bytes, room, cut = problem.k * problem.a.dtype.size, target.cache_bytes // 4, parts.tiling.cut
    is_crowded = target.kind != "cpu" and problem.m * row_bytes > room
    crowding = ceil_div(slots * cut.turns * cut.tile[0] * row_bytes, room) if is_crowded else 1
    crowding = min(crowding, _STATE_BYTES // max(1, problem.count * problem.m * problem.sink.owner_bytes))
    walks_down = any(each.kept == COLUMNS for each in problem.sink.reductions)
    across = range(max(1, min(crowding, math.isqrt(slots), most_across)), most_across + 1)
    return Walking.over(parts.tiling, slots, overhead, across, walks_down)


def combine_passes(
    problem: Problem, reduction: Reduction, states: States | None, workspace: Workspace, target: Target
) -> Iterator[Launch]:
    """Merges a reduction's partial results, if it has any, and writes it to its destination."""
    simd = target.vector_bytes > 0
    items = 1 if simd else group_size(128, target)
    elements = 1024 if simd else items  # in a tile
    partials, count, spacing = states or (replace(reduction.stand_in(), dtype=U32), 0, 0)
    while True:
        last = problem.combining(reduction, count, elements, workspace)
        if last.empty:
            return
        slices = 1 if simd or problem.is_ragged else max(1, ceil_div(count, _FAN_IN))
        depth, cols = max(1, ceil_div(count, slices)), min(last.n, elements)
        parts = KernelParts(
            headers=["passes/combine.hpp"],
            constants={},
            fields=[
                replace(partials, slice_stride=0).field("partials", 0),
                Field("spacing", "i64", words(spacing)),
                Field("is_last", "i64", words(slices == 1)),
            ],
            mainloop=f"CombineMainloop<Config, {reduction.cpp_rule}>",
            tiling=last.tiling(Cut((elements // cols, cols, depth), slices)),
            items=items,
            simd=simd,
            max_groups=16 * target.compute_units,
        )
        yield emit(f"merge {count} partial results of a {reduction.rule}", last, parts)
        if slices == 1:
            return
        count, spacing = ceil_div(count, depth), spacing * depth
