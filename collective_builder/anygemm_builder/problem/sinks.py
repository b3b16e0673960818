"""The Sink record: what becomes of the epilogue's values, and what that asks of a mainloop."""

from dataclasses import dataclass

from .fields import Field
from .matrix import Matrix

DIRECT = "direct"
"""The store that hands values straight from the registers to the portable sink. It suits every sink."""


@dataclass(frozen=True, kw_only=True)
class Sink:
    """This plain kind writes each value to its own place in the problem's outputs; see `sinks.hpp`."""

    cpp_type: str = "Store<Params, Epilogue>"
    """The portable form. A store other than "direct" replaces it with the mainloop's own."""
    header: str = ""
    reduces_rows: bool = False
    """Whether it combines each row into a few values, so that the M x N matrix is never written."""
    owner_bytes: int = 0
    """The work-group memory that it keeps for each row of a tile, and each work-item that holds part of that row."""
    takes_partial_sums: bool = True
    """Whether K may be split, so that a second pass adds the slices and feeds this sink."""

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
        if self.reduces_rows and store != DIRECT:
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
