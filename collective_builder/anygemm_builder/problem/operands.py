"""The Operand record: where element (row, k) of A or B lives, and how it may be loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from anygemm_builder.model.dtypes import DType

from .fields import Field, composite, joined
from .matrix import Matrix
from .quantized import Codes


@dataclass(frozen=True)
class Operand:
    """A or B, as rows of length K. This plain kind is one strided matrix; see `operands.hpp`.

    Another kind is a subclass with a header of its own. Mainloops, rules and cost models know it only by these members.
    """

    matrix: Matrix
    """The tensor that holds the elements."""
    second: Matrix | None = field(default=None, kw_only=True)
    """The other half of a pair, which differs only in its address. Each tile is multiplied by both; see `pairs.hpp`."""
    abreast: bool = field(default=False, kw_only=True)
    """Whether the mainloop has both halves side by side in one tile, so that it sees twice the rows."""

    header: ClassVar[str] = ""
    indirect: ClassVar[bool] = False
    """Whether its rows are looked up one by one. A kernel then reads it only along K."""

    @property
    def tensors(self) -> tuple[Matrix, ...]:
        """Every tensor that a kernel reads for it."""
        return (self.matrix,)

    @property
    def dtype(self) -> DType:
        """The type of its elements once they are loaded."""
        return self.matrix.dtype

    @property
    def codes(self) -> Codes | None:
        """Its matrix, if that is quantised. Its windows then expand codes, and give no element's address."""
        return self.matrix if isinstance(self.matrix, Codes) else None

    @property
    def rows(self) -> int:
        return 2 * self.matrix.rows if self.abreast else self.matrix.rows

    @property
    def cols(self) -> int:
        return self.matrix.cols

    @property
    def irregularity(self) -> str | None:
        """Why a copy engine could not find its elements from an address and strides. None if one could."""
        return self.matrix.irregularity

    @property
    def row_major(self) -> bool:
        """Whether walking along K is the friendlier way through memory."""
        return self.indirect or self.matrix.row_major

    @property
    def run(self) -> int:
        """How many elements of a row can be reached with one look-up."""
        return max(1, self.cols)

    @property
    def row_words(self) -> int:
        """The 32-bit words that a loader keeps for each row that it has looked up."""
        return 0

    def access_along(self, along_k: bool) -> int:
        """How many elements one aligned load can move, along K or across the rows; 0 if they are not adjacent."""
        return self.matrix.lines(along_k).access

    def copyable_bytes(self, staged: DType, along_k: bool) -> int:
        """How much one load can move into a stage of this type unchanged; 0 if each piece must be converted."""
        return self.access_along(along_k) * staged.size if self.dtype is staged else 0

    def footprint(self, batch: Sequence[int]) -> int:
        """The bytes that one pass over it reads."""
        if self.codes:
            return self.codes.footprint(batch)
        return self.matrix.copies(batch) * self.rows * self.cols * self.dtype.size

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        """The C++ operand, whose lines run along K or across the rows, and are loaded up to `widest` at a time."""
        return self.of_halves(
            lambda x: composite(name, "StridedOperand", [x.lines(along_k).field(name, widest)], along_k)
        )

    def of_halves(self, describe: Callable[[Matrix], Field]) -> Field:
        """Applies `describe` to the operand's matrix. For a pair, the field holds the results for both halves."""
        first = describe(self.matrix)
        if self.second is None:
            return first
        both = joined(first.name, f"Both<{first.cpp_type}>", [first, describe(self.second)])
        return replace(both, alignment=first.alignment)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Plug-ins for interface 1 may read an operand's strides and alignment as those of a `Matrix`."""
            if name.startswith("_") or name == "matrix":
                raise AttributeError(name)
            return getattr(self.matrix, name)
