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
    """Lists, scores and chooses the kernels for a problem. It needs no device, and compiles nothing.

    Args:
        target: A `Target`, or the name of one, such as "sm90".
        mainloops: The mainloops that compete. The default is those of the target's back end.

    Example:
        >>> spec = ag.TensorSpec((512, 512), "f32")
        >>> problem = ag.Plan(ag.gemm, (spec, spec), {}, "avx2").problem
        >>> builder = ag.CollectiveBuilder("avx2")
        >>> best = builder.choose(problem)
        >>> best.config == builder.candidates(problem)[0].config
        True
        >>> builder.general_candidates(problem)[0].config.mainloop
        'universal'
        >>> builder.accepts(problem, ag.Config(mainloop="sm90")) is None
        True
        >>> len(builder.schedule(problem, best).launches) >= 1
        True
    """

    def __init__(self, target: Target | str, mainloops: Sequence[Mainloop] | None = None) -> None:
        target = registry.target_named(target)
        if mainloops is None:
            mainloops = registry.backend_named(target.backend).mainloops(target) if target.backend else builder.PORTABLE
            mainloops = (*mainloops, *software_mainloops(target))
        super().__init__(target, mainloops)

    def schedule(self, problem: Problem, candidate: Candidate) -> Schedule:
        """Returns the launches that compute `problem` with `candidate`, which is one of its `candidates`."""
        schedule = schedule_of(problem, candidate.mainloop, cast(Choice, candidate.config), self.target)
        return replace(schedule, seconds=candidate.score or 0)


@lru_cache(maxsize=32)
def builder_for(target: Target) -> CollectiveBuilder:
    """One builder for each target, so that what is cached for it can be found again."""
    return CollectiveBuilder(target)
