"""The two forms of a grouped product, and the tilings that their schedulers take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import ConfigError
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field, Slot, composite, words
from anygemm_builder.problem.matrix import TABLES, Matrix
from anygemm_builder.problem.problem import Copy, Layout, Problem
from anygemm_builder.problem.tiling import Cut, Tiling, divisor
from anygemm_builder.problem.workspace import Workspace

from .matrices import Placement, Scattered, Writing

ATOMIC, ORDERED = "atomic", "ordered"
Integers = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True, kw_only=True)
class GroupedProblem(Problem):
    """Its batch is the groups, and `m`, `n` and `k` are a typical one's, never 0. Its outputs are `Scattered`."""

    deterministic: bool = False
    tangled: bool = False
    """Whether the groups' outputs overlap without being the same array."""

    headers = ("grouped/schedulers.hpp", "grouped/scatter.hpp")

    @property
    def n(self) -> int:
        return max(1, self.b.rows)

    @property
    def k(self) -> int:
        return max(1, self.a.cols)

    @property
    def destinations(self) -> list[Matrix]:
        return [cast(Scattered, each).destination for each in self.outputs]

    @property
    def placement(self) -> Placement:
        return cast(Scattered, self.outputs[0]).placement

    @property
    def accumulates(self) -> bool:
        return self.placement.writing is Writing.ATOMIC_ADD

    @property
    def keeps_outputs(self) -> bool:
        return self.placement.writing is not Writing.FILL

    def _traits(self) -> str:
        place = self.placement
        traits = {
            "gather": place.picks,
            "scatter": place.rows,
            "columns": place.cols,
            "accumulate": self.accumulates,
            "deterministic": self.accumulates and self.deterministic,
        }
        return "".join(f" {name}" for name, holds in traits.items() if holds)

    def constrain(self, request: Config, target: Target) -> Config:
        request = request.fixed("in a grouped product", swap=False, split_k=1)
        if not self.accumulates:
            return request.fixed("without accumulate=True", accumulation=None)
        if obstacle := self._atomic_obstacle(target):
            return request.fixed(obstacle, accumulation=ORDERED)
        if request.accumulation not in (None, ATOMIC, ORDERED):
            raise ConfigError(f"a config's accumulation is {ATOMIC!r} or {ORDERED!r}, not {request.accumulation!r}")
        # A CPU takes longer over one atomic add than over a whole vector of plain ones.
        usual = ORDERED if target.kind == "cpu" and not self.tangled else ATOMIC
        return request.completed(accumulation=request.accumulation or usual)

    def _atomic_obstacle(self, target: Target) -> str | None:
        if self.deterministic:
            return "with deterministic=True"
        if self.aliased:
            return "where out overlaps an input"
        lacking = [each.dtype for each in self.outputs if each.dtype.name not in target.atomic_adds]
        return f"as {target.name} cannot add {lacking[0]} atomically," if lacking else None

    def _expected_clusters(self, cut: Cut) -> int:
        down, across = (
            self.pieces(i, extent, cut.tile[i] * cut.cluster[i]) for i, extent in enumerate((self.m, self.n))
        )
        return math.ceil(self.count * down * across)

    def __str__(self) -> str:
        return f"{self.kind}, typically {super().__str__()}"


@dataclass(frozen=True)
class RaggedTiling(Tiling):
    number: int
    """Of clusters. It may be an estimate, as any number of work-groups gets through them all."""

    @property
    def clusters(self) -> int:
        return self.number


@dataclass(frozen=True, kw_only=True)
class Stacked(GroupedProblem):
    """The groups are runs of the rows of one `a`, and only the device knows where each ends."""

    ends: Matrix
    first_row: int = 0
    end_row: int
    """One launch computes the rows from the first to this."""
    with_vacant: bool
    """Whether the rows after the last group are written too."""

    ragged = (True, False)

    @property
    def kind(self) -> str:
        return "stacked groups" + self._traits()

    @property
    def count(self) -> int:
        return max(1, min(self.batch[0], self.a.rows))

    @property
    def m(self) -> int:
        return max(1, self.a.rows // self.count)

    @property
    def empty(self) -> bool:
        return not (self.a.rows and self.b.rows)

    def constrain(self, request: Config, target: Target) -> Config:
        request = super().constrain(request, target)
        return request.completed(repack=(False, False)) if self.empty or not self.a.cols else request

    def repacked(self, layouts: Sequence[Layout | None], workspace: Workspace) -> tuple[Problem, list[Copy]]:
        """A copy of `a` is stored by rows, as only then is every group's start aligned."""
        a, b = layouts
        return super().repacked([a and (a[0], True), b], workspace)

    def tiling(self, cut: Cut) -> Tiling:
        return StackedTiling((self.m, self.n, self.k), self.batch, cut, self._expected_clusters(cut), self)


@dataclass(frozen=True)
class StackedTiling(RaggedTiling):
    problem: Stacked

    scheduler = "StackedScheduler"
    persistent = True

    def field(self) -> Field:
        problem, cut = self.problem, self.cut
        sizes = (problem.batch[0], problem.first_row, problem.end_row, problem.b.rows, problem.a.cols)
        tail = words(*sizes, *cut.tile[:2], self.grid[1], min(cut.band, 64), problem.with_vacant)
        return composite(
            "stacking", "Stacking", [problem.ends.field("")], tail=tail + divisor(cut.tile[0] * cut.cluster[0])
        )

    def constants(self) -> dict[str, int | DType]:
        rows, height = self.problem.end_row, self.cut.tile[0] * self.cut.cluster[0]
        wide = max(rows + height, (rows // height + 64) * self.grid[1]) >= 2**31
        return super().constants() | {"kWideTileIndex": wide, "Offset": self.problem.ends.dtype}


@dataclass(frozen=True, kw_only=True)
class Listing(GroupedProblem):
    """Each group has its own arrays, of sizes that the host knows. Its matrices are `Listed`.

    Its batch is as many typical products as do the work of the real ones.
    """

    sizes: Integers = field(compare=False, repr=False)
    """M, N and K, with a column for each group."""
    tiles: tuple[int, int] | None = None
    """For one launch: where its list of tiles is among the schedule's tables, and how many there are."""

    ragged = (True, True)

    @property
    def kind(self) -> str:
        return "listed groups" + self._traits()

    @property
    def empty(self) -> bool:
        return not (self.sizes[0] * self.sizes[1]).any()

    def constrain(self, request: Config, target: Target) -> Config:
        return super().constrain(request, target).fixed("for lists", repack=(False, False), cluster=(1, 1))

    def tiling(self, cut: Cut) -> Tiling:
        offset, count = self.tiles or (0, self._expected_clusters(cut))
        return ListedTiling((self.m, self.n, self.k), self.batch, cut, count, offset, listed=count)


@dataclass(frozen=True)
class ListedTiling(RaggedTiling):
    offset: int
    listed: int
    """How many tiles the table holds, whatever the `number` of work-groups is made to be."""

    scheduler = "ListedScheduler"

    def field(self) -> Field:
        return Field("listing", "Listing", words(0, self.listed), slots=(Slot(TABLES, self.offset),))
