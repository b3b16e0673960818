"""The collective builder, with the mainloops that the target's back end offers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import cast

from anygemm.backends import registry
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.mainloops.contract import Choice, Mainloop
from anygemm_builder.mainloops.universal_matrix import software_mainloops
from anygemm_builder.model.target import Target
from anygemm_builder.operations.schedules import schedule_of
from anygemm_builder.problem.problem import Problem
from anygemm_builder.selection import builder
from anygemm_builder.selection.candidates import Candidate


class CollectiveBuilder(builder.CollectiveBuilder):
    """Chooses kernels for a `Target`, or for the name of one such as "sm90". It needs no device."""

    def __init__(self, target: Target | str, mainloops: Sequence[Mainloop] | None = None) -> None:
        target = registry.target_named(target)
        if mainloops is None:
            mainloops = registry.backend_named(target.backend).mainloops(target) if target.backend else builder.PORTABLE
            mainloops = (*mainloops, *software_mainloops(target))
        super().__init__(target, mainloops)

    def schedule(self, problem: Problem, candidate: Candidate) -> Schedule:
        """The launches that compute the problem with this candidate."""
        schedule = schedule_of(problem, candidate.mainloop, cast(Choice, candidate.config), self.target)
        return replace(schedule, seconds=candidate.score or 0)


@lru_cache(maxsize=32)
def builder_for(target: Target) -> CollectiveBuilder:
    """One builder for each target, so that what is cached for it can be found again."""
    return CollectiveBuilder(target)
