"""Checks offsets and indices that are in host memory, where looking costs no wait."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.arrays.transfer import NumpyArray
from anygemm_builder.model.errors import ArgumentError, OutOfRangeError
from anygemm_builder.operations.grouped.lists import first


class OffsetError(OutOfRangeError, ArgumentError):
    """A bad offset. It is both an index out of range and a wrong value, as callers may expect either."""


def check_offsets(ends: NumpyArray, rows: int) -> None:
    if (group := first((ends < 0) | (ends > rows))) is not None:
        raise OffsetError(f"offsets[{group}] is {ends[group]}, but the product has {rows} rows")
    if (group := first(ends[1:] < ends[:-1])) is not None:
        raise OffsetError(
            f"offsets[{group + 1}] is {ends[group + 1]}, less than the {ends[group]} before it; offsets are where the "
            "groups end, so from their sizes, take the cumulative sum"
        )


@dataclass(frozen=True)
class Runs:
    """One array of indices, or those of all the groups end to end."""

    name: str
    values: NumpyArray
    lengths: NumpyArray | None
    """How many indices each group has, or None for one array."""

    def spread(self, per_group: Any) -> Any:
        """Repeats each group's value once for each of its indices."""
        return per_group if self.lengths is None else np.repeat(per_group, self.lengths)

    def _entry(self, position: int) -> str:
        if self.lengths is None:
            return f"{self.name}[{position}]"
        ends = np.cumsum(self.lengths)
        group = int(np.searchsorted(ends, position, side="right"))
        return f"{self.name.format(group)}[{position - ends[group] + self.lengths[group]}]"

    def check_range(self, limits: Any) -> None:
        """Raises unless each index is -1, or lies below its group's entry of `limits`."""
        limits = np.broadcast_to(self.spread(limits), self.values.shape)
        if (position := first((self.values < -1) | (self.values >= limits))) is not None:
            raise OutOfRangeError(
                f"{self._entry(position)} is {self.values[position]}, but the axis that it indexes has "
                f"{limits[position]} entries; indices count from 0, and -1 skips"
            )

    def check_distinct(self, written: Any = True, origins: Any = 0) -> None:
        """Raises if an index repeats where it is `written`. Each group's indices count from its entry of `origins`."""
        positions = np.flatnonzero(written & (self.values >= 0))
        places = (self.values.astype(np.int64) + self.spread(origins))[positions]
        ordered = np.sort(places)
        if (repeat := first(ordered[1:] == ordered[:-1])) is not None:
            one, other = positions[places == ordered[repeat]][:2]
            raise ArgumentError(
                f"{self._entry(one)} and {self._entry(other)} are both {self.values[one]}; destinations must be "
                "distinct, or else pass accumulate=True to add them up"
            )


def typical(count: int, limit: int) -> NumpyArray:
    """Shuffled indices that are spread evenly below `limit`, for tuning to run on."""
    return np.random.default_rng(0).permutation(count) * limit // max(1, count)
