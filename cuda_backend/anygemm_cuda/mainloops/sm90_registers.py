"""How the warp groups of the `sm90` mainloop share a block's registers."""

from anygemm.plugin import Atom, Choice, Problem, round_up

from .atoms import SPLIT_TF32, WIDE_ATOMS, promotes, sum_bytes
from .quantized import CODES
from .sm90_schedules import PINGPONG, STREAM_K, TRIANGLE
from .tensor_cores import TMA
from .tensor_map import has_turned_windows

LOADER_REGISTERS = 48
"""What a producer's thread needs beside the data that it has in flight."""


def consumer_count(config: Choice) -> int:
    return 2 if config.schedule == PINGPONG else config.tile[0] // config.block[0]


def warp_groups(config: Choice) -> int:
    return config.producers + consumer_count(config)


def expanded_steps(config: Choice) -> int:
    """How many steps of 16 along K a consumer expands from codes at a time. A slab has at least two such parts."""
    return min(config.tile[2] // 32, 2 if config.block[0] > 64 else 8 if config.tile[1] <= 64 else 4)


def needed_registers(config: Choice, atom: Atom, problem: Problem) -> int:
    """An estimate of the registers that one thread of a consumer needs."""
    block = config.block
    partial = block[1] // 2 if promotes(atom) else 0
    if config.loaders[0] == CODES:  # two parts' fragments, and what it takes to make them
        partial = block[0] // 64 * expanded_steps(config) * 8 + 24
    if atom is SPLIT_TF32:  # both parts of a slab of A
        partial += config.tile[2] + 16
    words = sum_bytes(atom, problem) // 4
    if atom in WIDE_ATOMS:  # one step of A, and a few of B
        partial = words * (block[0] // 16 + 4) + 20
    # One activation needs few registers, but whole patches of several arrays need many.
    is_short = problem.epilogue_work <= (28 if problem.sink.reductions else 24)
    lean = is_short and problem.element_bytes <= problem.outputs[0].dtype.size
    epilogue = min(20, problem.epilogue_work) if lean else 40
    epilogue += 16 if problem.sink.row_cycles else 0  # for the addresses of what a search sets aside
    sums, addresses = max(64, block[0]) * block[1] // 128 * words, 36 if problem.is_ragged else 28
    return sums + max(partial, epilogue) + addresses


def register_budget(config: Choice, atom: Atom, problem: Problem) -> tuple[int, int]:
    """The registers for a producer's thread and for a consumer's. One thread of each warp group may have 512 in all."""
    consumers, at_launch = consumer_count(config), min(255, 512 // warp_groups(config) // 8 * 8)
    if consumers == 1:
        return at_launch, at_launch
    total = at_launch * warp_groups(config)
    if config.loaders == (TMA, TMA):
        has_more_state = problem.is_ragged or problem.ragged_k or problem.a.indirect or problem.b.indirect
        producer = 40 if has_more_state or config.schedule in (STREAM_K, TRIANGLE) else 24
        producer = 56 if atom is SPLIT_TF32 else producer  # the producer's idle warps split B
        producer = 56 if has_turned_windows(problem) else producer
    elif config.loaders == (CODES, TMA):
        producer = 56
    else:  # threads that load can use all that the consumers leave
        left = total - consumers * round_up(needed_registers(config, atom, problem) + 8, 8)
        producer = max(88 if config.producers == 1 else 72, min(168, left // config.producers // 8 * 8))
    return producer, min(240, (total - config.producers * producer) // consumers // 8 * 8)
