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


def shortlist_sink(accumulator: DType) -> Sink:
    return Sink(
        cpp_type="KeepShortlists<Config, Params, Epilogue>",
        header="sinks/shortlists.hpp",
        reduces_rows=True,
        owner_bytes=entry_bytes(accumulator) + 4,  # at most a row's last entry, and how many are waiting
        takes_partial_sums=False,
    )


@dataclass(frozen=True, kw_only=True)
class Shortlists(Matrix):
    """For each patch of the candidates, a list of `cols` entries for each row."""

    count: int
    """The patches."""
    spare: int
    """The offset of as much room again."""
    waiting: int = 0
    waiting_sizes: tuple[int, int, int] = (0, 0, 0)
    """The rows that a work-group sets entries aside for, the room of each owner, and how many it may leave there."""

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
        # Merging k entries is worth more waiting for, but each entry that waits is compared with all the others.
        owners, (height, width, _) = cast(int, parts.constants["kOwners"]), walking.cut.tile
        slack = max(4, (64 if like.cols <= 32 else 128) // owners)
        rows, room = min(height, like.rows), slack + ceil_div(width, owners)
        waiting = workspace.reserve(walking.groups * walking.cut.turns * rows * owners * room * size)
        return replace(lists, waiting=waiting, waiting_sizes=(rows, room, slack))

    def field(self, name: str, widest: int = 1) -> Field:
        to_spare = (self.spare - self.offset) // entry_bytes(self.dtype)
        data = words(0, 0, self.cols, self.rows, to_spare, *self.waiting_sizes)
        slots = Slot(WORKSPACE, self.offset), Slot(WORKSPACE, self.waiting, offset=8)
        return Field(name, f"Shortlists<{self.dtype.cpp}>", data, slots=slots)
