"""The launches of a nearest-neighbour search."""

from dataclasses import replace
from typing import Any, cast

from anygemm_builder.codegen.schedule import Launch
from anygemm_builder.codegen.teams import team_pass
from anygemm_builder.model.dtypes import I32, I64, DType
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.operations.lowering import Lowering
from anygemm_builder.operations.reductions import walked
from anygemm_builder.problem.fields import Field, Slot, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.problem import Copy
from anygemm_builder.problem.workspace import Workspace

from .problem import METRICS, NearestProblem
from .shortlists import Shortlists, entry_bytes

_SAMPLES = 32
"""The centre of y is the median of so many rows. That lies close enough to the median of them all."""
_WIDEST_SPAN, _WIDEST_TILE = 16, 2**14
_LIST_BYTES = 2**26
"""Past this, y is cut into no more patches than it takes to keep every compute unit busy."""


class _Search:
    """Adds the launches of one search, stage by stage."""

    def __init__(self, problem: NearestProblem, lowering: Lowering) -> None:
        self.problem, self.lowering = problem, lowering
        self.metric = f"nearest::Metric::{METRICS[problem.metric]}"

    def job(self, purpose: str, job: str, shape: tuple[int, int], tensors: dict[str, Matrix], **more: Any) -> Launch:
        accumulator, target = self.problem.accumulator, self.lowering.target
        return team_pass(purpose, "passes/nearest.hpp", f"nearest::{job}", shape, accumulator, tensors, target, **more)

    def entries(self, name: str, offset: int) -> Field:
        return Field(name, f"Entry<{self.problem.accumulator.cpp}>*", words(0), slots=(Slot(WORKSPACE, offset),))

    def weigh(self) -> Matrix:
        """Derives what depends on y alone, which happens only once if y is constant. Returns each row's term."""
        problem, lowering, y = self.problem, self.lowering, self.problem.y
        is_constant, room = problem.constant_side is not None, problem.room_for(1, lowering.workspace)
        launches = lowering.setup if is_constant else lowering.launches
        centring = {}
        if problem.centred:
            samples, centre = _dense(1, min(_SAMPLES, y.rows), I32, room), _dense(1, y.cols, problem.accumulator, room)
            tensors, centring = {"y": y, "samples": samples}, {"centre": centre, "centred": problem.b.matrix}
            launches += [
                self.job("pick valid rows of y", "PickSample", (samples.cols, y.cols), tensors, whole_groups=True),
                self.job(
                    "find their centre", f"FindCentre<{_SAMPLES}>", (y.cols, _SAMPLES), tensors | {"centre": centre}
                ),
            ]
        # A walk may take an empty tile past the last. A constant y must do for the tiles of any other call too.
        width = max(lowering.config.tile[1], _WIDEST_TILE * is_constant)
        terms = _dense(1, y.rows + 2 * width + _WIDEST_SPAN, problem.accumulator, room)
        weigh = f"Weigh<{self.metric}, {str(problem.centred).lower()}>"
        launches.append(
            self.job("take the norms of y", weigh, (terms.cols, y.cols), {"y": y, "terms": terms} | centring)
        )
        return terms

    def score(self, terms: Matrix) -> tuple[int, int]:
        """Adds the product. Returns where its lists are, and how many each row has."""
        lowering, k = self.lowering, self.problem.neighbours
        padded = replace(cast(Matrix, self.problem.inputs[0]), argument=terms.argument, offset=terms.offset)
        problem = lowering.repack(replace(self.problem, inputs=(padded,)))
        parts = lowering.parts(problem)
        if k == 1:
            walking = walked(problem, parts, lowering.target)
            states = problem.room_for_states(problem.sink.reductions[0], walking, lowering.workspace)
            lowering.add_main(replace(problem, outputs=(states.partials,)), replace(parts, tiling=walking))
            return states.partials.offset, states.number

        # Each patch fills lists of its own, which takes time and memory.
        fitting = _LIST_BYTES // (problem.m * k * entry_bytes(problem.accumulator))
        most = max(1, min(max(fitting, parts.tiling.cut.turns), problem.n // (4 * k)))
        tiles_a_walk = k * (1 if parts.simd else max(1, 1024 // problem.k))
        walking = replace(walked(problem, parts, lowering.target, tiles_a_walk, most), jumps=True)
        # On a GPU each work-group has pools in the workspace, so there are no more of them than run at once.
        parts = replace(parts, tiling=walking, max_groups=parts.max_groups if parts.simd else walking.slots)
        lists = Shortlists.of(problem.outputs[0], parts, lowering.workspace)
        lowering.add_main(replace(problem, outputs=(lists,)), parts)
        return self.merge(lists, is_sorted=parts.simd), 1

    def merge(self, lists: Shortlists, is_sorted: bool) -> int:
        """Makes one sorted list for each row, and returns where that is."""
        count, source, destination = lists.count, lists.offset, lists.spare
        while count > 1 or not is_sorted:
            fan_in = 1 if not is_sorted else 4 if count <= 4 or self.lowering.target.vector_bytes else 17
            purpose, job = (f"merge {count} lists", f"MergeLists<{fan_in}>") if is_sorted else ("sort", "SortLists")
            extents = Field("extents", "nearest::ListExtents", words(count, lists.rows, lists.cols))
            fields = [self.entries("source", source), self.entries("destination", destination), extents]
            shape = count * lists.rows * lists.cols, 1
            self.lowering.launches.append(self.job(purpose, job, shape, {"y": self.problem.y}, fields=fields))
            count, source, destination, is_sorted = ceil_div(count, fan_in), destination, source, True
        return source

    def finish(self, lists: int, count: int) -> None:
        """Measures the distance to each winner afresh, and writes the results in order."""
        problem, lowering, x, k = self.problem, self.lowering, self.problem.a.matrix, self.problem.neighbours
        (indices, distances), measured = problem.results, list(problem.results)
        if k > 1 or problem.aliased:
            types = I64, problem.accumulator if k > 1 else distances.dtype
            measured = [_dense(x.rows * k, 1, dtype, lowering.workspace) for dtype in types]
        tensors = {"x": x, "y": problem.y, "indices": measured[0], "distances": measured[1]}
        fields = [self.entries("lists", lists), Field("extents", "nearest::ListExtents", words(count, x.rows, k))]
        job = f"Measure<{self.metric}, {str(k > 1).lower()}>"
        lowering.launches.append(self.job("measure the winners", job, (x.rows * k, x.cols), tensors, fields=fields))
        if k > 1:
            found, lengths = (replace(each, rows=x.rows, cols=k, row_stride=k) for each in measured)
            tensors = {"lengths": lengths, "found": found, "indices": indices, "distances": distances}
            lowering.launches.append(self.job("put them in order", f"Rank<{self.metric}>", (x.rows * k, k), tensors))
        elif problem.aliased:
            for temporary, out in zip(measured, problem.results, strict=True):
                lowering.copy(Copy("copy to an output that overlaps an input", temporary, out, (1,)))


def _dense(rows: int, cols: int, dtype: DType, room: Workspace) -> Matrix:
    offset = room.reserve(rows * cols * dtype.size)
    return Matrix(room.argument, dtype, rows, cols, cols if rows > 1 else 0, 1, (0,), offset=offset)


def lower_nearest(problem: NearestProblem, lowering: Lowering) -> None:
    search = _Search(problem, lowering)
    search.finish(*search.score(search.weigh()))
