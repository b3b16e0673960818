"""Hands each kind of problem to the function that knows its launches."""

from collections.abc import Callable
from typing import Any

from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.mainloops.contract import Choice, Mainloop
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from .grouped.lowering import lower_listed, lower_stacked
from .grouped.problem import Listing, Stacked
from .lowering import Lowering, lower_product
from .nearest.lowering import lower_nearest
from .nearest.problem import NearestProblem

_LOWERINGS: dict[type[Problem], Callable[[Any, Lowering], None]] = {
    Stacked: lower_stacked,
    Listing: lower_listed,
    NearestProblem: lower_nearest,
}
"""The operations that need other passes than a plain product does."""


def schedule_of(problem: Problem, mainloop: Mainloop, config: Choice, target: Target) -> Schedule:
    """The launches that compute a problem with this mainloop and config."""
    problem = mainloop.view(config, problem)
    lowering = Lowering(mainloop, config, target, problem)
    if problem.empty:
        lowering.reduce_nothing(problem)
    else:
        lower = _LOWERINGS.get(type(problem), lower_product)
        lower(problem.transposed() if config.swap else problem, lowering)
    return lowering.schedule()
