"""What one stage found on one subject, and where in a tile its wrong elements were."""

import textwrap
from dataclasses import dataclass, field
from itertools import groupby

from anygemm.plugin import Atom

from .accuracy import Array, Failure, atom_of
from .case import shrunk
from .subject import Subject


@dataclass
class Outcome:
    subject: str
    stage: str
    failure: str | None = None
    smallest_case: str | None = None
    tile: tuple[int, ...] | None = None
    rows_in_tile: list[int] | None = None
    cols_in_tile: list[int] | None = None
    lanes: dict[str, list[int]] = field(default_factory=dict)
    """For each of the atom's layouts, the lanes that hold the wrong sums or their last terms."""
    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each check that did not run."""

    def diagnose(self, subject: Subject, check: str, error: Exception) -> None:
        """Records a failure. A generated product is first shrunk."""
        if isinstance(error, Failure) and error.case:
            error = shrunk(subject, error)
            self.smallest_case = str(error.case)
        self.failure = (
            f"{check}: {error}" if isinstance(error, Failure) else f"{check}: {type(error).__name__}: {error}"
        )
        if not isinstance(error, Failure) or error.wrong is None or error.wrong.shape[1] < 2:
            return
        if error.case or self.stage in ("edges", "epilogue"):
            config = error.plan.config if error.case else subject.config()
            wrong = error.wrong[:, [-1, -2] if config.swap else [-2, -1]]  # as the kernel sees them
            self.tile = config.tile
            self.rows_in_tile, self.cols_in_tile = (sorted(set(x)) for x in (wrong % config.tile[:2]).T.tolist())
            self.lanes = lanes_holding(atom_of(error.plan), wrong, error.case.k - 1) if error.case else {}

    def __str__(self) -> str:
        lines = [f"passed: {', '.join(self.passed)}"] if self.stage == "atom" and self.passed else []
        for reason in dict.fromkeys(self.skipped.values()):
            lines.append(
                f"skipped: {', '.join(name for name, why in self.skipped.items() if why == reason)} ({reason})"
            )
        lines = [textwrap.fill(line, 120, subsequent_indent="    ") for line in lines]
        lines += [self.failure] if self.failure else []
        lines += [f"smallest failing case: {self.smallest_case}"] if self.smallest_case else []
        if self.tile and self.rows_in_tile and self.cols_in_tile:
            where = f"rows {_ranges(self.rows_in_tile)}; columns {_ranges(self.cols_in_tile)}"
            lines.append(f"errors within the {self.tile[0]}x{self.tile[1]} tile: {where}")
        lines += [f"lanes that hold their {name}: {_ranges(lanes)}" for name, lanes in self.lanes.items()]
        verdict = "FAILED" if self.failure else "ok" if self.passed else "skipped"
        return "\n  ".join([f"{self.subject:27} {self.stage:13}{verdict}", *lines])


def lanes_holding(atom: Atom, wrong: Array, k: int) -> dict[str, list[int]]:
    """Finds the lanes that hold the sums at these (row, column), and the elements of A and B that they take at `k`."""
    m, n, depth = atom.shape
    sums = {(row % m, col % n) for row, col in wrong.tolist()}
    places = {"sums": sums, "a": {(row, k % depth) for row, _ in sums}, "b": {(col, k % depth) for _, col in sums}}
    holders = {name: layout.holders() for name, layout in atom.layouts.items()}
    return {name: sorted({lanes[place] for place in places[name]}) for name, lanes in holders.items()}


def _ranges(numbers: list[int]) -> str:
    """Writes 1, 2, 3, 7 as "1-3, 7". Within a run, each number exceeds its position by the same amount."""
    runs = [list(run) for _, run in groupby(numbers, lambda number: number - numbers.index(number))]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
