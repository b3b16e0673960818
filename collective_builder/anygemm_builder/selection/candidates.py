"""One mainloop's candidates for a problem: each way to arrange it, each config, and the verdict on each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import cast

from anygemm_builder.codegen.passes import pass_seconds
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal
from anygemm_builder.mainloops.helpers import options
from anygemm_builder.model.config import Config, Extra
from anygemm_builder.model.target import Target
from anygemm_builder.problem.matrix import KEPT
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import slice_count
from anygemm_builder.problem.workspace import Workspace


@dataclass(frozen=True)
class Candidate:
    """A config and its mainloop, with either a score or the reason why it was refused."""

    config: Config
    mainloop: Mainloop
    score: float | None = None
    """The estimated time in seconds, helper passes included. None if it refused."""
    refusal: str | None = None

    def __repr__(self) -> str:
        return f"{self.config}: {self.refusal if self.score is None else f'{self.score * 1e6:.1f} us'}"


def candidates_of(mainloop: Mainloop, problem: Problem, request: Config, target: Target) -> Iterator[Candidate]:
    """Every completion of `request` by this mainloop, scored or refused."""
    request = request.completed(mainloop=mainloop.name)
    never_swaps = problem.is_convolution and not mainloop.swaps_convolutions
    refusal = Refusal("in a convolution swap can only be False") if never_swaps and request.swap else None
    if refusal := refusal or mainloop.refuses(problem, target) or _extra_refusal(mainloop, request):
        yield Candidate(request, mainloop, refusal=refusal.reason)
        return
    for swap in options(request.swap, [False] if never_swaps else mainloop.swaps(problem)):
        turned = problem.transposed() if swap else problem
        if refusal := _atoms_refusal(mainloop, request.atom, turned, target):
            yield Candidate(request, mainloop, refusal=refusal.reason)
            continue
        for repack in options(request.repack, _repacks(mainloop, turned)):
            arrangement = _Arrangement(mainloop, turned, repack, target)
            for extra in _extras(mainloop, request):
                arranged = request.completed(swap=swap, repack=repack, extra=extra)
                yield from map(arrangement.judge, mainloop.configs(arrangement.problem, target, arranged))


def rules_accept(mainloop: Mainloop, config: Config, problem: Problem, target: Target) -> bool:
    """Whether the rules accept a complete config, which was chosen for another problem of the same types."""
    choice = cast(Choice, config)
    if mainloop.refuses(problem, target):
        return False
    turned = problem.transposed() if config.swap else problem
    return _Arrangement(mainloop, turned, choice.repack, target).cost(choice)[0] is None


def _extra_refusal(mainloop: Mainloop, request: Config) -> Refusal | None:
    for name, value in request.extra.items():
        if name not in mainloop.extra_fields:
            return Refusal(f"it has no extra field {name!r}")
        if value not in (allowed := mainloop.extra_fields[name]):
            return Refusal(f"{name} is {value!r}, but can only be {' or '.join(map(repr, allowed))}")
    return None


def _extras(mainloop: Mainloop, request: Config) -> Iterator[Extra]:
    """Each combination of values for the mainloop's own fields that agrees with the request."""
    names = sorted(mainloop.extra_fields)
    for values in product(*(mainloop.extra_fields[name] for name in names)):
        extra = Extra(zip(names, values, strict=True))
        if request.extra.items() <= extra.items():
            yield extra


def _atoms_refusal(mainloop: Mainloop, name: str | None, problem: Problem, target: Target) -> Refusal | None:
    """Why none of the mainloop's atoms, or none of that name, takes the problem."""
    atoms = [each for each in mainloop.records if name in (None, each.name)]
    of_right_types = [each for each in atoms if each.staged(problem)]
    if atoms and name and not of_right_types and (able := mainloop.usable_atoms(problem, target)):
        return Refusal(f"{atoms[0].refuses(problem, ())} under the name {name!r}; try {able[0].name!r}")
    reasons = [each.refuses(problem, mainloop.features(target)) for each in of_right_types or atoms[:1]]
    return Refusal("; ".join(map(str, reasons))) if reasons and all(reasons) else None


def _repacks(mainloop: Mainloop, problem: Problem) -> Iterable[tuple[bool, bool]]:
    def choices(side: int, operand: Operand) -> tuple[bool, ...]:
        return (False, True) if problem.may_repack(side) and mainloop.gains_from_repack(problem, operand) else (False,)

    return product(choices(0, problem.a), choices(1, problem.b))


class _Arrangement:
    """A problem after one choice of swap and repack, against which many configs are judged."""

    def __init__(self, mainloop: Mainloop, problem: Problem, repack: tuple[bool, bool], target: Target) -> None:
        self.mainloop, self.target = mainloop, target
        workspace = Workspace()
        self.problem, copies = mainloop.prepared(problem, repack, workspace, target)
        self.repack_bytes = workspace.size
        copies = [each for each in copies if each.destination.argument != KEPT]  # those are made only once
        moved = [each.source.footprint(each.batch) + each.destination.footprint(each.batch) for each in copies]
        self.repack_seconds = sum(pass_seconds(size, target) for size in moved)

    @cached_property
    def _split(self) -> tuple[Problem, int]:
        """The problem that the mainloop computes if K is split, and the bytes of one slice's sums."""
        workspace = Workspace()
        return self.problem.partial_sums(self.problem.room_for_partial_sums(1, workspace)), workspace.size

    def judge(self, config: Config) -> Candidate:
        choice = cast(Choice, config)
        refusal, problem, helper_seconds = self.cost(choice)
        if refusal:
            return Candidate(config, self.mainloop, refusal=refusal.reason)
        seconds = self.mainloop.seconds(choice, problem, self.target) * (2 if problem.repeats_tiles else 1)
        return Candidate(config, self.mainloop, helper_seconds + seconds)

    def cost(self, config: Choice) -> tuple[Refusal | None, Problem, float]:
        """Three things: the config's refusal or None, the mainloop's problem, and the time of the helper passes."""
        problem, workspace_bytes, helper_seconds = self.problem, self.repack_bytes, self.repack_seconds
        if (slices := slice_count(problem.k, config.tile[2], config.split_k)) > 1:
            if not problem.sink.takes_partial_sums:
                return Refusal("the sink needs whole sums, so K cannot be split"), problem, 0
            problem, slice_bytes = self._split
            workspace_bytes += slices * slice_bytes
            helper_seconds += pass_seconds(slices * slice_bytes, self.target)
        return self._refusal(config, problem, workspace_bytes), problem, helper_seconds

    def _refusal(self, config: Choice, problem: Problem, workspace_bytes: int) -> Refusal | None:
        mainloop, target = self.mainloop, self.target
        if reason := problem.sink.refuses_store(config.store):
            return Refusal(f"store is {config.store!r}, but {reason}")
        if problem.tile_bytes and not mainloop.has_room_for_tiles:
            return Refusal("it has no room for a Pair's second product, or for a reduction down the columns")
        if refusal := mainloop.refuses_atom(mainloop.atom_named(config.atom, problem), config, problem, target):
            return refusal
        for rule in mainloop.rules:
            if refusal := rule(config, problem, target):
                return refusal
        if workspace_bytes > target.workspace_bytes:
            return Refusal(f"needs {workspace_bytes} bytes of workspace; the limit is {target.workspace_bytes}")
        return None
