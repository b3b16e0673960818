"""How the `sm90` mainloop writes its results: by TMA, through shared memory, or straight from the registers."""

from dataclasses import replace
from itertools import takewhile

from anygemm.plugin import Choice, Matrix, Problem, round_up

from .sm90_registers import consumer_count
from .tensor_cores import TMA, patch_columns, rolls_epilogue
from .tensor_map import unwritable

STAGED, DIRECT = "staged", "direct"
SINKS = {TMA: "sm90::TmaStore<Config, ", STAGED: "sm90::StagedStore<Config, ", DIRECT: "DirectStore<"}
_MOST_STAGED = 3


def staged_outputs(problem: Problem) -> int:
    """How many outputs go through shared memory: the first, and those after it that are laid out like it."""
    first = problem.outputs[0]
    if first.dtype.size > 4:  # wide ones fill whole sectors from the registers
        return 1

    def is_alike(other: Matrix) -> bool:
        return replace(other, argument=first.argument, offset=first.offset) == first and other.offset % 16 == 0

    return 1 + len([*takewhile(is_alike, problem.stored[1:_MOST_STAGED])])


def patch_width(config: Choice, problem: Problem) -> int:
    """The columns of a patch, which go through the epilogue together.

    Each patch has a fixed cost. So where it is harmless to store some columns twice, patches are wide and may overlap.
    """
    cols, out = config.tile[1], problem.outputs[0]
    dividing = patch_columns(cols, problem)
    if config.store != DIRECT and staged_outputs(problem) > 1:  # they share the room that one would have
        return min(dividing, 64 // out.dtype.size)
    if config.store == DIRECT or problem.is_paired or problem.sink.reductions or rolls_epilogue(problem):
        return dividing
    read = [(x.row_stride, x.col_stride) for x in problem.inputs if isinstance(x, Matrix)]
    if problem.keeps_outputs or (out.row_stride, out.col_stride) in read:  # that input may be the output itself
        return dividing
    widest = min(cols, 64 if problem.epilogue_work <= 8 else 32)
    return max(dividing, patch_columns(1 << widest.bit_length() - 1, problem))


def patch_bytes(config: Choice, problem: Problem) -> int:
    """The shared memory for one staging buffer in each consumer warp."""
    if config.store == DIRECT:
        return 0
    patch = 16 * patch_width(config, problem) * problem.outputs[0].dtype.size
    return 4 * consumer_count(config) * staged_outputs(problem) * round_up(patch, 1024)


def turns_store(problem: Problem) -> bool:
    """Whether TMA stores by columns. It does after a swap, when the result's rows are the kernel's columns."""
    return not problem.outputs[0].access


def tma_store_obstacle(problem: Problem) -> str | None:
    if turns_store(problem) and problem.outputs[0].dtype.size > 8:
        return "a column of a patch would be longer than 128 bytes"
    return unwritable(problem.outputs[0].lines(not turns_store(problem)), problem.batch)


def best_store(problem: Problem) -> str:
    """The fastest store that suits both the sink and the layout of the first output."""
    sink, out = problem.sink, problem.outputs[0]
    if not sink.refuses_store(TMA) and not tma_store_obstacle(problem):
        return TMA
    return STAGED if out.access and not sink.refuses_store(STAGED) else DIRECT
