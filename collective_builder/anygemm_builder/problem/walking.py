"""The Python half of the scheduler for sinks that reduce; see `schedulers/walks.hpp`."""

import math
from dataclasses import dataclass

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div

from .fields import Field, joined, words
from .tiling import Cut, Tiling

_WAVES = 4
"""The most patches to aim at for each work-group. So many are enough to share the work out evenly."""


@dataclass(frozen=True)
class Walking(Tiling):
    """A tiling in which each work-group walks through patches of tiles, `down` high and `steps` wide."""

    down: int
    steps: int
    slots: int
    """How many work-groups run at once."""
    jumps: bool = False
    """Whether it takes a row's tiles in a scrambled order."""

    scheduler = "WalkingScheduler"
    header = "schedulers/walks.hpp"

    @staticmethod
    def over(plain: Tiling, slots: int, overhead: float, patches_across: range, walks_down: bool) -> "Walking":
        """Cuts the tiles of `plain` into the patches that `slots` work-groups finish soonest.

        Starting a walk costs as much as `overhead` tiles. `patches_across` bounds the number of patches in a row. A
        patch is one tile high unless `walks_down` is set.
        """
        cut, count = plain.cut, math.prod(plain.batch)
        walkers = max(1, slots // cut.cluster[0]) * cut.turns
        bands, across = plain.grid
        down = ceil_div(bands, max(16, _WAVES * walkers // (count * across))) if walks_down else 1
        lines = count * ceil_div(bands, down)
        most = min(across, patches_across[-1], _WAVES * max(patches_across[0], walkers // lines))
        widths = {ceil_div(across, pieces) for pieces in range(min(patches_across[0], most), most + 1)}

        def time(steps: int) -> float:
            return ceil_div(lines * ceil_div(across, steps), walkers) * (steps + overhead)

        return Walking(plain.shape, plain.batch, cut, down, min(sorted(widths, reverse=True), key=time), slots)

    @property
    def patches(self) -> Tiling:
        """The patches, as a product that has one element for each."""
        (m, _, k), cut = self.shape, self.cut
        shape = ceil_div(m, cut.tile[0] * self.down), ceil_div(self.grid[1], self.steps), k
        return Tiling(shape, self.batch, Cut((1, 1, cut.tile[2]), 1, cut.cluster, cut.band))

    @property
    def groups(self) -> int:
        return ceil_div(self.patches.clusters, self.cut.turns) * self.cut.cluster[0]

    @property
    def _jump(self) -> int:
        """The step between a row's tiles. One near the golden ratio spreads them evenly from the first few on."""
        if not self.jumps:
            return 1
        near_golden = range(round(0.382 * self.steps), self.steps + 1)
        return next(jump for jump in near_golden if math.gcd(jump, self.steps) == 1)  # so that it meets every tile

    def field(self) -> Field:
        tail = words(*self.shape[:2], *self.cut.tile[:2], self.grid[1], self.down, self.steps, self._jump)
        return joined("walking", f"Walking<{len(self.batch)}>", [self.patches.field()], tail)

    def constants(self) -> dict[str, int | DType]:
        is_wide = max(self.patches.clusters, *self.grid) >= 2**30
        return super().constants() | {"kWideTileIndex": is_wide, "kWalksDown": self.down > 1}
