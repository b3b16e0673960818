"""The tensors, the operand and the sink of a grouped product. Each names the header of its C++ half."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import cast

from anygemm_builder.problem.fields import Field, Slot, composite, instance, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.sinks import Sink


@dataclass(frozen=True, kw_only=True)
class Listed(Matrix):
    """A matrix for each group, in a table at `argument` and `offset`; see `operands/listed.hpp`.

    Its own extents are typical ones, and its strides have the order and alignment that all the entries share.
    """

    turned: bool = False
    """Whether the entries describe the transposes."""
    base: Slot | None = None
    """What the entries' addresses count from, if not from zero."""

    irregularity = "each group has its own address and strides"

    def transposed(self) -> Matrix:
        return replace(cast(Listed, super().transposed()), turned=not self.turned)

    def field(self, name: str, widest: int = 1) -> Field:
        cpp_type = instance("ListedTensor", self.dtype.cpp, self.compiled_access(widest), self.turned)
        base = (replace(self.base, offset=8),) if self.base else ()
        return Field(name, cpp_type, words(0, 0, self.slice_stride), slots=(Slot(self.argument, self.offset), *base))


def _lookup(indices: Matrix | None) -> Field:
    """A C++ `Lookup`. `indices` has a row for each index, and as many columns as the axis that it indexes."""
    return composite("", "Lookup", [indices.field("")]) if indices else Field("", "NoLookup", words(0))


@dataclass(frozen=True)
class Gathered(Operand):
    """The rows of `matrix` that `picks` lists."""

    picks: Matrix

    header = "operands/gathered.hpp"
    indirect = True
    irregularity = "its rows are gathered"
    row_words = 2

    @staticmethod
    def of(source: Matrix, picks: Matrix | None) -> Operand:
        return Gathered(source, picks) if picks else Operand(source)

    @property
    def tensors(self) -> tuple[Matrix, ...]:
        return self.matrix, self.picks

    @property
    def rows(self) -> int:
        return self.picks.rows

    def access_along(self, along_k: bool) -> int:
        """How many elements one load can move. A load is never cut short, so it must divide a row's length."""
        source = self.matrix
        # Rows in the workspace are padded, and the alignment of a list already allows for its rows' lengths.
        if source.argument != WORKSPACE and not isinstance(source, Listed):
            source = replace(source, alignment=math.gcd(source.alignment, source.cols * source.dtype.size))
        return source.access

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        return composite(name, "GatheredOperand", [self.matrix.field(name, widest), _lookup(self.picks)])


class Writing(Enum):
    """What a value does to its destination. The values are the C++ names."""

    FILL = "kFill"
    """Every row is written, skipped ones with zeros."""
    STORE = "kStore"
    ATOMIC_ADD = "kAtomicAdd"
    OWNED_ADD = "kOwnedAdd"
    """A plain addition, by the only work-item that touches the element."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Sink):
    """Sends rows, and perhaps columns, to where their indices say. It skips the rows that `picks` skips."""

    picks: Matrix | None = None
    rows: Matrix | None = None
    cols: Matrix | None = None
    writing: Writing = Writing.FILL
    header: str = "sinks/scatter.hpp"

    @property
    def keeps_outputs(self) -> bool:
        return self.writing is not Writing.FILL

    @property
    def atomic(self) -> bool:
        return self.writing is Writing.ATOMIC_ADD

    def refuses_store(self, store: str) -> str | None:
        return "a tile must stop where its group does" if store == "tma" else None

    def output_field(self, name: str, output: Matrix, widest: int) -> Field:
        tensor = output.field(name, 1 if self.cols else widest)
        lookups = map(_lookup, (self.picks, self.rows, self.cols))
        return composite(name, "ScatteredTensor", [tensor, *lookups], f"Writing::{self.writing.value}")

    def for_partial_sums(self) -> Sink:
        return Scatter()
