"""What is to be computed, with nothing said about how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target

from .fields import Field, Slot
from .matrix import Matrix
from .tiling import Cut, Tiling
from .workspace import Workspace

if TYPE_CHECKING:
    from anygemm_builder.mainloops.contract import Mainloop

PRECISIONS = ("ieee", "tf32", "tf32x3")


@dataclass(frozen=True)
class Scalar:
    """A number that the call supplies, and the type that the kernel receives it as."""

    argument: int
    dtype: DType

    def field(self, name: str) -> Field:
        size = self.dtype.size
        return Field(name, self.dtype.cpp, bytes(size), size, (Slot(self.argument, scalar=self.dtype),))


class Copy(NamedTuple):
    purpose: str
    source: Matrix
    destination: Matrix
    batch: tuple[int, ...]


Layout = tuple[DType, bool]
"""Of a repacked operand: its type, and whether its lines run along K."""


@dataclass(frozen=True)
class Problem:
    """`outputs = epilogue(a @ b.T, inputs)` for each matrix of a batch. `a` is (m, k) and `b` is (n, k).

    The other operations are subclasses, which bring their own scheduler, operand or sink.
    """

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
    reserved: int = 0
    """The bytes at the start of the workspace that its matrices already refer to."""
    preparation: tuple[Copy, ...] = ()
    """What fills them."""

    headers: ClassVar[tuple[str, ...]] = ()
    """What its kernels include beside their mainloop."""
    ragged: ClassVar[tuple[bool, bool]] = (False, False)
    """Whether `m`, and whether `n`, is only typical of the products in the batch."""

    sink: ClassVar[str] = "Store<Params, Epilogue>"
    """The portable sink, which a mainloop may replace with a faster one unless it `reduces_rows`."""
    reduces_rows: ClassVar[bool] = False

    def sink_bytes(self, rows: int, owners: int) -> int:
        """The work-group memory that the sink takes for so many rows, each shared between so many work-items."""
        return 0

    @property
    def kind(self) -> str:
        """Names the operation in the tuning store, with whatever else than sizes and layouts bears on its speed."""
        return "gemm"

    @property
    def empty(self) -> bool:
        """Whether there is nothing to write."""
        return 0 in (self.m, self.n, self.count)

    @property
    def keeps_outputs(self) -> bool:
        """Whether some of what the outputs held before is left in them, or added to."""
        return False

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

    def pieces(self, side: int, extent: int, size: int) -> float:
        """How many pieces of `size` cover `extent` rows (side 0) or columns (side 1), on average."""
        return max(1, extent / size + 0.5) if self.ragged[side] else ceil_div(extent, size)

    def tiling(self, cut: Cut) -> Tiling:
        return Tiling((self.m, self.n, self.k), self.batch, cut)

    def constrain(self, request: Config, target: Target) -> Config:
        """The request, with the fields filled in that the operation leaves no choice about."""
        return request.fixed(f"in {self.kind}", accumulation=None)

    def own_mainloops(self) -> Sequence["Mainloop"]:
        """Portable ones that suit this operation alone. They compete with those of any back end."""
        return ()

    def may_repack(self, side: int) -> bool:
        """Whether the builder should think of copying A (side 0) or B (side 1)."""
        return True

    def repacked(self, layouts: Sequence[Layout | None], workspace: Workspace) -> tuple["Problem", list[Copy]]:
        """The problem on copies of those operands that are given a layout, and how to make the copies."""
        operands, copies = [self.a, self.b], []
        for side, layout in enumerate(layouts):
            if layout:
                source = operands[side].stored
                copy = workspace.matrix(source, layout[0], self.batch, layout[1])
                copies.append(Copy(f"repack {'AB'[side]}", source, copy, self.batch))
                operands[side] = operands[side].over(copy)
        return replace(self, a=operands[0], b=operands[1]), copies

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
