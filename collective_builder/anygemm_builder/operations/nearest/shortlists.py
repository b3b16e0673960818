"""The memory of the sink that keeps each row's k best candidates; see `sinks/shortlists.hpp`."""

from dataclasses import dataclass, replace
from typing import cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.problem.fields import Field, Slot, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.sinks import Sink
from anygemm_builder.problem.walking import Walking
from anygemm_builder.problem.workspace import Workspace


def entry_bytes(accumulator: DType) -> int:
    """The size of a score and its column."""
    return 2 * accumulator.size


def shortlist_sink(accumulator: DType, k: int) -> Sink:
    return Sink(
        cpp_type="KeepShortlists<Config, Params, Epilogue>",
        header="sinks/shortlists.hpp",
        reduces_rows=True,
        owner_bytes=entry_bytes(accumulator) * 2,  # enough for a row's limit, and for how many entries it has
        row_cycles=230 * k,
        takes_partial_sums=False,
    )


@dataclass(frozen=True, kw_only=True)
class Shortlists(Matrix):
    """For each patch of the candidates, a list of `cols` entries for each row."""

    count: int
    """How many patches there are."""
    spare: int
    """The offset of a second room of the same size, which sorting and merging write to."""
    pools: int = 0
    pool_sizes: tuple[int, int, int] = (0, 0, 0)
    """On a GPU: the rows that a work-group has pools for, the room of each owner, and how much of it is slack."""

    @staticmethod
    def of(like: Matrix, parts: KernelParts, workspace: Workspace) -> "Shortlists":
        """Room for a kernel that walks, and whose output has the rows, the k and the type of `like`."""
        walking, size = cast(Walking, parts.tiling), entry_bytes(like.dtype)
        count = walking.patches.shape[1]
        copy = count * like.rows * like.cols * size
        offset, spare = workspace.reserve(copy), workspace.reserve(copy if count > 1 or not parts.simd else 0)
        lists = Shortlists(**vars(replace(like, offset=offset)), count=count, spare=spare)
        if parts.simd:
            return lists
        # Cutting a pool down takes time in proportion to k, so it waits for about as many new entries.
        owners, (height, width, _) = cast(int, parts.constants["kOwners"]), walking.cut.tile
        slack = max(8, max(64, 2 * like.cols) // owners)
        rows, room = min(height, like.rows), slack + ceil_div(width, owners)
        pools = workspace.reserve(parts.groups * walking.cut.turns * rows * (like.cols + owners * room) * size)
        return replace(lists, pools=pools, pool_sizes=(rows, room, slack))

    def field(self, name: str, widest: int = 1) -> Field:
        slots = Slot(WORKSPACE, self.offset), Slot(WORKSPACE, self.pools, offset=24)
        data = words(0, self.cols, self.rows, 0, *self.pool_sizes)
        return Field(name, f"Shortlists<{self.dtype.cpp}>", data, slots=slots)
