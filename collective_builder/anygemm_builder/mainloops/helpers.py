"""Steps that mainloops share as they list, score and compose their kernels."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import Cut, Tiling, slice_count

from .contract import Choice

T = TypeVar("T")
_SHORT_EPILOGUE = 8

GPU_LAUNCH_SECONDS = 4.9e-6
"""The time of an empty kernel with cold caches. Every GPU mainloop's estimate includes it, so that they compare."""


def options(requested: T | None, defaults: Iterable[T]) -> Iterable[T]:
    """The values to try for one field: the caller's, or else the mainloop's own."""
    return defaults if requested is None else [requested]


def with_defaults(request: Config, defaults: Mapping[str, Any]) -> Config:
    """The request, with these values in the fields that it leaves open."""
    return request.completed(**{name: value for name, value in defaults.items() if getattr(request, name) is None})


def split_options(request: Config, k: int, slab: int, tiles: int, slots: int, least_slabs: int = 4) -> list[int]:
    """Split-K counts worth scoring: 1, and those that give idle work-groups something to do.

    `slots` work-groups can run at once. The counts fill half of those, all of them, or two waves of them.
    """
    if request.split_k:
        return [request.split_k]
    most = max(1, ceil_div(k, slab) // least_slabs)
    wanted = {1}
    if tiles < slots:
        wanted |= {min(most, max(1, filled // (2 * tiles))) for filled in (slots, 2 * slots, 4 * slots)}
    return sorted({slice_count(k, slab, split) for split in wanted})


def overlapped(first: float, second: float) -> float:
    """The time of two things that run side by side, but get in each other's way a little."""
    return max(first, second) + 0.25 * min(first, second)


def gpu_seconds(cycles: float, problem: Problem, tiling: Tiling, target: Target) -> float:
    """The time of a kernel whose compute units take so many cycles, while memory serves its operands and results."""
    memory = problem.read_bytes + problem.count * problem.m * problem.n * problem.element_bytes * tiling.slices
    return GPU_LAUNCH_SECONDS + overlapped(cycles / target.clock_hz, memory / (0.65 * target.bandwidth))


def keeps_more_state(problem: Problem) -> bool:
    """Whether a kernel's scheduler, operands, sink or epilogue need more registers than a plain product's."""
    return not problem.is_plain or problem.count > 1 or problem.epilogue_work > _SHORT_EPILOGUE


def tiling_of(config: Choice, problem: Problem, band: int = 1, turns: int = 1) -> Tiling:
    """How the problem's own scheduler cuts it for this config."""
    rows, cols, slab = config.tile
    if problem.b.abreast:  # the scheduler counts the columns of one product
        problem, cols = replace(problem, b=replace(problem.b, abreast=False)), cols // 2
    return problem.tiling(Cut((rows, cols, slab), config.split_k, config.cluster, band, turns))


def tile_constants(config: Choice, problem: Problem) -> dict[str, int | DType]:
    """The members that every mainloop's C++ `Config` has."""
    names = ("kTileM", "kTileN", "kTileK", "kBlockM", "kBlockN")
    return {"Accumulator": problem.accumulator} | dict(zip(names, (*config.tile, *config.block), strict=True))


def owner_constants(problem: Problem, owners: int, width: int) -> dict[str, int | DType]:
    """Tells a sink that reduces rows how many work-items share a row. They come in sets that take `width` columns."""
    return {"kOwners": owners, "kOwnedWidth": width} if problem.sink.reduces_rows else {}


def composed(template: str, *parts: str) -> str:
    """A mainloop's C++ type, with a line for each of its parts."""
    return ",\n    ".join((f"{template}<Config", *parts)) + ">"
