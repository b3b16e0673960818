"""What is to be computed, with nothing said about how."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from .dtypes import DType
from .graph import Graph
from .tensors import Matrix

PRECISIONS = ("ieee", "tf32", "tf32x3")


@dataclass(frozen=True)
class Scalar:
    """A number that the call supplies, and the type that the kernel receives it as."""

    argument: int
    dtype: DType


@dataclass(frozen=True)
class Problem:
    """`outputs = epilogue(a @ b.T, inputs)` for each matrix of a batch. `a` is (m, k) and `b` is (n, k)."""

    a: Matrix
    b: Matrix
    batch: tuple[int, ...]
    accumulator: DType
    epilogue: Graph
    inputs: tuple[Matrix | Scalar, ...]
    outputs: tuple[Matrix, ...]
    precision: str = "ieee"
    aliased: bool = False
    """Whether writing an output might change an input that has not been read yet."""

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.cols

    @cached_property
    def count(self) -> int:
        """The number of products in the batch."""
        return math.prod(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.count * self.m * self.n * self.k

    @cached_property
    def read_bytes(self) -> int:
        return self.a.footprint(self.batch) + self.b.footprint(self.batch)

    @cached_property
    def element_bytes(self) -> int:
        """What the epilogue moves for each element of the result."""
        whole = [m for m in self.inputs if isinstance(m, Matrix) and m.row_stride and m.col_stride]
        return sum(matrix.dtype.size for matrix in (*whole, *self.outputs))

    @cached_property
    def epilogue_work(self) -> int:
        return self.epilogue.work

    @property
    def needs_f64(self) -> bool:
        return any(dtype.needs_f64 for dtype in (self.a.dtype, self.b.dtype, *(n.dtype for n in self.epilogue.nodes)))

    def transposed(self) -> "Problem":
        """The same problem with the operands' roles swapped, so that rows become columns."""
        return replace(
            self,
            a=self.b,
            b=self.a,
            epilogue=self.epilogue.transposed(),
            inputs=tuple(each.transposed() if isinstance(each, Matrix) else each for each in self.inputs),
            outputs=tuple(output.transposed() for output in self.outputs),
        )

    def __str__(self) -> str:
        batch = f"{self.count} of " if self.count != 1 else ""
        a, b = "A" if self.a.row_major else "A.T", "B.T" if self.b.row_major else "B"
        outputs = ", ".join(str(output.dtype) for output in self.outputs)
        precision = "" if self.precision == "ieee" else f", {self.precision} allowed"
        return (
            f"{batch}{self.m}x{self.n}x{self.k} as {a} @ {b}: "
            f"{self.a.dtype} x {self.b.dtype}, summed in {self.accumulator}, to {outputs}{precision}"
        )
