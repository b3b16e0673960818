"""The stacked form of `grouped_gemm`, and what the list form shares with it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from anygemm import _core
from anygemm.arrays.transfer import host_array
from anygemm.backends.protocol import HOST
from anygemm.epilogue import per_group
from anygemm.operations.fused import FusedOperation, fusion_of
from anygemm.operations.pairs import SECONDS, Paired, seconds_of
from anygemm.planning.request import Described, Objects, Posed, Request, operand
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.operations.grouped.problem import Stacked
from anygemm_builder.operations.grouped.stacked import Indices, Options, stacked_problem

from . import indices

A, B, OFFSETS, GATHER, ROWS, COLS, BIAS, SECOND_B, SECOND_BIAS = range(9)


@dataclass(frozen=True)
class Grouped(FusedOperation):
    """The operation behind the stacked form of `grouped_gemm`, and the base of the list form's."""

    accumulate: bool
    deterministic: bool
    batch_invariant: bool
    per_group: tuple[int, ...] = ()
    """The positions of the arguments that were wrapped in `per_group`."""

    lists = False
    names: ClassVar[tuple[str, ...]] = ("a", "b", "offsets", "gather", "scatter", "scatter[1]", "bias")
    read_anywhere = sys.maxsize
    quantized_operands: ClassVar[tuple[int, ...]] = (B,)
    inspected = (OFFSETS, GATHER, ROWS, COLS)

    def options(self, request: Request, aliased: bool) -> Options:
        return Options(self.accumulate, self.deterministic, request.precision, aliased, self.batch_invariant)

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        a, b, offsets = (operand(self.names[at], described[at]) for at in (A, B, OFFSETS))
        gather, rows, cols = (
            operand(self.names[at], described[at]) if described[at] else None for at in (GATHER, ROWS, COLS)
        )
        fusion, outs = fusion_of(request, described, described[BIAS])
        given = Indices(offsets, gather, rows, cols)
        options, second = self.options(request, aliased), seconds_of(self, described)[0]
        return Posed(*stacked_problem(a, b, given, fusion, self.per_group, outs, options, second))

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        keywords["scatter"], keywords["scatter[1]"] = rows_and_cols(keywords.get("scatter"), self.lists)
        objects, marked = unmarked(super().rebind(request, planned, *args, **keywords))
        if extra := set(marked) - set(self.per_group):
            raise ArgumentError(f"the plan was made without per_group for {request.names[min(extra)]}; make a new plan")
        return objects

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        marked = tuple(per_group(each) if at in self.per_group else each for at, each in enumerate(objects))
        keywords = super().keywords(request, marked)
        if (cols := keywords.pop("scatter[1]")) is not None:
            keywords["scatter"] = (keywords["scatter"], cols)
        if self.batch_invariant:
            keywords["batch_invariant"] = True
        return keywords | {"accumulate": self.accumulate, "deterministic": self.deterministic}

    def inspect(self, posed: Posed, arguments: _core.Arguments) -> None:
        views = {position: arguments.view(position) for position in self.inspected}
        contents = {position: host_array(view) for position, view in views.items() if view and view.memory == HOST}
        problem = cast(Stacked, posed.problem)
        place, total = problem.placement, problem.a.rows
        if OFFSETS in contents:
            indices.check_offsets(contents[OFFSETS], total)
        found = {}
        for position, matrix in ((GATHER, place.picks), (ROWS, place.rows), (COLS, place.cols)):
            if matrix and position in contents:
                found[position] = indices.Runs(self.names[position], contents[position], None)
                found[position].check_range(matrix.cols)
        if self.accumulate or problem.empty:
            return
        if COLS in found:
            found[COLS].check_distinct()
        # Which rows are written must be known in full, or a repeat may be harmless.
        if ROWS in found and OFFSETS in contents and (GATHER in found or not place.picks):
            written = np.arange(total) < contents[OFFSETS].max(initial=0)
            found[ROWS].check_distinct(written & (found[GATHER].values >= 0) if place.picks else written)

    def typical_contents(self, posed: Posed) -> Mapping[int, Any]:
        problem = cast(Stacked, posed.problem)
        place, groups = problem.placement, problem.batch[0]
        given = {GATHER: place.picks, ROWS: place.rows, COLS: place.cols}
        contents = {position: indices.typical(each.rows, each.cols) for position, each in given.items() if each}
        return contents | {OFFSETS: np.arange(1, groups + 1) * problem.a.rows // max(1, groups)}


class PairedGrouped(Paired, Grouped):
    names = (*Grouped.names, *SECONDS)
    quantized_operands = (B, SECOND_B)


def unmarked(objects: Objects) -> tuple[Objects, tuple[int, ...]]:
    """Takes the `per_group` marks off the objects. Also returns the positions of those that had one."""
    marked = tuple(at for at, each in enumerate(objects) if isinstance(each, per_group) and at >= BIAS)
    return tuple(each.values if at in marked else each for at, each in enumerate(objects)), marked


def _plain_pair(rows: Any, cols: Any) -> tuple[Any, Any]:
    """Flattens the column and the row that `numpy.ix_` returns, and leaves any other pair as it is."""
    matrices = all(isinstance(each, np.ndarray) and each.ndim == 2 for each in (rows, cols))
    return (rows[:, 0], cols[0]) if matrices and rows.shape[1] == len(cols) == 1 else (rows, cols)


def rows_and_cols(scatter: Any, lists: bool) -> tuple[Any, Any]:
    """Splits `scatter` into its row indices, and its column indices or None."""
    if isinstance(scatter, tuple):
        if len(scatter) != 2 or any(each is None for each in scatter):
            raise ArgumentTypeError("a tuple for scatter must be (rows, cols); for rows alone, pass an array or a list")
        return _plain_pair(*scatter)
    if not (lists and isinstance(scatter, list) and tuple in map(type, scatter)):
        return scatter, None
    for group, pair in enumerate(scatter):
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ArgumentTypeError(f"scatter[{group}] must be a tuple (rows, cols), as some of the entries are")
    pairs = [_plain_pair(*pair) for pair in scatter]
    return [rows for rows, _ in pairs], [cols for _, cols in pairs]
