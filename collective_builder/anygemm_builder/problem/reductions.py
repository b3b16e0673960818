"""One reduction, as a kernel sees it; see `sinks/reduce.hpp`."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm_builder.epilogue.reductions import POSITIONS
from anygemm_builder.model.dtypes import I32, I64, U32, DType

from .fields import Field, composite, words
from .matrix import WORKSPACE, Matrix
from .workspace import Workspace

ROWS, COLUMNS, ELEMENTS = "kRows", "kColumns", "kElements"
"""The values of `Reduction.kept`, as C++ spells them."""

NEAREST = "nearest"
"""The rule of a search: an argmin that passes over NaN."""

_RULES = {
    "sum": ("Sum<{value}>", 1),
    "max": ("Extreme<{value}, true>", 4),
    "min": ("Extreme<{value}, false>", 4),
    "argmax": ("Position<{value}, true, {index}>", 4),
    "argmin": ("Position<{value}, false, {index}>", 4),
    NEAREST: ("Position<{value}, false, {index}, true>", 2),
    "logsumexp": ("LogSumExp<{value}>", 6),
}
"""The C++ of each rule, and about how many instructions it takes for an element."""


class States(NamedTuple):
    """The room for one reduction's partial results."""

    partials: Matrix
    """Its elements are 32-bit words, and its slices are the patches that a row or a column is cut into."""
    number: int
    """How many partial results each element of the result has."""
    spacing: int
    """How many states lie from one of an element's partial results to the next."""


@dataclass(frozen=True)
class Reduction:
    """One output that combines the epilogue's values by a `rule`, such as "sum" or "argmax"."""

    rule: str
    dtype: DType
    """The type of the values that are combined."""
    destination: Matrix
    """The result, with a stride of 0 on each axis that is reduced."""
    positions: Matrix
    """A matrix with no memory, whose strides say which axes are reduced. On the other axes they are 0.

    An element's offset in it is the position that an argmax gives for that element.
    """
    is_long: bool = False
    """Whether a position may not fit in 32 bits."""
    tile_cols: int = 0
    """The width of a tile, once that is known."""

    def transposed(self) -> "Reduction":
        return replace(self, destination=self.destination.transposed(), positions=self.positions.transposed())

    @property
    def kept(self) -> str:
        """What a work-group keeps a running state for: each row, each column or each element."""
        positions = self.positions
        if positions.col_stride or (positions.cols == 1 and not positions.row_stride):
            return ROWS
        return COLUMNS if positions.row_stride or positions.rows == 1 else ELEMENTS

    @property
    def index_type(self) -> DType:
        return I64 if self.is_long else I32

    @property
    def result_type(self) -> DType:
        return self.index_type if self.rule in POSITIONS else self.dtype

    @property
    def state_bytes(self) -> int:
        """The size of one running state: a value, with a position or a sum beside it if the rule needs one."""
        if self.rule in (*POSITIONS, NEAREST):
            return 2 * max(self.dtype.size, self.index_type.size)
        return self.dtype.size * (2 if self.rule == "logsumexp" else 1)

    @property
    def is_rounded(self) -> bool:
        """Whether the bits of its result depend on the order in which values are combined."""
        return self.rule in ("sum", "logsumexp") and self.dtype.is_inexact

    @property
    def work(self) -> int:
        return _RULES[self.rule][1] + {ROWS: 0, COLUMNS: 8, ELEMENTS: 40}[self.kept]

    @property
    def cpp_rule(self) -> str:
        return "rules::" + _RULES[self.rule][0].format(value=self.dtype.cpp, index=self.index_type.cpp)

    def stand_in(self) -> Matrix:
        """The matrix that takes its place among a problem's outputs, until room is found for the partial results.

        Mainloops choose `swap` by the first output's layout. This one leads them to reduce along the kernel's rows.
        """
        like = self.positions
        strides = (1, max(2, like.rows)) if self.kept == COLUMNS else (max(2, like.cols), 1)
        return Matrix(WORKSPACE, self.dtype, like.rows, like.cols, *strides, (16,) * len(like.batch_strides))

    def field(self, name: str, partials: Matrix) -> Field:
        positions = self.positions
        options = self.cpp_rule, f"Kept::{self.kept}", len(positions.batch_strides), name.removeprefix("out")
        weights = words(self.tile_cols, positions.row_stride, positions.col_stride, *positions.batch_strides)
        return composite(name, "Partials", [partials.field(name, 0)], *options, tail=weights)

    def room(self, batch: tuple[int, ...], pieces: int, workspace: Workspace) -> States:
        """Reserves room for the partial results, of which each row or column has `pieces`.

        The axes that the result keeps vary the fastest, so that an element's partial results are evenly spaced.
        """
        positions, kept = self.positions, self.kept
        # For the columns, the rows and each batch axis: how many states lie along it, and whether it is reduced.
        axes = [
            (1 if kept == ROWS else positions.cols, False),
            (1 if kept == COLUMNS else positions.rows, bool(positions.row_stride)),
            *zip(batch, map(bool, positions.batch_strides), strict=True),
        ]
        spacing = math.prod(extent for extent, is_reduced in axes if not is_reduced)
        strides, states, size = [0] * len(axes), 1, self.state_bytes
        for axis in sorted(range(len(axes)), key=lambda axis: axes[axis][1]):
            strides[axis] = states * size // 4 if axes[axis][0] > 1 else 0
            states *= axes[axis][0]
        layout = positions.rows, positions.cols, strides[1], strides[0], tuple(strides[2:])
        offset = workspace.reserve(states * pieces * size)
        partials = Matrix(WORKSPACE, U32, *layout, offset=offset, slice_stride=states * size // 4)
        return States(partials, states * pieces // max(1, spacing), spacing)
