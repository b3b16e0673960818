"""Lists each mainloop's candidates, lets each refuse with a reason, and scores the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import cast

from anygemm_builder.codegen.passes import pass_seconds
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.mainloops.contract import Choice, Mainloop, Refusal, options
from anygemm_builder.mainloops.universal_cpu import UniversalCpu
from anygemm_builder.mainloops.universal_gpu import UniversalGpu
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentTypeError, ConfigError
from anygemm_builder.model.target import Target
from anygemm_builder.operations.lowering import lower, partial_products, repacked
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import slice_count
from anygemm_builder.problem.workspace import Workspace

PORTABLE: tuple[Mainloop, ...] = (UniversalCpu(), UniversalGpu())
"""The two shapes of the `universal` mainloop, which need nothing of a back end but its platform header."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    mainloop: Mainloop
    score: float | None = None
    """The estimated time in seconds, helper passes included. None if it refused."""
    refusal: str | None = None

    def __repr__(self) -> str:
        return f"{self.config}: {self.refusal if self.score is None else f'{self.score * 1e6:.1f} us'}"


class CollectiveBuilder:
    def __init__(self, target: Target, mainloops: Sequence[Mainloop] = PORTABLE) -> None:
        self.target = target
        self.mainloops = tuple(mainloops)

    def candidates(self, problem: Problem, config: Config | None = None) -> list[Candidate]:
        """Every completion of `config`: the best first, and those that refused last."""
        request = problem.constrain(config or Config(), self.target)
        if problem.needs_f64 and not self.target.f64:
            raise ArgumentTypeError(f"{self.target.name} has no f64 (double precision); convert the arrays to float32")
        offered = (*self.mainloops, *problem.own_mainloops())
        named = [each for each in offered if request.mainloop in (None, each.name)]
        if not named:
            names = " and ".join(dict.fromkeys(repr(each.name) for each in offered))
            raise ConfigError(f"{self.target.name} has no mainloop {request.mainloop!r}; it has {names}")
        able = [each for each in named if request.atom is None or request.atom in each.atoms]
        if not able:
            atoms = ", ".join(repr(atom) for each in named for atom in each.atoms)
            raise ConfigError(
                f"there is no atom {request.atom!r} for {config} on {self.target.name}; there are {atoms}"
            )
        found = [
            candidate for mainloop in able for candidate in self._completions(mainloop, _non_empty(problem), request)
        ]
        return sorted(found, key=lambda candidate: (candidate.score is None, candidate.score or 0))

    def choose(self, problem: Problem, config: Config | None = None) -> Candidate:
        candidates = self.candidates(problem, config)
        if candidates[0].score is None:
            reasons = Counter(f"{each.config.mainloop}: {each.refusal}" for each in candidates)
            listed = "".join(f"\n  {reason}" for reason, _ in reasons.most_common(6))
            what = f"run {problem} on {self.target.name}:{listed}"
            if not (config and config.given()):
                raise ConfigError(f"No kernel can {what}")
            raise ConfigError(f"{config} cannot {what}\nLeave a field out for the builder to choose.")
        return candidates[0]

    def accepts(self, problem: Problem, config: Config) -> Candidate | None:
        """The best completion of `config`, or None if there is none."""
        try:
            return self.choose(problem, config)
        except ConfigError:
            return None

    def schedule(self, problem: Problem, candidate: Candidate) -> Schedule:
        return lower(problem, candidate.mainloop, cast(Choice, candidate.config), self.target)

    def _completions(self, mainloop: Mainloop, problem: Problem, request: Config) -> Iterator[Candidate]:
        request = request.completed(mainloop=mainloop.name)
        if refusal := mainloop.refuses(problem, self.target):
            yield Candidate(request, mainloop, refusal=refusal.reason)
            return
        for swap in options(request.swap, mainloop.swaps(problem)):
            turned = problem.transposed() if swap else problem
            gains = [
                turned.may_repack(i) and mainloop.gains_from_repack(turned, x)
                for i, x in enumerate((turned.a, turned.b))
            ]
            each = [(False, True) if gain else (False,) for gain in gains]
            for repack in options(request.repack, product(each[0], each[1])):
                arrangement = _Arrangement(mainloop, turned, repack, self.target)
                for config in mainloop.configs(
                    arrangement.problem, self.target, request.completed(swap=swap, repack=repack)
                ):
                    yield arrangement.judge(config)


class _Arrangement:
    """A problem after one choice of swap and repack, against which many configs are judged."""

    def __init__(self, mainloop: Mainloop, problem: Problem, repack: tuple[bool, bool], target: Target) -> None:
        self.mainloop, self.target = mainloop, target
        workspace = Workspace()
        self.problem, copies = repacked(problem, mainloop, repack, workspace)
        self.repack_bytes = workspace.size
        self.repack_seconds = sum(
            pass_seconds(each.source.footprint(each.batch) + each.destination.footprint(each.batch), target)
            for each in copies
        )
        workspace = Workspace()
        self.partial = partial_products(self.problem, 1, workspace)
        self.slice_bytes = workspace.size

    def judge(self, config: Config) -> Candidate:
        choice = cast(Choice, config)
        slices = slice_count(self.problem.k, choice.tile[2], choice.split_k)
        problem, partial_bytes = (self.partial, slices * self.slice_bytes) if slices > 1 else (self.problem, 0)
        for rule in self.mainloop.rules:
            if refusal := rule(choice, problem, self.target):
                return Candidate(config, self.mainloop, refusal=refusal.reason)
        if refusal := self._workspace_fits(self.repack_bytes + partial_bytes):
            return Candidate(config, self.mainloop, refusal=refusal.reason)
        seconds = self.repack_seconds + self.mainloop.seconds(choice, problem, self.target)
        return Candidate(
            config, self.mainloop, seconds + (pass_seconds(partial_bytes, self.target) if slices > 1 else 0)
        )

    def _workspace_fits(self, size: int) -> Refusal | None:
        if size > self.target.workspace_bytes:
            return Refusal(f"needs {size} bytes of workspace; the limit is {self.target.workspace_bytes}")
        return None


def _non_empty(problem: Problem) -> Problem:
    """An empty problem launches no mainloop, but still gets a config: that of the same problem with extents of 1."""
    if problem.flops:
        return problem
    m, n, k = (max(1, extent) for extent in (problem.m, problem.n, problem.k))
    return replace(
        problem,
        a=replace(problem.a, rows=m, cols=k),
        b=replace(problem.b, rows=n, cols=k),
        batch=tuple(max(1, extent) for extent in problem.batch),
    )
