"""The matrices of a grouped product, each with its counterpart in `grouped/tensors.hpp` or `scatter.hpp`."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from anygemm_builder.problem.fields import Field, Slot, composite, words
from anygemm_builder.problem.matrix import WORKSPACE, Matrix


@dataclass(frozen=True, kw_only=True)
class Listed(Matrix):
    """A matrix for each group, in a table at `argument` and `offset`.

    Its own extents are typical ones, and its strides have the order and alignment that all the entries share.
    """

    turned: bool = False
    """Whether the entries describe the transposes."""
    base: Slot | None = None
    """What the entries' addresses count from, if not from zero."""

    irregularity = "each group has its own address and strides"

    def transposed(self) -> Matrix:
        return Listed(**super().transposed().description(), turned=not self.turned, base=self.base)

    def field(self, name: str, widest: int = 1) -> Field:
        cpp_type = f"ListedTensor<{self.dtype.cpp}, {self.compiled_access(widest)}, {str(self.turned).lower()}>"
        base = (replace(self.base, offset=8),) if self.base else ()
        return Field(name, cpp_type, words(0, 0), slots=(Slot(self.argument, self.offset), *base))


def _lookup(indices: Matrix | None) -> Field:
    """`indices` has a row for each index, and as many columns as the axis that it indexes."""
    return composite("", "Lookup", [indices.field("")]) if indices else Field("", "NoLookup", words(0))


@dataclass(frozen=True, kw_only=True)
class Gathered(Matrix):
    source: Matrix
    picks: Matrix

    irregularity = "its rows are gathered"
    indirect = True

    @staticmethod
    def of(source: Matrix, picks: Matrix | None) -> Matrix:
        if picks is None:
            return source
        # A short run is read whole, so only rows in the workspace may end in one. Lists see to that themselves.
        whole_runs = (
            0 if isinstance(source, Listed) or source.argument == WORKSPACE else source.cols * source.dtype.size
        )
        own: dict[str, Any] = {"rows": picks.rows, "alignment": math.gcd(source.alignment, whole_runs)}
        return Gathered(**source.description() | own, source=source, picks=picks)

    @property
    def stored(self) -> Matrix:
        return self.source

    def over(self, copy: Matrix) -> Matrix:
        return Gathered.of(copy, self.picks)

    def operand_field(self, name: str, along_k: bool, widest: int) -> Field:
        return composite(name, "GatheredOperand", [self.source.field(name, widest), _lookup(self.picks)])


class Writing(Enum):
    FILL = "kFill"
    """Every row is written, skipped ones with zeros."""
    STORE = "kStore"
    ATOMIC_ADD = "kAtomicAdd"
    OWNED_ADD = "kOwnedAdd"


@dataclass(frozen=True)
class Placement:
    """Where the rows and columns of the products go, and what happens to them there."""

    picks: Matrix | None = None
    rows: Matrix | None = None
    cols: Matrix | None = None
    writing: Writing = Writing.FILL

    def of(self, destination: Matrix) -> "Scattered":
        return Scattered(**destination.description(), destination=destination, placement=self)


@dataclass(frozen=True, kw_only=True)
class Scattered(Matrix):
    destination: Matrix
    placement: Placement

    irregularity = "a tile must stop where its group does"

    @property
    def atomic(self) -> bool:
        return self.placement.writing is Writing.ATOMIC_ADD

    def field(self, name: str, widest: int = 1) -> Field:
        place = self.placement
        tensor = self.destination.field(name, 1 if place.cols else widest)
        lookups = map(_lookup, (place.picks, place.rows, place.cols))
        return composite(name, "ScatteredTensor", [tensor, *lookups], f"Writing::{place.writing.value}")
