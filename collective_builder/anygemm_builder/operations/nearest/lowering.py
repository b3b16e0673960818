"""The launches of a nearest-neighbour search."""

from dataclasses import replace
from functools import partial
from typing import cast

from anygemm_builder.codegen.teams import team_pass
from anygemm_builder.model.dtypes import I32, DType
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.operations.lowering import Lowering
from anygemm_builder.problem.fields import Field, words
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Copy
from anygemm_builder.problem.workspace import Workspace

from .problem import METRICS, NearestProblem

_SAMPLES = 32
"""The centre of y is the median of so many rows. That lies close enough to the median of them all."""
_WIDEST_SPAN, _WIDEST_TILE = 16, 2**14


def _slices(problem: NearestProblem, lowering: Lowering) -> int:
    """Into how many parts to cut y, so that few rows of x still fill the device."""
    target, tile = lowering.target, lowering.config.tile
    slots = target.compute_units * (1 if target.kind == "cpu" else 2)
    bands, across = ceil_div(problem.m, tile[0]), ceil_div(problem.n, tile[1])
    counts = range(1, min(across, max(1, 4 * slots // bands)) + 1)
    best = min(counts, key=lambda count: ceil_div(bands * count, slots) * (ceil_div(across, count) + 0.3))
    return ceil_div(across, ceil_div(across, best))


def lower_nearest(problem: NearestProblem, lowering: Lowering) -> None:
    workspace, x, y = lowering.workspace, problem.a.matrix, problem.y
    job = partial(team_pass, header="passes/nearest.hpp", accumulator=problem.accumulator, target=lowering.target)
    metric = f"nearest::Metric::{METRICS[problem.metric]}"

    # What depends on y alone is derived once, if y is constant.
    is_constant, for_y = problem.constant_side is not None, problem.room_for(1, workspace)
    y_launches = lowering.setup if is_constant else lowering.launches

    def line(length: int, dtype: DType, room: Workspace = workspace) -> Matrix:
        return Matrix(room.argument, dtype, 1, length, 0, 1, (0,), offset=room.reserve(length * dtype.size))

    centring = {}
    if problem.centred:
        samples, centre = line(min(_SAMPLES, y.rows), I32, for_y), line(y.cols, problem.accumulator, for_y)
        tensors, centring = {"y": y, "samples": samples}, {"centre": centre, "centred": problem.b.matrix}
        y_launches += [
            job(
                "pick valid rows of y",
                job="nearest::PickSample",
                shape=(samples.cols, y.cols),
                tensors=tensors,
                whole_groups=True,
            ),
            job(
                "find their centre",
                job=f"nearest::FindCentre<{_SAMPLES}>",
                shape=(y.cols, _SAMPLES),
                tensors=tensors | {"centre": centre},
            ),
        ]
    slices, tile_cols = _slices(problem, lowering), lowering.config.tile[1]
    reach = round_up(y.rows, slices * tile_cols)
    if is_constant:  # far enough for the tiles and slices of any other call too
        reach = max(reach, 2 * (y.rows + _WIDEST_TILE))
    terms = line(reach + _WIDEST_SPAN, problem.accumulator, for_y)
    weigh, tensors = f"nearest::Weigh<{metric}, {str(problem.centred).lower()}>", {"y": y, "terms": terms} | centring
    y_launches.append(job("take the norms of y", job=weigh, shape=(terms.cols, y.cols), tensors=tensors))

    padded = replace(cast(Matrix, problem.inputs[0]), argument=terms.argument, offset=terms.offset)
    problem = replace(problem, inputs=(padded,))
    scores, cols = (
        replace(each, offset=line(slices * x.rows, each.dtype).offset, slice_stride=x.rows) for each in problem.outputs
    )
    lowering.multiply(lowering.repack(replace(problem, outputs=(scores, cols), slices=slices)))

    results = problem.results
    indices, distances = (line(x.rows, each.dtype).transposed() if problem.aliased else each for each in results)
    tensors = {"x": x, "y": y, "scores": scores, "cols": cols, "indices": indices, "distances": distances}
    lowering.launches.append(
        job(
            "measure the winners",
            job=f"nearest::Finish<{metric}>",
            shape=(x.rows, x.cols),
            tensors=tensors,
            fields=[Field("slices", "i64", words(slices))],
        )
    )
    if problem.aliased:
        for temporary, out in zip((indices, distances), results, strict=True):
            lowering.copy(Copy("copy to an output that overlaps an input", temporary, out, (1,)))
