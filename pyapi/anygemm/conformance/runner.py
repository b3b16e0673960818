"""The stages in order, and what is told of the first to fail."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from anygemm_builder.model.errors import Error

from . import convolution, epilogues, grouped, known_cases, nearest, platform, products
from .accuracy import Failure
from .subject import Case, Subject

STAGES: dict[str, Sequence[Callable[[Subject], None]]] = {
    "launch": [platform.launch],
    "barrier": [platform.barrier],
    "copies": [platform.copies],
    "atom": [products.one_tile],
    "gemm": [products.layouts],
    "edges": [
        products.edges,
        products.random_strides,
        products.split_k,
        products.candidates,
        known_cases.sizes,
        known_cases.layout,
    ],
    "types": [products.floats, products.integers, products.fp8, products.mixed_types, known_cases.precision],
    "epilogue": [epilogues.known_cases, epilogues.activations, epilogues.random_expressions],
    "grouped": [grouped.scatter, grouped.stacked, grouped.listed, grouped.accumulation],
    "nearest": [nearest.known_cases, nearest.shapes, nearest.metrics],
    "convolution": [convolution.implicit, convolution.stencil],
}
"""Each relies only on those before it. A quick run takes the first check of each."""


@dataclass(frozen=True)
class Outcome:
    subject: str
    stage: str
    failure: str | None = None
    smallest_case: str | None = None
    tile: tuple[int, ...] | None = None
    rows_in_tile: list[int] | None = None
    """In which rows of their tiles the wrong elements are."""
    cols_in_tile: list[int] | None = None

    def __str__(self) -> str:
        lines = [f"{self.subject:28}{self.stage:13}{'FAILED' if self.failure else 'ok'}"]
        lines += [f"  {self.failure}"] if self.failure else []
        lines += [f"  smallest failing case: {self.smallest_case}"] if self.smallest_case else []
        if self.tile and self.rows_in_tile and self.cols_in_tile:
            where = f"rows {_ranges(self.rows_in_tile)}; columns {_ranges(self.cols_in_tile)}"
            lines.append(f"  errors within the {self.tile[0]}x{self.tile[1]} tile: {where}")
        return "\n".join(lines)


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _shrunk(subject: Subject, failure: Failure) -> Failure:
    """The same fault, in a case from which nothing more can be taken."""

    def still_fails(**changes: Any) -> bool:
        nonlocal failure
        try:
            subject.check(replace(failure.case, **changes))
        except Failure as smaller:
            failure = smaller
            return True
        return False

    usual = Case(0, 0, 0)
    for name in ("exact", "batches", "alpha", "beta", "layouts"):
        if getattr(failure.case, name) != getattr(usual, name):
            still_fails(**{name: getattr(usual, name)})
    for name in "kmn":
        step = getattr(failure.case, name) - 1
        while step:
            if not (getattr(failure.case, name) > step and still_fails(**{name: getattr(failure.case, name) - step})):
                step //= 2
    return failure


def _diagnosis(subject: Subject, stage: str, error: Exception) -> Outcome:
    if not isinstance(error, Failure):
        return Outcome(str(subject), stage, f"{type(error).__name__}: {error}")
    failure = _shrunk(subject, error) if error.case else error
    outcome = Outcome(str(subject), stage, str(failure), failure.case and str(failure.case))
    is_tiled = failure.case or stage in ("edges", "types", "epilogue")
    if not is_tiled or failure.wrong is None or failure.wrong.shape[1] < 2:
        return outcome
    a_type, b_type = (failure.case and failure.case.types) or (subject.dtype, subject.dtype)
    tile = subject.config(a_type, b_type, failure.case.precision if failure.case else "ieee").tile
    assert tile is not None
    rows, cols = (np.unique(failure.wrong[:, axis - 2] % tile[axis]).tolist() for axis in (0, 1))
    return replace(outcome, tile=tile, rows_in_tile=rows, cols_in_tile=cols)


def run(subjects: Sequence[Subject], stages: Iterable[str] = STAGES, quick: bool = False) -> Iterator[Outcome]:
    """Takes every subject through one stage after another. It ends with the first failure."""
    for stage in stages:
        for subject in subjects:
            try:
                for check in STAGES[stage][: 1 if quick else None]:
                    check(subject)
            except (Failure, Error) as error:
                yield _diagnosis(subject, stage, error)
                return
            yield Outcome(str(subject), stage)
