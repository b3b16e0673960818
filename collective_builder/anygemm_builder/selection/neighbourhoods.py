"""Groups problems that differ only a little in size, so that one decision serves them all."""

import math
from typing import NamedTuple

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.dtypes import DType
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Problem, Scalar
from anygemm_builder.problem.quantized import Codes

_MOST_ROWS = 2**14
"""Past this, more rows seldom change the choice of a kernel."""
_MINOR, _MAJOR, _BATCH = 2**10, 2**20, 2**30
"""The rounded values of a matrix's shorter stride, of its longer one, and of a stride between matrices."""


def _rounded_up(extent: int, bits: int) -> int:
    """The least number from `extent` up that has only so many significant bits."""
    dropped = max(0, extent.bit_length() - bits)
    return -(-extent >> dropped) << dropped


def _rounded_line(length: int) -> int:
    """Rounds an extent along which results are written. Its alignment is kept, as that decides the store."""
    if length <= 64:
        return length
    return _rounded_up(length, 3) - 16 + math.gcd(length, 16)


def _rounded_stride(stride: int, stand_in: int) -> int:
    """A stride with the same sign and alignment. Strides of 0 and 1 stay as they are."""
    if -1 <= stride <= 1:
        return stride
    rounded = stand_in + math.gcd(stride, 16) % 16
    return rounded if stride > 0 else -rounded


class _Layout(NamedTuple):
    """A `Matrix` without its extents, and with its strides rounded."""

    argument: int
    dtype: DType
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    alignment: int

    @staticmethod
    def of(matrix: Matrix) -> "_Layout":
        row, col = matrix.row_stride, matrix.col_stride
        for_row, for_col = (_MAJOR, _MINOR) if abs(col) <= abs(row) else (_MINOR, _MAJOR)
        batch = tuple([_rounded_stride(each, _BATCH) for each in matrix.batch_strides])
        row, col = _rounded_stride(row, for_row), _rounded_stride(col, for_col)
        return _Layout(matrix.argument, matrix.dtype, row, col, batch, matrix.alignment)

    def matrix(self, rows: int, cols: int) -> Matrix:
        """A matrix of this layout. As in a real call, a single row gets a stride of 0."""
        strides = self.row_stride if rows > 1 else 0, self.col_stride
        return Matrix(self.argument, self.dtype, rows, cols, *strides, self.batch_strides, self.alignment)

    def with_rows_of(self, length: int) -> "_Layout":
        """The layout of a single row, as it would be if more rows of this length followed."""
        return self._replace(row_stride=self.row_stride or _rounded_stride(length, _MAJOR))


class Neighbourhood(NamedTuple):
    """The plain products with the same types, layouts and epilogue, and extents that round to the same numbers."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    a: _Layout
    b: _Layout | Codes
    """A quantised B is kept as it is, and with it the exact N and K."""
    inputs: tuple[_Layout | Scalar, ...]
    outputs: tuple[_Layout, ...]
    accumulator: DType
    epilogue: Graph
    precision: str
    aliased: bool
    batch_invariant: bool
    constant_side: int | None

    @staticmethod
    def of(problem: Problem) -> "Neighbourhood":
        """The neighbourhood of a plain product. M changes the most often in a program, so it is rounded the most."""
        a, b, outputs = problem.a.matrix, problem.b.matrix, problem.outputs
        return Neighbourhood(
            _rounded_up(a.rows, 2) if outputs[0].row_major else _rounded_line(a.rows),
            b.rows if problem.b.codes else _rounded_line(b.rows),
            a.cols if problem.b.codes else _rounded_up(a.cols, 3),
            tuple([_rounded_up(extent, 2) for extent in problem.batch]),
            _Layout.of(a),
            problem.b.codes or _Layout.of(b),
            tuple([_Layout.of(each) if isinstance(each, Matrix) else each for each in problem.inputs]),
            tuple(map(_Layout.of, outputs)),
            problem.accumulator,
            problem.epilogue,
            problem.precision,
            problem.aliased,
            problem.batch_invariant,
            problem.constant_side,
        )

    def typical(self) -> Problem:
        """The problem that decides for all of them. It has the largest extents, and is never run."""
        m, n, k = self.m, self.n, self.k
        return Problem(
            a=Operand(self.a.matrix(m, k)),
            b=Operand(self.b if isinstance(self.b, Codes) else self.b.matrix(n, k)),
            batch=self.batch,
            accumulator=self.accumulator,
            epilogue=self.epilogue,
            inputs=tuple(each.matrix(m, n) if isinstance(each, _Layout) else each for each in self.inputs),
            outputs=tuple(each.matrix(m, n) for each in self.outputs),
            precision=self.precision,
            aliased=self.aliased,
            batch_invariant=self.batch_invariant,
            constant_side=self.constant_side,
        )

    def at_every_m(self) -> list["Neighbourhood"]:
        """The neighbourhoods that the same call falls in as only M changes, from the largest M down."""
        a, outputs = self.a, self.outputs
        if self.m == 1:
            a, outputs = a.with_rows_of(self.k), tuple(each.with_rows_of(self.n) for each in outputs)
        heights = {_rounded_up(step << shift, 2) for step in (1, 3) for shift in range(_MOST_ROWS.bit_length())}
        wanted = sorted((m for m in heights if m <= _MOST_ROWS), reverse=True)
        return [self._replace(m=m, a=a, outputs=outputs) for m in wanted]
