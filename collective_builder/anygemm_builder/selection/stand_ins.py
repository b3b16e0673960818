"""Kernels that give the same bits as each other, so that whichever of them has been compiled can run a call.

The bits of a result depend on the order in which its terms are added. For a given problem, that order is settled by
the best of a few general configs. Any other config with the same order may then take that one's place.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, cast

from anygemm_builder.mainloops.contract import Choice
from anygemm_builder.model.config import Config
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.tiling import slice_depth

from .builder import CollectiveBuilder
from .candidates import Candidate, rules_accept

CLOSE = 1.12
"""A kernel that takes at most this many times as long as another is not worth waiting for a compiler to replace."""
_SLACK_SECONDS = 2e-6
_WIDEST_TILE = 256


def order_of(candidate: Candidate, problem: Problem) -> Hashable:
    """What the bits of the result depend on. Two candidates with equal orders give equal bits."""
    config = cast(Choice, candidate.config)
    depth = min(problem.k, slice_depth(problem.k, config.tile[2], config.split_k))
    # Where groups differ in K, each one's slices are cut from its own slabs.
    slices = (depth, config.tile[2]) if depth < problem.k and problem.is_listed else depth
    padding = config.repack[config.swap] if problem.a.indirect else None  # a repack may put zeros between the terms
    own = candidate.mainloop.sum_order(config, problem)
    if any(each.is_rounded for each in problem.sink.reductions):  # every field bears on a reduction's order
        return candidate.config
    return config.mainloop, config.atom, config.extra, config.accumulation, slices, padding, own


class StandIns(NamedTuple):
    """The general candidates that add in a problem's order, the best first."""

    problem: Problem
    candidates: list[Candidate]

    @staticmethod
    def of(builder: CollectiveBuilder, problem: Problem) -> "StandIns":
        general = builder.general_candidates(problem)
        order = general and order_of(_leader(general, problem), problem)
        return StandIns(problem, [each for each in general if order_of(each, problem) == order])

    def within(self, factor: float) -> list[Candidate]:
        """The candidates whose estimate is at most `factor` times the best one's."""
        limit = factor * (self.candidates[0].score or 0) + _SLACK_SECONDS if self.candidates else 0
        return [each for each in self.candidates if (each.score or 0) <= limit]

    def fitted(self, candidate: Candidate, builder: CollectiveBuilder, problem: Problem) -> Candidate | None:
        """Adjusts one of the candidates to a problem of about the same size. None if the rules then refuse it."""
        if problem == self.problem:
            return candidate
        config = candidate.mainloop.resized(candidate.config, self.problem, problem)
        if not rules_accept(candidate.mainloop, config, problem, builder.target):
            return None
        return Candidate(config, candidate.mainloop, (candidate.score or 0) * problem.flops / self.problem.flops)


def _leader(general: list[Candidate], problem: Problem) -> Candidate:
    """The candidate whose order a problem gets.

    A general config may split K only because its few tiles cut a large result badly. Then some other tile does better
    with no split at all, so an unsplit config leads if it is close.
    """
    limit = (general[0].score or 0) * (CLOSE if min(problem.m, problem.n) > _WIDEST_TILE else 1)
    return next((each for each in general if each.config.split_k == 1 and (each.score or 0) <= limit), general[0])


def best_like(builder: CollectiveBuilder, problem: Problem, given: Candidate) -> Candidate:
    """The best of all the candidates that give the same bits as the given one."""
    config, order = given.config, order_of(given, problem)
    alike = Config(mainloop=config.mainloop, atom=config.atom, split_k=config.split_k)
    found: Iterable[Candidate] = builder.candidates(problem, alike)
    return next((each for each in found if each.score is not None and order_of(each, problem) == order), given)
