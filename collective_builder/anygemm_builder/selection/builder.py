"""The collective builder: it gathers every mainloop's candidates, and takes the one with the best score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from anygemm_builder.mainloops.contract import Mainloop
from anygemm_builder.mainloops.universal_cpu import UniversalCpu
from anygemm_builder.mainloops.universal_gpu import UniversalGpu
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentTypeError, ConfigError
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from .candidates import Candidate, candidates_of

PORTABLE: tuple[Mainloop, ...] = (UniversalCpu(), UniversalGpu())
"""The shapes of the `universal` mainloop that need nothing of a back end but its platform header."""


class CollectiveBuilder:
    """Chooses a config for a problem, from the mainloops that compete on one target."""

    def __init__(self, target: Target, mainloops: Sequence[Mainloop] = PORTABLE) -> None:
        self.target = target
        self.mainloops = tuple(mainloops)
        self.rounds_extents = all(each.suits_neighbours for each in self.mainloops)
        """Whether one decision may serve problems of about the same size."""

    def candidates(self, problem: Problem, config: Config | None = None) -> list[Candidate]:
        """Every completion of `config` for `problem`: the best first, and those that were refused last."""
        mainloops, request = self._offer(problem, config or Config())
        found: list[Candidate] = []
        for mainloop in mainloops:
            found += candidates_of(mainloop, _non_empty(problem), request, self.target)
        return sorted(found, key=lambda candidate: (candidate.score is None, candidate.score or 0))

    def general_candidates(self, problem: Problem) -> list[Candidate]:
        """The candidates for `problem` that use a general kernel, the best first. None of them was refused."""
        mainloops, request = self._offer(problem, Config())
        found: list[Candidate] = []
        for mainloop in mainloops:
            if found and mainloop.name in found[0].mainloop.supersedes(problem):
                continue
            for general in mainloop.general_configs(problem, self.target):
                completions = candidates_of(mainloop, problem, request.completed(**general.given()), self.target)
                found += (each for each in completions if each.score is not None)
        return sorted(found, key=lambda candidate: candidate.score or 0)

    def _offer(self, problem: Problem, config: Config) -> tuple[list[Mainloop], Config]:
        """The mainloops that compete for a problem, and `config` with the fields that the problem fixes."""
        request = problem.constrain(config, self.target)
        if problem.needs_f64 and not self.target.f64:
            raise ArgumentTypeError(f"{self.target.name} has no f64 (double precision); convert the arrays to float32")
        mainloops = self._mainloops_for(problem, request)
        return self._one_for_every_m(mainloops, problem, request) if problem.batch_invariant else (mainloops, request)

    def _one_for_every_m(
        self, mainloops: list[Mainloop], problem: Problem, request: Config
    ) -> tuple[list[Mainloop], Config]:
        """Narrows the choice for `batch_invariant` to one mainloop and one atom, whatever the extents are.

        They are the first mainloop that takes the problem's types, and its fastest atom.
        """
        able = [each for each in mainloops if each.batch_invariant]
        if not able:
            raise ConfigError(f"the {mainloops[0].name} mainloop does not offer batch_invariant=True; choose another")
        is_shaped = request.tile or request.block or request.loaders
        for mainloop in able:
            if is_shaped and mainloop is not able[-1] and not self._has_config(mainloop, problem, request):
                continue
            atoms = [each for each in mainloop.usable_atoms(problem, self.target) if request.atom in (None, each.name)]
            if atoms and not mainloop.refuses(problem, self.target):
                if problem.accumulator.is_integer:  # integer sums are the same in any order
                    return [mainloop], request
                if is_shaped:  # only a plain atom is sure to take the caller's tile, block or loaders
                    atoms = [each for each in atoms if each.types is None] or atoms
                return [mainloop], request.completed(atom=max(atoms, key=lambda atom: atom.rate or 0).name)
        return able, request  # none takes the problem, and each will say why

    def _has_config(self, mainloop: Mainloop, problem: Problem, request: Config) -> bool:
        unsplit = request.completed(split_k=1, repack=request.repack or (False, False))
        return any(not each.refusal for each in candidates_of(mainloop, _non_empty(problem), unsplit, self.target))

    def _mainloops_for(self, problem: Problem, request: Config) -> list[Mainloop]:
        """The mainloops that have the requested name and atom."""
        offered = (*self.mainloops, *problem.own_mainloops())
        named = [each for each in offered if request.mainloop in (None, each.name)]
        if not named:
            names = " and ".join(dict.fromkeys(repr(each.name) for each in offered))
            raise ConfigError(f"{self.target.name} has no mainloop {request.mainloop!r}; it has {names}")
        able = [each for each in named if request.atom is None or request.atom in each.atom_names]
        if not able:
            atoms = ", ".join(repr(atom) for each in named if not each.in_software for atom in each.atom_names)
            raise ConfigError(
                f"there is no atom {request.atom!r} for {request} on {self.target.name}; there are {atoms}"
            )
        return [each for each in able if each.is_wanted(request)] or able

    def choose(self, problem: Problem, config: Config | None = None) -> Candidate:
        """The best completion of `config` for `problem`. If there is none, a `ConfigError` says why."""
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
        """The best completion of `config` for `problem`, or None if there is none."""
        try:
            return self.choose(problem, config)
        except ConfigError:
            return None


def _non_empty(problem: Problem) -> Problem:
    """An empty problem launches no mainloop, but still gets a config: that of the same problem with extents of 1."""
    if problem.flops:
        return problem
    m, n, k = (max(1, extent) for extent in (problem.m, problem.n, problem.k))
    return replace(
        problem,
        a=replace(problem.a, matrix=replace(problem.a.matrix, rows=m, cols=k)),
        b=replace(problem.b, matrix=replace(problem.b.matrix, rows=n, cols=k)),
        batch=tuple(max(1, extent) for extent in problem.batch),
    )
