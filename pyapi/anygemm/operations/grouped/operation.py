"""Reads the arguments of `grouped_gemm`, and poses the stacked form's problem."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from anygemm.arrays.transfer import NumpyArray
from anygemm.epilogue import per_group
from anygemm.operations.fused import fusion_of, parsed, rebound
from anygemm.planning.request import Described, Given, Operation, Parsed, Request, named_arguments, operand
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.grouped.problem import Stacked
from anygemm_builder.operations.grouped.stacked import Indices, Options, stacked_problem
from anygemm_builder.problem.problem import Problem

from . import indices

A, B, OFFSETS, GATHER, ROWS, COLS, BIAS = range(7)


@dataclass(frozen=True)
class Grouped(Operation):
    lists: bool
    accumulate: bool
    deterministic: bool
    per_group: tuple[int, ...] = ()
    """The positions of the arguments that were marked so."""

    names = ("a", "b", "offsets", "gather", "scatter", "scatter[1]", "bias")
    read_anywhere = sys.maxsize
    inspected = (OFFSETS, GATHER, ROWS, COLS)

    def options(self, request: Request, aliased: bool) -> Options:
        return Options(self.accumulate, self.deterministic, request.precision, aliased)

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        a, b, offsets = (operand(self.names[at], described[at]) for at in (A, B, OFFSETS))
        gather, rows, cols = (
            operand(self.names[at], described[at]) if described[at] else None for at in (GATHER, ROWS, COLS)
        )
        fusion, outs = fusion_of(request, described, described[BIAS])
        given = Indices(offsets, gather, rows, cols)
        return stacked_problem(a, b, given, fusion, self.per_group, outs, self.options(request, aliased))

    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        keywords["scatter"], keywords["scatter[1]"] = _rows_and_cols(keywords.get("scatter"), self.lists)
        fixed = named_arguments(self.names, planned, args, keywords)
        objects, marked = _unmarked([*fixed, *rebound(request, planned, **keywords)])
        if extra := set(marked) - set(self.per_group):
            raise ArgumentError(f"the plan was made without per_group for {request.names[min(extra)]}; make a new plan")
        return objects

    def inspect(self, problem: Problem, contents: Mapping[int, NumpyArray]) -> None:
        place, total = cast(Stacked, problem).placement, problem.a.rows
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

    def typical_contents(self, problem: Problem) -> Mapping[int, NumpyArray]:
        place, groups = cast(Stacked, problem).placement, problem.batch[0]
        given = {GATHER: place.picks, ROWS: place.rows, COLS: place.cols}
        contents = {position: indices.typical(each.rows, each.cols) for position, each in given.items() if each}
        return contents | {OFFSETS: np.arange(1, groups + 1) * problem.a.rows // max(1, groups)}


def takes_lists(request: Request) -> bool:
    return isinstance(request.operation, Grouped) and request.operation.lists


def _unmarked(objects: Sequence[object]) -> tuple[tuple[object, ...], tuple[int, ...]]:
    """The arguments without their `per_group` marks, and the positions of those."""
    marked = tuple(
        position for position, each in enumerate(objects) if isinstance(each, per_group) and position >= BIAS
    )
    return tuple(cast(per_group, each).values if at in marked else each for at, each in enumerate(objects)), marked


def _plain_pair(rows: Any, cols: Any) -> tuple[Any, Any]:
    """`numpy.ix_` returns a column and a row."""
    if (
        all(isinstance(each, np.ndarray) and each.ndim == 2 for each in (rows, cols))
        and rows.shape[1] == len(cols) == 1
    ):
        return rows[:, 0], cols[0]
    return rows, cols


def _rows_and_cols(scatter: Any, lists: bool) -> tuple[Any, Any]:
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


def parse(given: Given) -> Parsed:
    for name in ("accumulate", "deterministic"):
        if not isinstance(given[name], bool | np.bool_):
            raise ArgumentTypeError(f"{name} must be True or False, not {given[name]!r}")
    lists = given["offsets"] is None
    if lists and not (isinstance(given["a"], list | tuple) and isinstance(given["b"], list | tuple)):
        raise ArgumentTypeError(
            "without offsets, a and b must be lists of matrices; for one (T, K) and one (G, K, N) array, pass offsets, "
            "and for a batch of one size, use gemm"
        )
    operation = Grouped(lists, bool(given["accumulate"]), bool(given["deterministic"]))
    own = (*(given[name] for name in Grouped.names[:ROWS]), *_rows_and_cols(given["scatter"], lists), given["bias"])
    fields, objects, stream = parsed(operation, own, given, "(rows, N)")
    objects, marked = _unmarked(objects)
    return (replace(operation, per_group=marked), *fields[1:]), objects, stream
