"""How the `sm90` mainloop shares a problem's tiles between its blocks, and between a block's warp groups."""

import math

from anygemm import Target
from anygemm.plugin import Choice, Problem, Refusal, StreamTiling, Tiling, TriangleTiling, ceil_div, tiling_of

from .atoms import WARP_MMA
from .tensor_cores import rolls_epilogue

COOPERATIVE, PINGPONG = "cooperative", "pingpong"
STREAM_K, TRIANGLE = "stream_k", "triangle"
"""Both are cooperative within a block. A triangle of more than one wave is shared out as by stream-K."""
SCHEDULES = (COOPERATIVE, PINGPONG, STREAM_K, TRIANGLE)


def can_stream(problem: Problem) -> bool:
    """Whether its tiles are all known, and can be taken in any order."""
    return not (problem.is_ragged or problem.ragged_k or problem.sink.reduces_rows or problem.repeats_tiles)


def can_mirror(problem: Problem) -> bool:
    """Whether half of the result can be mirrored. The epilogue must be short, as each column gets a copy of it."""
    return problem.symmetric and not rolls_epilogue(problem)


def squares_up(rows: int, cols: int) -> bool:
    """Whether a few clusters of this size, in one row or column, make a square."""
    return rows >= 64 and (rows % cols == 0 or cols % rows == 0)


def suits_schedule(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.schedule == TRIANGLE:
        if not can_mirror(problem):
            return Refusal("a triangle needs a matrix times its own transpose, one output and a short epilogue")
        if not squares_up(config.tile[0] * config.cluster[0], config.tile[1] * config.cluster[1]):
            return Refusal("a triangle needs tiles of 64 rows or more, with one side a multiple of the other")
    if config.schedule == STREAM_K:
        if not can_stream(problem):
            return Refusal("stream_k takes neither groups, nor reductions, nor a Pair that is multiplied in turn")
        if config.split_k > 1 or config.atom == WARP_MMA.name:
            return Refusal(f"stream_k goes with neither split_k nor the {WARP_MMA.name} atom")
    return None


def cluster_slots(size: int, target: Target) -> int:
    """How many clusters of `size` blocks run at once.

    A cluster must lie within one group of 16 to 18 multiprocessors, so clusters of four leave some of those idle.
    """
    return max(1, (target.compute_units if size <= 2 else target.compute_units * 10 // 11) // size)


def tiling_for(config: Choice, problem: Problem, target: Target, sum_bytes: int) -> Tiling:
    """The scheduler that the config's schedule names. `sum_bytes` is the size of one sum in the atom's registers."""
    tiling = tiling_of(config, problem, _band(config, target), turns=1 + (config.schedule == PINGPONG))
    if config.schedule == TRIANGLE:
        tiling = TriangleTiling(tiling.shape, tiling.batch, tiling.cut)
    slots = cluster_slots(math.prod(config.cluster), target)
    is_uneven = config.schedule == TRIANGLE and tiling.slices == 1 and tiling.clusters > slots
    if (config.schedule == STREAM_K or is_uneven) and StreamTiling.can_count(tiling, slots):
        flags = 128 * 4 * config.tile[0] // config.block[0]  # one for each warp; see `cuda/relay.hpp`
        return StreamTiling.over(tiling, slots, config.tile[0] * config.tile[1] * sum_bytes + flags)
    return tiling


def _band(config: Choice, target: Target) -> int:
    """The height of a band. It makes each wave of tiles about square, which needs the least of A and B at once."""
    return max(1, round(math.sqrt(target.compute_units * config.tile[1] / config.tile[0]) / config.cluster[0]))


def most_groups(tiling: Tiling, problem: Problem, target: Target) -> int:
    """The fewest blocks that finish in as few waves as all would. More would only draw power, and idle in the last."""
    size = math.prod(tiling.cut.cluster)
    if type(tiling) is not Tiling or problem.sink.reduces_rows:  # other schedulers' tiles differ in cost
        return cluster_slots(size, target) * size
    waves = ceil_div(tiling.clusters, cluster_slots(size, target))
    return ceil_div(tiling.clusters, waves) * size
