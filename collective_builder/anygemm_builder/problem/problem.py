"""What is to be computed, with nothing said about how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, cast

from anygemm_builder.epilogue.graph import Graph
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.shapes import ceil_div, round_up
from anygemm_builder.model.spelling import Names
from anygemm_builder.model.target import Target

from .fields import Field, Slot
from .matrix import KEPT, WORKSPACE, Matrix
from .operands import Operand
from .reductions import COLUMNS, ELEMENTS, ROWS, Reduction, States
from .sinks import DIRECT, Sink
from .tiling import Cut, Tiling
from .walking import Walking
from .workspace import Workspace

_TILE_PADDING = 8
"""The elements that the C++ `KeptTile` adds to each row of a tile."""

PRECISIONS = ("ieee", "tf32", "tf32x3", "int8")
PRECISION_NAMES = Names("precision", PRECISIONS, {"highest": "ieee", "tensorfloat32": "tf32", "3xtf32": "tf32x3"})


@dataclass(frozen=True)
class Scalar:
    """A number that the call supplies, and the type that the kernel receives it as."""

    argument: int
    dtype: DType

    def field(self, name: str) -> Field:
        size = self.dtype.size
        return Field(name, self.dtype.cpp, bytes(size), size, (Slot(self.argument, scalar=self.dtype),))


class Copy(NamedTuple):
    """A helper pass that copies, and perhaps converts, a batch of matrices."""

    purpose: str
    source: Matrix
    destination: Matrix
    batch: tuple[int, ...]


Layout = tuple[DType, bool]
"""What a repack turns an operand into: a type, and whether the lines run along K."""


@dataclass(frozen=True)
class Problem:
    """`outputs = epilogue(a @ b.T, inputs)` for each matrix of a batch. `a` is (m, k) and `b` is (n, k).

    The other operations are subclasses, which bring their own scheduler, operand or sink.
    """

    a: Operand
    b: Operand
    batch: tuple[int, ...]
    accumulator: DType
    epilogue: Graph
    inputs: tuple[Matrix | Scalar, ...]
    outputs: tuple[Matrix, ...]
    precision: str = "ieee"
    aliased: bool = False
    """Whether writing an output might change an input that has not been read yet."""
    reserved: int = 0
    """The bytes at the start of the workspace that the problem's own matrices already refer to."""
    preparation: tuple[Copy, ...] = ()
    """The copies that fill the `reserved` bytes before the product runs."""
    sink: Sink = Sink()  # noqa: RUF009
    batch_invariant: bool = False
    """Whether a row of the result must have the same bits whatever M is."""
    constant_side: int | None = None
    """The side of an operand that never changes: 1 for a packed B, which a swap turns into 0. None if there is none.

    What is derived from that operand alone is kept between calls.
    """
    symmetric: bool = False
    """Whether A and B are one matrix, so that the sums are symmetric."""

    completion: tuple[Copy, ...] = ()
    """The copies that follow the product, if it leaves its results in the workspace."""

    ragged: ClassVar[tuple[bool, bool]] = (False, False)
    """For `m` and for `n`: whether it differs between the products of the batch, and is only a typical value."""
    ragged_k: ClassVar[bool] = False
    """Whether the products of the batch share their operands, and each has its own range of K."""
    is_convolution: ClassVar[bool] = False

    @property
    def kind(self) -> str:
        """The operation's name in the tuning store. It includes any option that bears on speed."""
        return "gemm" + self.fused_traits

    @property
    def keyed_outputs(self) -> Sequence[Matrix]:
        """The outputs whose layouts are part of its key in the tuning store."""
        return self.outputs

    @property
    def fused_traits(self) -> str:
        """The part of `kind` that names a pair and the reductions."""
        return " pair" * self.is_paired + "".join(f" {each.rule} {each.kept}" for each in self.sink.reductions)

    @property
    def empty(self) -> bool:
        """Whether there is nothing to write."""
        return 0 in (self.m, self.n, self.count)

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
        """The bytes that the epilogue reads and writes for each element of the product."""
        whole = [m for m in self.inputs if isinstance(m, Matrix) and m.row_stride and m.col_stride]
        states = sum(each.state_bytes for each in self.sink.reductions if each.kept == ELEMENTS)
        return sum(matrix.dtype.size for matrix in (*whole, *self.stored)) + states

    @property
    def stored(self) -> tuple[Matrix, ...]:
        """The outputs that have an element for each of the product's. They come first."""
        return self.outputs[: len(self.outputs) - len(self.sink.reductions)] if self.sink.stores else ()

    def storing_to(self, stored: Sequence[Matrix]) -> Self:
        """The same problem, with its stored outputs replaced by these."""
        return replace(self, outputs=(*stored, *self.outputs[len(stored) :]))

    def reducing(self, reductions: Sequence[Reduction]) -> Self:
        """The problem with these reductions after its stored outputs, in place of any that it has."""
        if self.batch_invariant and any(each.is_rounded for each in reductions):
            raise ArgumentError(
                "the order in which ep.sum and ep.logsumexp add depends on M, so they do not offer "
                "batch_invariant=True; return the values, and reduce them afterwards"
            )
        outputs = (*self.stored, *(each.stand_in() for each in reductions))
        return replace(self, outputs=outputs, sink=self.sink.reducing(reductions, len(self.stored)))

    @property
    def has_codes(self) -> bool:
        """Whether either operand is quantised."""
        return bool(self.a.codes or self.b.codes)

    @property
    def is_ragged(self) -> bool:
        """Whether the products of the batch differ in M or N, as in both forms of a grouped product."""
        return any(self.ragged)

    @property
    def is_listed(self) -> bool:
        """Whether the products of the batch differ in every extent, as in the list form of a grouped product."""
        return all(self.ragged)

    @property
    def is_paired(self) -> bool:
        """Whether an operand is a `Pair`, so that the epilogue takes two accumulators."""
        return bool(self.a.second or self.b.second)

    def unpaired(self) -> Self:
        """The problem without the second half of its pair, for a helper pass that multiplies nothing."""
        return replace(self, a=replace(self.a, second=None), b=replace(self.b, second=None, abreast=False))

    @property
    def repeats_tiles(self) -> bool:
        """Whether each tile is multiplied twice, once by each half of a pair."""
        return self.is_paired and not self.b.abreast

    @property
    def is_plain(self) -> bool:
        """Whether it is one product of two arrays, whose results are all stored."""
        return type(self) is Problem and not (self.sink.reduces_rows or self.is_paired)

    @cached_property
    def epilogue_work(self) -> int:
        """A rough count of the instructions that the epilogue and the reductions take for one element."""
        return self.epilogue.work + sum(each.work for each in self.sink.reductions)

    @property
    def needs_f64(self) -> bool:
        read = [tensor.dtype for tensor in (*self.a.tensors, *self.b.tensors)]
        return any(dtype.needs_f64 for dtype in (*read, *(node.dtype for node in self.epilogue.nodes)))

    @property
    def headers(self) -> tuple[str, ...]:
        """The headers that its kernels include for its operands and its sink."""
        headers = [part.header for part in (self.a, self.b, self.a.matrix, self.b.matrix, self.sink) if part.header]
        if self.sink.reductions:
            headers.append("sinks/reduce.hpp")
        if self.is_paired:
            headers.append("pairs.hpp")
        return tuple(headers)

    @property
    def keeps_outputs(self) -> bool:
        """Whether some of what the outputs held before is left in them, or added to."""
        return self.sink.keeps_outputs

    @property
    def reduces_rows(self) -> bool:
        """The sink's `reduces_rows`. Plug-ins for interface 1 may read it here."""
        return self.sink.reduces_rows

    @property
    def tile_bytes(self) -> int:
        """The work-group memory that the sink keeps for each element of a tile."""
        return self.sink.tile_bytes + self.repeats_tiles * self.accumulator.size

    def sink_bytes(self, rows: int, owners: int, cols: int = 0) -> int:
        """The work-group memory that the sink takes for a tile of `rows` by `cols`, with `owners` on each row."""
        return round_up(rows, 4) * (owners * self.sink.owner_bytes + (cols + _TILE_PADDING) * self.tile_bytes)

    def pieces(self, side: int, extent: int, size: int) -> float:
        """How many pieces of `size` cover `extent` rows (side 0) or columns (side 1), on average."""
        return max(1, extent / size + 0.5) if self.ragged[side] else ceil_div(extent, size)

    def tile_count(self, tile: Sequence[int]) -> int:
        """How many tiles of so many rows and columns cover all the results of the batch."""
        return self.count * ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1])

    def tiling(self, cut: Cut) -> Tiling:
        """The problem's scheduler, for the tiles that a mainloop asks for."""
        return Tiling((self.m, self.n, self.k), self.batch, cut)

    def constrain(self, request: Config, target: Target) -> Config:
        """The request, with the fields filled in that the operation or its sink leaves no choice about."""
        if not self.sink.stores:
            request = request.fixed("where rows are reduced", store=DIRECT)
        if self.is_paired:
            request = request.fixed("with a Pair", split_k=1)
        if self.batch_invariant:
            request = request.fixed("with batch_invariant=True", split_k=1)
        if not self.sink.takes_partial_sums:
            request = request.fixed(f"in {self.kind}", split_k=1)
        return request if self.sink.atomic else request.fixed("without accumulate=True", accumulation=None)

    def own_mainloops(self) -> Sequence[Any]:
        """The portable `Mainloop`s that suit this operation alone. They compete with those of any back end."""
        return ()

    def room_for_partial_sums(self, slices: int, workspace: Workspace) -> Matrix:
        """Reserves the matrices in which the slices of a split K wait to be added."""
        return workspace.matrix(self.outputs[0], self.accumulator, self.batch, True, slices)

    def room_for_states(self, reduction: Reduction, tiling: Tiling, workspace: Workspace) -> States:
        """Reserves the memory in which the partial results of a reduction wait to be merged."""
        down, across = cast(Walking, tiling).patches.shape[:2]
        return reduction.room(self.batch, {ROWS: across, COLUMNS: down}.get(reduction.kept, 1), workspace)

    def combining(self, reduction: Reduction, count: int, height: int, workspace: Workspace) -> "Problem":
        """The problem of the helper pass that merges a reduction's partial results, in tiles of up to `height` rows.

        Nothing is multiplied. Its K is the `count` partial results of each element, and its output is the reduction's.
        """
        positions, dtype = reduction.positions, reduction.result_type
        extents = 1 if positions.row_stride else positions.rows, 1 if positions.col_stride else positions.cols
        a, b = (Operand(Matrix(WORKSPACE, dtype, extent, count, 0, 0, ())) for extent in extents)
        batch = tuple(
            1 if weight else extent for extent, weight in zip(self.batch, positions.batch_strides, strict=True)
        )
        graph = Graph.converting(dtype, reduction.destination.dtype)
        return Problem(a, b, batch, dtype, graph, inputs=(), outputs=(reduction.destination,))

    def partial_sums(self, room: Matrix) -> Self:
        """The first half of a split K: the same product, with its plain sums written to `room`."""
        plain = Graph.converting(self.accumulator, self.accumulator)
        return replace(self, epilogue=plain, inputs=(), outputs=(room,), sink=self.sink.for_partial_sums())

    def with_constant_b(self) -> Self:
        """The same problem for a packed B. All the `reserved` bytes are derived from B, so they are now kept."""

        def kept(matrix: Matrix) -> Matrix:
            return replace(matrix, argument=KEPT) if matrix.argument == WORKSPACE else matrix

        preparation = tuple(each._replace(destination=kept(each.destination)) for each in self.preparation)
        return replace(self, b=replace(self.b, matrix=kept(self.b.matrix)), preparation=preparation, constant_side=1)

    def of_one_array(self) -> Self:
        """The same problem for an A and a B at one address. It is `symmetric` if they also have one layout."""
        is_one = replace(self.b.matrix, argument=self.a.matrix.argument) == self.a.matrix
        return replace(self, symmetric=self.is_plain and is_one and self.m > 1 and not self.a.codes)

    def room_for(self, side: int, workspace: Workspace) -> Workspace:
        """The memory for a copy of A (side 0) or B (side 1). That of a constant operand outlives the call."""
        return workspace.kept if side == self.constant_side else workspace

    def may_repack(self, side: int) -> bool:
        """Whether the builder should think of copying A (side 0) or B (side 1). A quantised one never is."""
        return not (self.a, self.b)[side].codes

    def repacked(self, layouts: Sequence[Layout | None], workspace: Workspace) -> tuple["Problem", list[Copy]]:
        """The problem on copies of the operands that are given a layout, and the passes that make those copies."""
        operands = [self.a, self.b]
        copies: list[Copy] = []
        for side, layout in enumerate(layouts):
            if layout and not operands[side].codes:
                sources = [each for each in (operands[side].matrix, operands[side].second) if each]
                rooms = [self.room_for(side, workspace).matrix(x, layout[0], self.batch, layout[1]) for x in sources]
                copies += (Copy(f"repack {'AB'[side]}", *each, self.batch) for each in zip(sources, rooms, strict=True))
                operands[side] = replace(operands[side], matrix=rooms[0], second=rooms[1] if rooms[1:] else None)
        return replace(self, a=operands[0], b=operands[1]), copies

    def read_across(self, workspace: Workspace) -> "Problem | None":
        """The problem with its rows and K in another order, in which both operands' rows are adjacent in memory.

        It is for a mainloop that loads across the rows, and saves that one two repacks. Most problems have none.
        """
        return None

    def transposed(self) -> "Problem":
        """The same problem with the operands' roles swapped, so that rows become columns."""
        turned = replace(
            self,
            a=self.b,
            b=self.a,
            constant_side=None if self.constant_side is None else 1 - self.constant_side,
            epilogue=self.epilogue.transposed(),
            inputs=tuple(each.transposed() if isinstance(each, Matrix) else each for each in self.inputs),
            outputs=tuple(output.transposed() for output in self.outputs),
        )
        return turned.reducing([each.transposed() for each in self.sink.reductions]) if self.sink.reductions else turned

    def __str__(self) -> str:
        batch = f"{self.count} of " if self.count != 1 else ""
        a, b = "A" if self.a.row_major else "A.T", "B.T" if self.b.row_major else "B"
        reduced = [f"{each.rule} as {each.destination.dtype}" for each in self.sink.reductions]
        outputs = ", ".join([*(str(output.dtype) for output in self.stored), *reduced])
        types = (str(x.codes.storage.encoding if x.codes else x.dtype) for x in (self.a, self.b))
        precision = "" if self.precision == "ieee" else f", {self.precision} allowed"
        return (
            f"{batch}{self.m}x{self.n}x{self.k} as {a} @ {'a pair of ' * self.is_paired}{b}: "
            f"{' x '.join(types)}, summed in {self.accumulator}, to {outputs}{precision}"
        )
