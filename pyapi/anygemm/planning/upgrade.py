"""Moves a call that is often repeated from a general kernel to the best one, without waiting for a compiler."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from anygemm import _core
from anygemm.compilation import kernels
from anygemm_builder.selection.stand_ins import best_like

from . import choice
from .blueprint import Blueprint
from .request import Request

_FIRST_REVIEW = 4
"""After how many calls a variant first looks for a better kernel."""
_MOST_CALLS_BETWEEN_REVIEWS = 64
_WORTHWHILE = 0.98
"""The best kernel is compiled only if its estimate is under this share of the general one's."""


class _Allowance:
    """Limits the time that searches take from the caller to a small share of the time that passes."""

    SHARE, MOST_SECONDS = 0.03, 0.1

    def __init__(self) -> None:
        self._seconds, self._counted_to = self.MOST_SECONDS, time.monotonic()

    def is_left(self) -> bool:
        now = time.monotonic()
        self._seconds = min(self.MOST_SECONDS, self._seconds + self.SHARE * (now - self._counted_to))
        self._counted_to = now
        return self._seconds > 0

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds


_allowance = _Allowance()


class Better(NamedTuple):
    """A blueprint with a faster kernel, which is ready to be loaded."""

    blueprint: Blueprint
    images: kernels.Images
    """Those of its kernels that were compiled for it."""


class Upgrade:
    """The search for one variant's best kernel, and its compile. Each `advance` takes a step, and never waits."""

    def __init__(self, request: Request) -> None:
        self.calls_to_review = _FIRST_REVIEW
        """How many calls should pass before the next `advance`. It is 0 once there is nothing more to do."""
        self._request = request
        self._best: Blueprint | None = None
        self._compile: Future[kernels.Images] | None = None

    def advance(self, arguments: _core.Arguments) -> Better | None:
        """Takes the next step of the search or the compile. Returns the better kernel once that is ready."""
        self.calls_to_review = min(2 * self.calls_to_review, _MOST_CALLS_BETWEEN_REVIEWS)
        if self._best is None and _allowance.is_left():
            start = time.monotonic()
            self._search(arguments)
            _allowance.spend(time.monotonic() - start)
        if self._best is None or (images := self._images(self._best)) is None:
            return None
        choice.forget()
        return Better(self._best, images)

    def _search(self, arguments: _core.Arguments) -> None:
        blueprint = Blueprint(self._request, arguments, None, runnable=True, planned=False)
        if blueprint.provisional:
            builder, problem = blueprint.builder, blueprint.problem
            best = best_like(builder, problem, blueprint.candidate)
            general = builder.accepts(problem, blueprint.candidate.config)
            if general is None or (best.score or 0) < _WORTHWHILE * (general.score or 0):
                blueprint.choose(best, tuned=False)
            blueprint.provisional = False
        self._best = blueprint

    def _images(self, best: Blueprint) -> kernels.Images | None:
        assert best.device is not None
        if self._compile is None:
            if kernels.at_hand(best.device, best.schedule):
                return {}
            self._compile = kernels.compile_in_background(best.device, best.schedule)
        if self._compile is None or not self._compile.done():
            return None
        if self._compile.exception():  # such as too little memory. The general kernel is still right.
            self.calls_to_review = 0
            return None
        return self._compile.result()
