"""Chooses the kernels of a plain call, so that a new size seldom waits for the builder or for a compiler.

A call runs on any general kernel that is at hand and gives the right bits. If it is repeated, `upgrade` finds the
best one. For each family of calls, the first that finds nothing at hand compiles its best kernel, and the next compiles
the few general kernels that serve every M.
"""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

from anygemm.backends.protocol import Device
from anygemm.compilation import kernels
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.model.spelling import Names
from anygemm_builder.problem.problem import Problem
from anygemm_builder.selection import spare_rows
from anygemm_builder.selection.candidates import Candidate
from anygemm_builder.selection.neighbourhoods import Neighbourhood
from anygemm_builder.selection.stand_ins import CLOSE, StandIns, best_like

from .collective import CollectiveBuilder

_MODES = Names("ANYGEMM_COMPILE", ("background", "wait", "all"))
_TOLERABLE = 2.0
"""Once a family has waited twice, a kernel at hand is used if it takes at most this many times as long as the best."""
_MOST_REMEMBERED = 4096

_is_patient = ContextVar("is_patient", default=False)
_waits: Counter[Hashable] = Counter()
"""How often each family has waited for a compiler. A family that has not been seen has no entry."""
_in_use: dict[tuple[Device, Neighbourhood], tuple[StandIns, Candidate]] = {}
"""The kernel that each neighbourhood ran on last."""


class Decision(NamedTuple):
    """The kernels that were chosen for a call."""

    candidate: Candidate
    schedule: Schedule
    provisional: bool
    """Whether a better kernel may exist."""
    rows: range = range(0)
    """The values of M that the schedule serves, if it leaves M open."""


def decide(builder: CollectiveBuilder, problem: Problem, device: Device, open_rows: bool) -> Decision | None:
    """The kernels for a call that names no config. None if no general kernel takes it.

    With `open_rows`, it plans for a range of M if it can.
    """
    mode = "wait" if _is_patient.get() else _MODES.read(os.environ.get("ANYGEMM_COMPILE") or "background")
    near = _neighbourhood(builder, problem)
    open_rows = open_rows and near is not None and spare_rows.suits(problem)
    if mode == "background" and near and (remembered := _in_use.get((device, near))):
        decision = _fitted(*remembered, builder, problem, open_rows)
        if decision and kernels.at_hand(device, decision.schedule):
            return decision

    stand_ins = _stand_ins(builder, near or problem)
    if near and not (stand_ins.candidates and stand_ins.fitted(stand_ins.candidates[0], builder, problem)):
        near, stand_ins, open_rows = None, _stand_ins(builder, problem), False
    if not stand_ins.candidates:
        return None
    search = _Search(builder, problem, device, near, stand_ins, open_rows)
    if mode == "all":
        kernels.prepare(device, schedules_for_every_m(builder, problem))
    return search.without_stalling() if mode == "background" else search.best()


@contextmanager
def waiting_for_the_best() -> Iterator[None]:
    """In this block, a new call behaves as under ANYGEMM_COMPILE=wait."""
    token = _is_patient.set(True)
    try:
        yield
    finally:
        _is_patient.reset(token)


def forget() -> None:
    """Makes each neighbourhood look again for the best kernel at hand."""
    _in_use.clear()


def schedules_for_every_m(builder: CollectiveBuilder, problem: Problem) -> list[Schedule]:
    """The schedules of all the general kernels that are close to the best for a call like this one, at some M."""
    near = _neighbourhood(builder, problem)
    found = [_stand_ins(builder, each) for each in (near.at_every_m() if near else [problem])]
    return [builder.schedule(each.problem, candidate) for each in found for candidate in each.within(CLOSE)]


def _neighbourhood(builder: CollectiveBuilder, problem: Problem) -> Neighbourhood | None:
    is_plain = problem.is_plain and not (problem.symmetric or problem.a.codes or problem.preparation)
    return Neighbourhood.of(problem) if is_plain and builder.rounds_extents else None


@lru_cache(maxsize=1024)
def _stand_ins(builder: CollectiveBuilder, subject: Neighbourhood | Problem) -> StandIns:
    return StandIns.of(builder, subject.typical() if isinstance(subject, Neighbourhood) else subject)


def _fitted(
    stand_ins: StandIns, general: Candidate, builder: CollectiveBuilder, problem: Problem, open_rows: bool
) -> Decision | None:
    """Fits one of a neighbourhood's general kernels to a problem. None if that kernel refuses it."""
    m, rows = problem.m, range(0)
    if open_rows:
        rows = spare_rows.rows_around(m, builder.target)
        problem = spare_rows.with_rows(problem, rows[-1])
    if (candidate := stand_ins.fitted(general, builder, problem)) is None:
        return None
    if rows and (rows := spare_rows.in_as_many_tiles(rows, m, candidate.config))[-1] != problem.m:
        problem = spare_rows.with_rows(problem, rows[-1])
    return Decision(candidate, builder.schedule(problem, candidate), True, rows)


def _family(problem: Problem, device: Device) -> Hashable:
    """The key of a problem's family: the calls with one device, operation, epilogue, and set of types and layouts."""
    layouts = problem.a.row_major, problem.b.row_major, problem.outputs[0].row_major
    types = problem.a.dtype, problem.b.dtype, problem.precision
    encodings = tuple(each.codes.storage.encoding if each.codes else None for each in (problem.a, problem.b))
    operation = type(problem).__name__ + problem.fused_traits
    return (
        device,
        operation,
        types + encodings,
        layouts,
        problem.epilogue,
        problem.batch_invariant,
        problem.constant_side,
    )


def _sources(schedule: Schedule) -> set[str]:
    return {launch.source for launch in schedule.kernels}


class _Search(NamedTuple):
    """Looks for the kernels of a call whose neighbourhood has none yet."""

    builder: CollectiveBuilder
    problem: Problem
    device: Device
    near: Neighbourhood | None
    stand_ins: StandIns
    open_rows: bool

    def without_stalling(self) -> Decision:
        """Takes the first of these that applies.

        1. A good kernel at hand. A family's first call looks for its best one before any general one.
        2. If the family has never waited: its best kernel, as the program may have just this one size.
        3. Otherwise sizes do vary, so it waits for the general kernels of every M.
        """
        family = _family(self.problem, self.device)
        if len(_waits) > _MOST_REMEMBERED:
            _waits.clear()
        is_first, waits = family not in _waits, _waits.setdefault(family, 0)
        if not is_first and (general := self.general_at_hand(_TOLERABLE if waits > 1 else CLOSE)):
            return general
        best = self.best()
        if kernels.at_hand(self.device, best.schedule):
            return best
        if is_first and (general := self.general_at_hand(CLOSE)):
            return general
        _waits[family] += 1
        if waits == 0 or not self.near:
            return best
        kernels.prepare(self.device, self.few_for_every_m(self.near))
        return self.general_at_hand(CLOSE) or best

    def best(self) -> Decision:
        """The fastest kernel among those that give the same bits as the general ones."""
        general = self.stand_ins.fitted(self.stand_ins.candidates[0], self.builder, self.problem)
        assert general is not None
        candidate = best_like(self.builder, self.problem, general)
        return Decision(candidate, self.builder.schedule(self.problem, candidate), provisional=False)

    def general_at_hand(self, factor: float) -> Decision | None:
        """A general kernel that needs no compiler, and takes at most `factor` times as long as the best."""
        for general in self.stand_ins.within(factor):
            decision = _fitted(self.stand_ins, general, self.builder, self.problem, self.open_rows)
            if decision and kernels.at_hand(self.device, decision.schedule):
                if self.near:
                    _remember(self.device, self.near, self.stand_ins, general)
                return decision
        return None

    def few_for_every_m(self, near: Neighbourhood) -> list[Schedule]:
        """Picks a few general kernels such that every M has one that is close to its best."""
        wanted: list[Schedule] = []
        sources: set[str] = set()
        for each in [*near.at_every_m(), near]:
            stand_ins = _stand_ins(self.builder, each)
            options = [(one, self.builder.schedule(stand_ins.problem, one)) for one in stand_ins.within(CLOSE)]
            served = (pair for pair in options if _sources(pair[1]) <= sources or kernels.at_hand(self.device, pair[1]))
            if options:
                general, schedule = next(served, options[0])
                wanted.append(schedule)
                sources |= _sources(schedule)
                _remember(self.device, each, stand_ins, general)
        return wanted


def _remember(device: Device, near: Neighbourhood, stand_ins: StandIns, general: Candidate) -> None:
    if len(_in_use) > _MOST_REMEMBERED:
        forget()
    _in_use[device, near] = stand_ins, general
