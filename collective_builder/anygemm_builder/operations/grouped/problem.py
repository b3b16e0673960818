"""The two forms of a grouped product, as problems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import U32, DType
from anygemm_builder.model.errors import ConfigError
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Slot
from anygemm_builder.problem.matrix import TABLES, WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Layout, Problem
from anygemm_builder.problem.reductions import Reduction, States
from anygemm_builder.problem.tiling import Cut, Tiling
from anygemm_builder.problem.workspace import Workspace

from .tensors import Listed, Scatter
from .tilings import Integers, ListedTiling, Stack, StackedTiling, cut_into_tiles

PADDING = 16
"""A product's rows in the workspace are whole multiples of so many elements, and so of any vector."""
ATOMIC, ORDERED = "atomic", "ordered"


@dataclass(frozen=True, kw_only=True)
class GroupedProblem(Problem):
    """The batch is the groups. `m`, `n` and `k` are those of a typical group, and never 0. The sink is a `Scatter`."""

    deterministic: bool = False
    tangled: bool = False
    """Whether the groups' outputs overlap without being the same array."""

    @property
    def n(self) -> int:
        return max(1, self.b.rows)

    @property
    def k(self) -> int:
        return max(1, self.a.cols)

    @property
    def placement(self) -> Scatter:
        return cast(Scatter, self.sink)

    def constrain(self, request: Config, target: Target) -> Config:
        request = super().constrain(request, target).fixed("in a grouped product", swap=False)
        if not self.sink.atomic:
            return request
        if obstacle := self._atomic_obstacle(target):
            return request.fixed(obstacle, accumulation=ORDERED)
        if request.accumulation not in (None, ATOMIC, ORDERED):
            raise ConfigError(f"a config's accumulation is {ATOMIC!r} or {ORDERED!r}, not {request.accumulation!r}")
        # A CPU takes longer over one atomic add than over a whole vector of plain ones.
        usual = ORDERED if target.kind == "cpu" and not self.tangled else ATOMIC
        return request.completed(accumulation=request.accumulation or usual)

    def _writing_reduction(self, reduction: Reduction, count: int) -> Self:
        """The shared part of both forms' `combining`: the same groups, with one column and a K of `count`."""
        dtype = reduction.result_type
        return replace(
            self,
            a=replace(self.a, matrix=replace(self.a.matrix, cols=count)),
            b=Operand(Matrix(WORKSPACE, dtype, 1, count, 0, 0, ())),
            epilogue=Graph.converting(dtype, reduction.destination.dtype),
            inputs=(),
            outputs=(reduction.destination,),
            sink=Scatter(picks=self.placement.picks),
        )

    def _expected_clusters(self, cut: Cut) -> int:
        down = self.pieces(0, self.m, cut.tile[0] * cut.cluster[0])
        across = self.pieces(1, self.n, cut.tile[1] * cut.cluster[1])
        return math.ceil(self.count * down * across)

    def _traits(self) -> str:
        place = self.placement
        traits = {
            "gather": place.picks,
            "scatter": place.rows,
            "columns": place.cols,
            "accumulate": place.atomic,
            "deterministic": place.atomic and self.deterministic,
        }
        return "".join(f" {name}" for name, holds in traits.items() if holds) + self.fused_traits

    def _atomic_obstacle(self, target: Target) -> str | None:
        if self.deterministic:
            return "with deterministic=True"
        if self.aliased:
            return "where out overlaps an input"
        lacking = [each.dtype for each in self.outputs if each.dtype.name not in target.atomic_adds]
        return f"as {target.name} cannot add {lacking[0]} atomically," if lacking else None

    def __str__(self) -> str:
        return f"{self.kind}, typically {super().__str__()}"


@dataclass(frozen=True, kw_only=True)
class Stacked(GroupedProblem):
    """The groups are runs of the rows of one `a`, and only the device knows where each ends."""

    ends: Matrix
    first_row: int = 0
    end_row: int
    """One launch computes the rows from `first_row` up to this one."""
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
        """Repacks with the copy of `a` stored by rows, because only then is every group's start aligned."""
        a, b = layouts
        return super().repacked([a and (a[0], True), b], workspace)

    def room_for_partial_sums(self, slices: int, workspace: Workspace) -> Matrix:
        products = Matrix(WORKSPACE, self.accumulator, self.a.rows, self.n, self.n, 1, (0,))
        return workspace.matrix(products, self.accumulator, self.batch, True, slices)

    def room_for_states(self, reduction: Reduction, tiling: Tiling, workspace: Workspace) -> States:
        return reduction.room((1,), tiling.grid[1], workspace)

    def combining(self, reduction: Reduction, count: int, height: int, workspace: Workspace) -> Problem:
        return self._writing_reduction(reduction, count)

    def tiling(self, cut: Cut) -> Tiling:
        stack = Stack(self.ends, self.first_row, self.end_row, self.b.rows, self.a.cols, self.with_vacant)
        return StackedTiling((self.m, self.n, self.k), self.batch, cut, self._expected_clusters(cut), stack)


@dataclass(frozen=True, kw_only=True)
class Listing(GroupedProblem):
    """Each group has its own arrays, of sizes that the host knows. Its matrices are `Listed`.

    Its batch is as many typical products as do the work of the real ones.
    """

    sizes: Integers = field(compare=False, repr=False)
    """M, N and K, with a column for each group."""
    tiles: tuple[int, int] | None = None
    """Set for a launch: the offset of its list of tiles among the schedule's tables, and their number."""
    shared_rows: int | None = field(default=None, compare=False, repr=False)
    """The rows of `out`, if all the groups write to one array."""

    ragged = (True, True)

    @property
    def kind(self) -> str:
        return "listed groups" + self._traits()

    @property
    def empty(self) -> bool:
        return not (self.sizes[0] * self.sizes[1]).any()

    def constrain(self, request: Config, target: Target) -> Config:
        return super().constrain(request, target).fixed("for lists", repack=(False, False), cluster=(1, 1))

    def laid_end_to_end(self) -> tuple[Integers, Integers]:
        """Where each group's product starts and the pitch of its rows, in elements, if all share one buffer."""
        m, n, _ = self.sizes
        pitches = -(-n // PADDING) * PADDING
        return np.cumsum(m * pitches) - m * pitches, pitches

    def listed_products(self, dtype: DType, workspace: Workspace) -> Listed:
        """The products as `laid_end_to_end` arranges them. The caller sets the `base` that they count from."""
        (m, n, _), (starts, pitches) = self.sizes, self.laid_end_to_end()
        entries = np.stack([starts * dtype.size, pitches, np.ones_like(m), m, n], 1)
        return Listed(TABLES, dtype, self.m, self.n, PADDING, 1, (PADDING,), offset=workspace.table(entries.tobytes()))

    def room_for_partial_sums(self, slices: int, workspace: Workspace) -> Matrix:
        _, pitches = self.laid_end_to_end()
        elements = int(self.sizes[0] @ pitches) + PADDING  # a vector may start anywhere in the last row
        base = Slot(WORKSPACE, workspace.reserve(slices * elements * self.accumulator.size))
        return replace(self.listed_products(self.accumulator, workspace), base=base, slice_stride=elements)

    def room_for_states(self, reduction: Reduction, tiling: Tiling, workspace: Workspace) -> States:
        """Reserves states for all the groups' rows end to end, once for each tile across the widest group."""
        (m, n, _), size = self.sizes, reduction.state_bytes
        rows, count = int(m.sum()), ceil_div(int(n.max(initial=0)), tiling.cut.tile[1])
        entries = np.stack([(np.cumsum(m) - m) * size, np.full_like(m, size // 4), np.zeros_like(m), m, n], 1)
        base, table = Slot(WORKSPACE, workspace.reserve(count * rows * size)), workspace.table(entries.tobytes())
        partials = Listed(
            TABLES, U32, self.m, self.n, 1, 0, (1,), offset=table, slice_stride=rows * size // 4, base=base
        )
        return States(partials, count, rows)

    def combining(self, reduction: Reduction, count: int, height: int, workspace: Workspace) -> Problem:
        m, n, _ = self.sizes
        sizes = np.stack([m, np.ones_like(m), -(-n // max(1, reduction.tile_cols))])
        problem = replace(self._writing_reduction(reduction, count), sizes=sizes)
        return problem.limited_to(cut_into_tiles(sizes, height, 1), workspace)

    def limited_to(self, tiles: Integers, workspace: Workspace) -> "Listing":
        """The problem of one launch, which computes only these tiles."""
        return replace(self, tiles=(workspace.table(tiles.astype(np.int32).tobytes()), len(tiles)))

    @cached_property
    def _longest_k(self) -> int:
        return int(self.sizes[2].max(initial=0))

    def tiling(self, cut: Cut) -> Tiling:
        offset, count = self.tiles or (0, self._expected_clusters(cut))
        return ListedTiling((self.m, self.n, self.k), self.batch, cut, count, offset, count, self._longest_k)
