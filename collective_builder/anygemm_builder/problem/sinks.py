"""The Sink record: what becomes of the epilogue's values, and what that asks of a mainloop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from .fields import Field, instance
from .matrix import Matrix
from .reductions import COLUMNS, ROWS, Reduction

DIRECT = "direct"
"""The store that hands values straight from the registers to the portable sink. It suits every sink."""


@dataclass(frozen=True, kw_only=True)
class Sink:
    """The part of a kernel that takes the epilogue's values.

    This plain kind writes each value to its own place in the problem's outputs; see `sinks.hpp`.
    """

    cpp_type: str = "Store<Params, Epilogue>"
    """The portable C++ sink. A store other than "direct" puts the mainloop's own sink in front of it."""
    header: str = ""
    reduces_rows: bool = False
    """Whether it combines the values of a row, or of a column, into a few. It must be told who shares a row."""
    stores_too: bool = False
    """Whether a sink that reduces also stores a whole matrix, as its first output."""
    reductions: tuple[Reduction, ...] = ()
    """The reductions, which are the last of the problem's outputs."""
    owner_bytes: int = 0
    """The work-group memory that it keeps for each row of a tile, and each work-item that holds part of that row."""
    tile_bytes: int = 0
    """The work-group memory that it keeps for each element of a tile."""
    row_cycles: float = 0
    """The cycles that a GPU spends on each row in each walk, beside the epilogue's work."""
    takes_partial_sums: bool = True
    """Whether K may be split, so that a second pass adds the slices and feeds this sink."""

    def reducing(self, reductions: Sequence[Reduction], stored: int) -> Self:
        """The same sink for `stored` plain outputs, followed by these reductions; see `sinks/reduce.hpp`."""
        if not reductions:
            return self
        members = (f"&Params::out{stored + index}" for index in range(len(reductions)))
        return replace(
            self,
            cpp_type=instance("Reduce", "Config", "Params", "Epilogue", *members),
            reduces_rows=True,
            stores_too=stored > 0,
            reductions=tuple(reductions),
            owner_bytes=sum(each.state_bytes for each in reductions if each.kept == ROWS),
            tile_bytes=sum(each.dtype.size for each in reductions if each.kept == COLUMNS),
        )

    @property
    def stores(self) -> bool:
        """Whether its first output has an element for each of the product's."""
        return self.stores_too or not self.reduces_rows

    @property
    def keeps_outputs(self) -> bool:
        """Whether some of what the outputs held before is left in them, or added to."""
        return False

    @property
    def atomic(self) -> bool:
        """Whether it adds to its outputs atomically."""
        return False

    def refuses_store(self, store: str) -> str | None:
        """Why this value of `Config.store` does not suit it, or None if it does."""
        if not self.stores and store != DIRECT:
            return "the sink reduces rows, so there is no tile of results to store"
        return None

    def output_field(self, name: str, output: Matrix, widest: int) -> Field:
        """The C++ tensor through which it writes one output."""
        return output.field(name, widest)

    def for_partial_sums(self) -> "Sink":
        """The sink that writes the slices of a split K to the workspace."""
        return Sink()

    def __str__(self) -> str:
        return self.cpp_type
