"""The arguments of one call of the list form, read and checked."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from anygemm import _core
from anygemm.operations.fused import fusion_of
from anygemm.planning.blueprint import scalar
from anygemm.planning.decision import Decision, check_options, device_for
from anygemm.planning.request import Request
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.target import Target
from anygemm_builder.operations.grouped.lists import Layouts, Lists, first, listed_problem, stand_in
from anygemm_builder.operations.grouped.problem import Listing

from . import overlap
from .columns import Column
from .indices import Runs
from .operation import BIAS, COLS, GATHER, ROWS, A, B, Grouped


class ListDecision(Decision):
    table: dict[int, Layouts]
    """The lists whose entries the kernels read, in order."""


class Survey:
    def __init__(self, request: Request, objects: tuple[object, ...], planning: bool = False) -> None:
        check_options(request)
        self.request, self.operation = request, cast(Grouped, request.operation)
        self.output_positions = range(len(objects) - len(request.out_dtypes), len(objects))
        self.numbers: list[object] = [None] * len(objects)
        self.columns: dict[int, Column] = {}
        self.copied = False
        """Whether some entries are copies, which would not follow a change to the caller's arrays."""
        groups = len(a) if isinstance(a := objects[A], list | tuple) else 0
        for position, (name, given) in enumerate(zip(request.names, objects, strict=True)):
            if given is not None or position in (A, B):
                self._read(position, name, given, groups, planning)
        self.outs = [self.columns[position] for position in self.output_positions if position in self.columns]
        for position in self.columns.keys() & {GATHER, ROWS, COLS} if self.aliased else ():
            # Indices are still being read while `out` is written.
            if overlap.may_meet(overlap.spans_of(self.outs), overlap.spans_of([self.columns[position]])):
                self.columns[position], self.copied = self.columns[position].detached(), True

    def _read(self, position: int, name: str, given: object, groups: int, planning: bool) -> None:
        marked, written = position in self.operation.per_group, position in self.output_positions
        shape: Sequence[int] = getattr(given, "shape", ())
        if position == BIAS and len(shape) == 2:
            marked = marked or shape[0] != 1  # (G, N), as in the stacked form
        if position < BIAS and not isinstance(given, list | tuple):
            raise ArgumentTypeError(f"without offsets, {name} must be a list with an entry for each group")
        if np.isscalar(given) and not (marked or written or isinstance(given, str)):
            self.numbers[position] = given.item() if isinstance(given, np.generic) else given
            return
        column = Column.read(name, given, groups, position, marked, planning)
        if written:
            column.check_writable()
        elif not column.native:
            column, self.copied = column.made_native(), True
        self.columns[position] = column

    @cached_property
    def aliased(self) -> bool:
        inputs = (column for position, column in self.columns.items() if position not in self.output_positions)
        return bool(self.outs) and overlap.may_meet(overlap.spans_of(self.outs), overlap.spans_of(inputs))

    @cached_property
    def tangled(self) -> bool:
        """Whether outputs overlap without being the same view. Raises if they may not overlap as they do."""
        if not self.outs:
            return False
        may_share = self.operation.accumulate or ROWS in self.columns
        advice = "to place each product somewhere of its own, pass scatter, and to add them up, accumulate=True"
        for out in self.outs if not may_share else ():
            same_as = out.identities[1]
            if (group := first(out.filled & (same_as != np.arange(len(same_as))))) is not None:
                raise ArgumentError(
                    f"groups {same_as[group]} and {group} both write to {out.layouts.entry(group)}; {advice}"
                )
        clash = overlap.shared_elements(self.outs)
        if clash and (not may_share or clash[0][0] != clash[1][0]):
            one, other = (self.outs[column].layouts.entry(group) for column, group in clash)
            raise ArgumentError(
                f"{one} and {other} share memory; {'each output needs its own' if may_share else advice}"
            )
        return clash is not None

    def key(self) -> tuple[object, ...]:
        """All that the choice of kernels depends on."""
        columns = tuple(
            (position, each.layouts.key(), *each.memories().values()) for position, each in self.columns.items()
        )
        return self.request, columns, tuple(map(type, self.numbers)), self.aliased, self.tangled

    def decide(self, target: Target | None, runnable: bool) -> ListDecision:
        request, layouts = self.request, {position: each.layouts for position, each in self.columns.items()}
        memories = {name: memory for each in self.columns.values() for name, memory in each.memories().items()}
        device = device_for(request, memories, target) if runnable or target is None else None
        described = [
            stand_in(position, layouts[position]) if position in layouts else scalar(position, number)
            for position, number in enumerate(self.numbers)
        ]
        fusion, outs = fusion_of(request, described, described[BIAS])
        options = self.operation.options(request, self.aliased)
        problem, table = listed_problem(Lists(layouts, A, B, GATHER, ROWS, COLS), fusion, outs, options, self.tangled)
        decision = ListDecision(request, problem, device, target)
        decision.table = table
        return decision

    def arguments(self, table: object) -> _core.Arguments:
        return _core.Arguments(self.request, (table, *self.numbers[1:]), 0, 0)

    def inspect(self, decision: ListDecision) -> None:
        """Checks the indices that are in host memory."""
        found = {}
        for position in (GATHER, ROWS, COLS):
            column = self.columns.get(position)
            if column and column.on_host.any() and column.filled.any():
                values = np.concatenate(column.host_contents, dtype=np.int64, casting="unsafe")
                if column.layouts.dtype.kind == "uint" and column.on_host.all():
                    values = values.view(np.uint64)
                found[position] = Runs(column.template, values, column.layouts.cols)
                found[position].check_range(decision.table[position].cols)
        if self.operation.accumulate or ROWS not in found or (GATHER in self.columns and GATHER not in found):
            return
        m, n, _ = cast(Listing, decision.problem).sizes
        rows, limit = found[ROWS], int(self.outs[0].layouts.rows.max())
        written = rows.spread(n > 0) & (found[GATHER].values >= 0 if GATHER in found else True)
        # Groups that scatter their columns too may well share rows.
        rows.check_distinct(
            written, limit * (np.arange(len(m)) if COLS in self.columns else self.outs[0].identities[1])
        )
        if cols := found.get(COLS):
            cols.check_distinct(cols.spread(m > 0), np.arange(len(m)) * int(self.outs[0].layouts.cols.max()))
