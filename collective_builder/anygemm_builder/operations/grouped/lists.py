"""From the arguments of the list form to a problem. Each argument is a few columns of numbers, never a loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from anygemm_builder.epilogue.reductions import Reducer
from anygemm_builder.model.dtypes import I64, DType
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.quantized import Encoding, Storage, type_beside
from anygemm_builder.model.shapes import check_broadcasts
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.fusion import Fusion, fuse
from anygemm_builder.operations.gemm import Product
from anygemm_builder.operations.results import Out, out_name
from anygemm_builder.problem.matrix import WORKSPACE, Matrix
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Scalar
from anygemm_builder.problem.reductions import Reduction

from .codes import CODE_ENTRY_BYTES, ListedCodes, code_entries, common_encoding
from .problem import Listing
from .stacked import Options
from .tensors import Gathered, Listed, Scatter
from .tilings import Integers

ENTRY_BYTES = 40
"""The size of `ListedTensor::Entry`."""
_LARGEST = 2**31 - 2**16


def first(where: Any) -> int | None:
    """The index of the first true entry, or None if there is none."""
    found = np.flatnonzero(where)
    return int(found[0]) if len(found) else None


@dataclass(frozen=True, eq=False)
class Layouts:
    """A list of arrays without their addresses. An array of under two axes gains axes of 1 on the left."""

    name: str
    """What messages call an entry, with {} for its group. It has no {} if one array stands for all the groups."""
    dtype: DType
    ranks: Integers
    rows: Integers
    cols: Integers
    row_strides: Integers
    """Like `col_strides`, these count elements."""
    col_strides: Integers
    alignment: int
    storages: tuple[Storage, ...] = ()
    """If the arrays are quantised, the layout of each. The other fields then describe their bytes."""
    turned: bool = False
    """Whether the caller has the transposes of the quantised matrices that are stored."""

    @property
    def shared(self) -> bool:
        """Whether one array stands for all the groups."""
        return self.entry(0) == self.entry(1)

    def numbers(self) -> Integers:
        return np.stack([self.ranks, self.rows, self.cols, self.row_strides, self.col_strides])

    def shape(self, group: int) -> tuple[int, ...]:
        return (int(self.rows[group]), int(self.cols[group]))[2 - self.ranks[group] :]

    def spec(self, group: int) -> TensorSpec:
        strides = [int(each[group]) * self.dtype.size for each in (self.row_strides, self.col_strides)]
        return TensorSpec(self.shape(group), self.dtype, byte_strides=strides[2 - self.ranks[group] :])

    @cached_property
    def specs(self) -> list[TensorSpec]:
        return [self.spec(group) for group in range(len(self.ranks))]

    @property
    def nbytes(self) -> float:
        return float((self.rows.astype(float) * self.cols).sum()) * self.dtype.size

    def entry(self, group: int) -> str:
        return self.name.format(group)

    def about(self, group: int) -> str:
        return f"{self.entry(group)} has shape {self.shape(group)}"

    def require_rank(self, rank: int) -> None:
        if (group := first(self.ranks != rank)) is not None:
            raise ShapeError(f"{self.about(group)}, but must have {('one axis', 'two axes')[rank - 1]}")

    def as_indices(self, limits: Integers) -> "Layouts":
        """Lists of indices as the C++ `Lookup` reads them: a row for each index, and `limits` as the columns."""
        self.require_rank(1)
        if not self.dtype.is_integer and self.cols.any():
            raise ArgumentTypeError(f"{self.entry(first(self.cols) or 0)} is {self.dtype}, but must hold integers")
        dtype = self.dtype if self.dtype.is_integer else I64
        return replace(
            self,
            dtype=dtype,
            rows=self.cols,
            cols=limits,
            row_strides=self.col_strides,
            col_strides=np.ones_like(limits),
        )

    def as_matrices(self, dtype: DType) -> "Layouts":
        """Quantised arrays with the shapes that the caller sees, and the type that they are multiplied as."""
        stored = np.array([each.shape[-2:] for each in self.storages]).T
        rows, cols = stored[::-1] if self.turned else stored
        return replace(self, dtype=dtype, rows=rows, cols=cols)

    @property
    def table_bytes(self) -> int:
        """The size of its `entries`."""
        return len(self.rows) * (CODE_ENTRY_BYTES if self.storages else ENTRY_BYTES)

    def entries(self, addresses: Integers) -> Integers:
        """Its part of the table that kernels read, with a row for each group."""
        if self.storages:
            return code_entries(self.storages, addresses)
        return np.stack([addresses, self.row_strides, self.col_strides, self.rows, self.cols], 1)


@dataclass(frozen=True, kw_only=True)
class ListArgument(ArrayArgument):
    """A list of arrays in a call. Its `spec` is the first entry's, for code that needs only the type."""

    layouts: Layouts
    tangled: bool
    """Whether it is an output whose entries overlap without being the same view."""

    @staticmethod
    def of(position: int, layouts: Layouts, tangled: bool = False) -> "ListArgument":
        spec = layouts.spec(0) if len(layouts.ranks) else TensorSpec((), layouts.dtype)
        return ListArgument(position, spec, layouts=layouts, tangled=tangled)


@dataclass(frozen=True)
class Lists:
    """The arguments, by their positions in the call."""

    layouts: Mapping[int, Layouts]
    a: int
    b: int
    gather: int
    rows: int
    cols: int
    second: int | None = None
    """The position of the other half of `b`, if that is a pair."""


def _shared_stride(strides: Integers) -> int:
    """One stride to stand for all: 0 or 1 if they all are, and otherwise one with their common alignment."""
    if (strides == 1).all():
        return 1
    return 16 + int(np.gcd.reduce(strides, initial=16)) if strides.any() else 0


def _typical(sizes: Integers) -> tuple[list[int], int]:
    """M, N and K, each weighted by the work that goes with it; and how many such products do the same work.

    They are rounded to three bits, so that like lists share a choice of kernel.
    """

    def rounded(value: float) -> int:
        unit = 1 << max(0, int(value).bit_length() - 3)
        return max(1, round(value / unit) * unit)

    sides = np.maximum(sizes, 1.0)
    work = sides.prod(0)
    means = [work.sum() / (work / side).sum() if len(work) else 1 for side in sides]
    return [max(2, rounded(mean)) for mean in means], rounded(work.sum() / np.prod(means))


def _as_multiplied(lists: Lists) -> tuple[Lists, Encoding | None]:
    """Gives a quantised `b` its own shapes. Also returns its encoding, or None if it is plain."""
    halves = {at: lists.layouts[at] for at in (lists.b, lists.second) if at}
    if not any(each.storages for each in halves.values()):
        return lists, None
    if len({(bool(each.storages), each.turned) for each in halves.values()}) > 1:
        raise ArgumentTypeError("the lists of a Pair must be quantised alike, and both transposed or neither")
    named = {each.entry(group): storage for each in halves.values() for group, storage in enumerate(each.storages)}
    dtype = type_beside(lists.layouts[lists.a].dtype)
    matrices = {at: each.as_matrices(dtype) for at, each in halves.items()}
    return replace(lists, layouts={**lists.layouts, **matrices}), common_encoding(named)


def _sizes(lists: Lists) -> Integers:
    a, b = lists.layouts[lists.a], lists.layouts[lists.b]
    a.require_rank(2)
    b.require_rank(2)
    if (group := first(a.cols != b.rows)) is not None:
        raise ShapeError(
            f"in group {group}, {a.about(group)}, so K is {a.cols[group]}, "
            f"but {b.about(group)}, so K is {b.rows[group]}"
        )
    if lists.second:
        second = lists.layouts[lists.second]
        if (group := first((second.numbers() != b.numbers())[:3].any(0))) is not None:
            raise ShapeError(f"{b.about(group)}, but {second.about(group)}; the halves of a Pair must have one shape")
    gather = lists.layouts.get(lists.gather)
    sizes = np.stack([gather.cols if gather else a.rows, b.cols, a.cols])
    if (group := first((sizes > _LARGEST).any(0))) is not None:
        raise ShapeError(f"group {group} has an extent over {_LARGEST}, the most in a list; use the stacked form")
    return sizes


def _check_destination(out: Layouts, like: Layouts, sizes: Integers, lists: Lists) -> None:
    (m, n, _), rows, cols = sizes, lists.layouts.get(lists.rows), lists.layouts.get(lists.cols)
    out.require_rank(2)
    if (group := first((out.rows != like.rows) | (out.cols != like.cols))) is not None:
        raise ShapeError(f"{out.about(group)}, but {like.about(group)}; the outputs of a group must have one shape")
    if not rows and (group := first((out.rows != m) | (out.cols != n))) is not None:
        raise ShapeError(f"{out.about(group)}, but group {group}'s product has shape ({m[group]}, {n[group]})")
    if rows and not cols and (group := first(out.cols < n)) is not None:
        raise ShapeError(f"{out.about(group)}, too few columns for the {n[group]} of group {group}'s product")


def _check_reduced(out: Layouts, reducer: Reducer, sizes: Integers) -> None:
    m, n, _ = sizes
    out.require_rank(1)
    if (group := first(out.cols != m)) is not None:
        raise ShapeError(f"{out.about(group)}, but needs an entry for each of the {m[group]} rows of group {group}")
    if (group := first((n == 0) & (m > 0))) is not None:
        reducer.over((int(m[group]), 0))


def _read_alike(first_half: Matrix, second: Matrix) -> Operand:
    """A pair of lists. One kernel reads both, so it counts only on what their layouts have in common."""
    if first_half.dtype is not second.dtype:
        raise ArgumentTypeError(f"the lists of a Pair must have one type, not {first_half.dtype} and {second.dtype}")
    strides = np.array([[each.row_stride, each.col_stride] for each in (first_half, second)])
    shared: dict[str, Any] = {"alignment": min(first_half.alignment, second.alignment)}
    shared |= {"row_stride": _shared_stride(strides[:, 0]), "col_stride": _shared_stride(strides[:, 1])}
    return Operand(replace(first_half, **shared), second=replace(second, **shared))


def listed_problem(
    lists: Lists, fusion: Fusion, outs: Sequence[Out], options: Options, tangled: bool
) -> tuple[Listing, dict[int, Layouts]]:
    """Poses the problem, and also returns the layouts in its table.

    The table is the call's only array, and holds the lists' entries in this order. `fusion` and `outs` stand for lists
    by position and type alone.
    """
    lists, encoding = _as_multiplied(lists)
    sizes, given = _sizes(lists), lists.layouts
    (m, n, k), ((typical_m, typical_n, typical_k), count) = sizes, _typical(sizes)
    table: dict[int, Layouts] = {}

    def added(position: int, layouts: Layouts) -> int:
        """Adds a list to the table, and returns where it starts."""
        offset = sum(each.table_bytes for each in table.values())
        table[position] = layouts
        return offset

    def listed(position: int, layouts: Layouts, used: tuple[Integers, Integers], typical: tuple[int, int]) -> Matrix:
        offset = added(position, layouts)
        present = used[0] * used[1] > 0
        row_stride = _shared_stride(layouts.row_strides[present & (used[0] > 1)])
        col_stride = _shared_stride(layouts.col_strides[present & (used[1] > 1)])
        return Listed(0, layouts.dtype, *typical, row_stride, col_stride, (16,), layouts.alignment, offset)

    def whole(position: int, layouts: Layouts, *typical: int) -> Matrix:
        return listed(position, layouts, (layouts.rows, layouts.cols), (typical[0], typical[1]))

    def right(position: int) -> Matrix:
        layouts = given[position]
        if encoding is None:
            return whole(position, layouts, typical_k, typical_n)
        stored = (typical_n, typical_k) if layouts.turned else (typical_k, typical_n)
        storage, offset = Storage(encoding, stored, layouts.storages[0].in_panels), added(position, layouts)
        return ListedCodes(
            0, layouts.dtype, typical_k, typical_n, 0, 0, (16,), offset=offset, storage=storage, turned=layouts.turned
        )

    def indices(position: int, limits: Integers, needed: Integers, noun: str) -> Matrix | None:
        if position not in given:
            return None
        layouts = given[position].as_indices(limits)
        if (group := first(layouts.rows != needed)) is not None:
            raise ShapeError(f"{given[position].about(group)}, but group {group}'s product has {needed[group]} {noun}")
        return whole(position, layouts, typical_m, 2)

    writing = options.writing(lists.rows in given, all(isinstance(out, ArrayArgument) for out in outs), fusion)
    product = Product((), typical_m, typical_n, typical_k, has_rows=True, has_cols=True)
    a, b = given[lists.a], given[lists.b]
    fused = fuse(a.dtype, b.dtype, int(k.max(initial=0)), fusion.settled(outs, "(M, N)"), product.coordinate)

    inputs: dict[int, Matrix] = {}
    for position in (array.position for array in fusion.named_arrays().values()):
        each = given[position]
        if (group := first(((each.rows != 1) & (each.rows != m)) | ((each.cols != 1) & (each.cols != n)))) is not None:
            check_broadcasts(
                f"in group {group}, {each.entry(group)}", each.shape(group), (int(m[group]), int(n[group]))
            )
        inputs[position] = listed(position, each, (m, n), (typical_m, typical_n))

    stored, reduced = {}, []
    for index, (out, dtype, reducer) in enumerate(zip(outs, fused.result_dtypes, fused.reducers, strict=True)):
        name, ones = out_name(index, len(outs)) + "[{}]", np.ones_like(m)
        new = (ones, ones, m, 0 * m, ones) if reducer else (2 * ones, m, n, n, ones)
        position = out.position if isinstance(out, ArrayArgument) else out
        layouts = given.get(position) or Layouts(name, dtype, *new, 16)
        if reducer:
            _check_reduced(layouts, reducer, sizes)
            destination = whole(position, layouts, 1, typical_m).transposed()
            positions = Matrix(WORKSPACE, I64, typical_m, typical_n, 0, 1, (0,))
            reduced.append(Reduction(reducer.rule, fused.out_dtypes[index], destination, positions))
        else:
            stored[position] = layouts
    like = next(iter(stored.values()), a)
    for each in stored.values():
        _check_destination(each, like, sizes, lists)

    picks = indices(lists.gather, a.rows, m, "rows")
    rows, cols = indices(lists.rows, like.rows, m, "rows"), indices(lists.cols, like.cols, n, "columns")
    source = whole(lists.a, a, typical_m, typical_k)
    if picks:  # a gathered run must end where K does
        source = replace(source, alignment=int(np.gcd.reduce(k * a.dtype.size, initial=source.alignment)))
    weights = [right(at).transposed() for at in (lists.b, lists.second) if at]
    problem = Listing(
        a=Gathered.of(source, picks),
        b=_read_alike(*weights) if lists.second else Operand(*weights),
        batch=(count,),
        accumulator=fused.accumulator,
        epilogue=fused.graph,
        inputs=tuple(each if isinstance(each, Scalar) else inputs[each.position] for each in fused.inputs),
        outputs=tuple(whole(at, each, typical_m, typical_n) for at, each in stored.items()),
        sink=Scatter(picks=picks, rows=rows, cols=cols, writing=writing),
        precision=options.precision,
        aliased=options.aliased,
        batch_invariant=options.batch_invariant,
        deterministic=options.deterministic,
        tangled=tangled,
        sizes=sizes,
        shared_rows=int(like.rows.max(initial=0)) if all(each.shared for each in stored.values()) else None,
    )
    return problem.reducing(reduced), table
