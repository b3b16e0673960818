"""The Python half of a scheduler: how a problem is cut into tiles, and K into slices."""

import math
import struct
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div

from .fields import Field, Slot, joined, rows_among, words
from .matrix import WORKSPACE
from .workspace import Workspace

MAX_GROUPS = 2**20
"""The most work-groups in a launch, which every device allows. With more tiles, each group takes several."""


def slice_depth(k: int, slab: int, split_k: int) -> int:
    """How much of K each part of a split takes: a whole number of slabs."""
    return max(1, ceil_div(ceil_div(k, slab), split_k)) * slab


def slice_count(k: int, slab: int, split_k: int) -> int:
    """How many slices a split really has. It may be fewer than `split_k`, as each takes whole slabs."""
    return max(1, ceil_div(k, slice_depth(k, slab, split_k)))


def divisor(value: int) -> bytes:
    """The bytes of a C++ `Divisor`, for which `n * multiplier >> shift == n // value` if n is under 2**31."""
    shift = 31 + (min(value, 2**31) - 1).bit_length()
    return struct.pack("=QII", value, ceil_div(1 << shift, value), shift)


class Cut(NamedTuple):
    """What a mainloop asks of a scheduler."""

    tile: tuple[int, int, int]
    split_k: int = 1
    cluster: tuple[int, int] = (1, 1)
    band: int = 1
    """How many rows of clusters are walked together, a column at a time, so that B is reused from the cache."""
    turns: int = 1
    """How many parts of a work-group take tiles in turn."""


@dataclass(frozen=True)
class Tiling:
    """The work of one launch, as `TiledScheduler` hands it out. Every other scheduler has a subclass."""

    shape: tuple[int, int, int]
    """M, N and K."""
    batch: tuple[int, ...]
    cut: Cut

    scheduler: ClassVar[str] = "TiledScheduler"
    header: ClassVar[str] = ""
    ragged_k: ClassVar[bool] = False
    """Whether a tile's K may end in the middle of a slab, at a place where the operands' memory goes on."""
    persistent: ClassVar[bool] = False
    """Whether a work-group is costly to start, so that there should be no more than can run at once."""

    @property
    def grid(self) -> tuple[int, int]:
        """How many clusters lie down and across one matrix."""
        tile, cluster = self.cut.tile, self.cut.cluster
        return ceil_div(self.shape[0], tile[0] * cluster[0]), ceil_div(self.shape[1], tile[1] * cluster[1])

    @property
    def slice_k(self) -> int:
        return slice_depth(self.shape[2], self.cut.tile[2], self.cut.split_k)

    @property
    def slices(self) -> int:
        return slice_count(self.shape[2], self.cut.tile[2], self.cut.split_k)

    @property
    def clusters(self) -> int:
        """How many clusters there are in all, over the slices of K and the batch."""
        return math.prod(self.grid) * self.slices * math.prod(self.batch)

    @property
    def tiles(self) -> int:
        return self.clusters * math.prod(self.cut.cluster)

    @property
    def groups(self) -> int:
        """The most work-groups that there is work for."""
        return self.tiles

    def most_groups(self, resident: int) -> int:
        """The most work-groups to launch: one for each tile, or those that fit at once if it is persistent."""
        return resident if self.persistent else MAX_GROUPS

    def with_room(self, workspace: Workspace) -> Self:
        """The tiling, with any scratch memory that its scheduler needs."""
        return self

    def cut_of_k(self, longest: int) -> bytes:
        """The bytes of a C++ `CutOfK`, whose slices together cover a K of up to `longest`."""
        return words(slice_depth(longest, self.cut.tile[2], self.slices)) + divisor(self.slices)

    def field(self) -> Field:
        """The scheduler's parameters."""
        down, across = self.grid
        band = min(self.cut.band, down)
        last_band = down % band or band
        data = words(*self.shape, *self.cut.tile[:2], self.clusters, across, down // band)
        data += self.cut_of_k(self.shape[2])
        data += b"".join(map(divisor, (down * across, band * across, band, last_band, *self.batch)))
        return Field("tiling", f"Tiling<{len(self.batch)}>", data, rows_at=rows_among(*self.shape))

    def constants(self) -> dict[str, int | DType]:
        """The scheduler's members of the C++ `Config`."""
        return {
            "kBatchRank": len(self.batch),
            "kClusterM": self.cut.cluster[0],
            "kClusterN": self.cut.cluster[1],
            "kWideTileIndex": self.clusters >= 2**31,
            "kRaggedK": self.ragged_k,
            "kTurns": self.cut.turns,
        }


class TriangleTiling(Tiling):
    """The squares on and above the diagonal of a symmetric product; see `schedulers/triangle.hpp`."""

    scheduler = "TriangleScheduler"
    header = "schedulers/triangle.hpp"

    @property
    def _square(self) -> tuple[int, int]:
        """How many clusters lie down and across one square."""
        rows, cols = (self.cut.tile[side] * self.cut.cluster[side] for side in (0, 1))
        return max(1, cols // rows), max(1, rows // cols)

    @property
    def clusters(self) -> int:
        side = ceil_div(self.grid[0], self._square[0])
        return side * (side + 1) // 2 * math.prod(self._square) * self.slices * math.prod(self.batch)

    def constants(self) -> dict[str, int | DType]:
        down, across = self._square
        return super().constants() | {"kTriangle": True, "kSquareDown": down, "kSquareAcross": across}


@dataclass(frozen=True)
class StreamTiling(Tiling):
    """Stream-K over the tiles of a plain tiling or a triangle; see `schedulers/stream.hpp`."""

    order: Tiling
    """The tiling whose tiles are shared out, in its order."""
    slots: int
    """How many clusters run at once."""
    relay_bytes: int
    """The workspace that one work-group needs to hand a tile's sums on to the next."""
    relay_offset: int = 0

    scheduler = "StreamScheduler"
    header = "schedulers/stream.hpp"

    @staticmethod
    def can_count(order: Tiling, slots: int) -> bool:
        """Whether the tiles and slabs are few enough for the scheduler's 32-bit numbers."""
        return max(order.clusters, 2 * slots * order.slice_k // order.cut.tile[2]) < 2**30

    @staticmethod
    def over(order: Tiling, slots: int, relay_bytes: int) -> "StreamTiling":
        return StreamTiling(order.shape, order.batch, order.cut, order, min(slots, order.clusters), relay_bytes)

    @property
    def clusters(self) -> int:
        return self.order.clusters

    @property
    def groups(self) -> int:
        return self.slots * math.prod(self.cut.cluster)

    def with_room(self, workspace: Workspace) -> Self:
        return replace(self, relay_offset=workspace.reserve(self.groups * self.relay_bytes))

    def field(self) -> Field:
        whole, slabs = (self.clusters // self.slots - 1) * self.slots, self.slice_k // self.cut.tile[2]
        relay = Field("relay", "char*", words(0), slots=(Slot(WORKSPACE, self.relay_offset),))
        tail = words(whole, *divmod((self.clusters - whole) * slabs, self.slots)) + divisor(slabs)
        order = self.order.field()
        return joined("tiling", f"Stream<{order.cpp_type}>", [order, relay], tail)

    def constants(self) -> dict[str, int | DType]:
        return self.order.constants()
