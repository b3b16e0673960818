"""Plans a product for a few more rows than it has, so that the same launches serve a range of M."""

from dataclasses import replace
from typing import cast

from anygemm_builder.mainloops.contract import Choice
from anygemm_builder.model.config import Config
from anygemm_builder.model.shapes import round_up
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Rows
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem

_FEWEST_ROWS = 33
"""Below this, each M is planned by itself."""


def suits(problem: Problem) -> bool:
    """Whether the problem's M may be left open.

    It may not if results are written along M, because M's alignment then decides how they can be stored.
    """
    return problem.m >= _FEWEST_ROWS and all(each.row_major for each in problem.outputs)


def rows_around(m: int, target: Target) -> range:
    """The values of M to plan together with this one. They lie in one neighbourhood.

    On a CPU they are fewer, because its tiles are cut to share out exactly the work that there is.
    """
    bits = 4 if target.kind == "cpu" else 2
    step = max(16, 1 << (m - 1).bit_length() - bits)
    most = round_up(m, step)
    return range(most - step + 1, most + 1)


def in_as_many_tiles(rows: range, m: int, config: Config) -> range:
    """The values of M among `rows` that need as many tiles as `m` does, so that no tile is ever empty."""
    height = cast(Choice, config).tile[1 if config.swap else 0]
    most = round_up(m, height)
    return range(max(rows.start, most - height + 1), min(rows.stop, most + 1))


def with_rows(problem: Problem, most: int) -> Problem:
    """The plain product with M marked as open, and at most `most`. Each call fills in its own."""
    rows = Rows(most)
    return replace(
        problem,
        a=Operand(replace(problem.a.matrix, rows=rows)),
        inputs=tuple(replace(each, rows=rows) if isinstance(each, Matrix) else each for each in problem.inputs),
        outputs=tuple(replace(each, rows=rows) for each in problem.outputs),
    )
