"""One argument of the list form, read into columns of numbers."""

import numbers
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.arrays import outputs, transfer
from anygemm.arrays.libraries import NUMPY
from anygemm.arrays.memory import to_device
from anygemm.arrays.placement import device_holding
from anygemm.backends.protocol import HOST, Memory
from anygemm.planning.request import describe, stand_in
from anygemm_builder.model.dtypes import BY_CODE, F32
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.operations.grouped.lists import Layouts, first
from anygemm_builder.operations.grouped.problem import Integers


class _Names:
    """Passes for a request where an error wants an argument's name."""

    def __init__(self, template: str) -> None:
        self.template, self.names = template, self

    def __getitem__(self, group: int) -> str:
        return self.template.format(group)


class Column:
    """It keeps its arrays alive."""

    def __init__(self, template: str, arrays: Sequence[object], groups: int, source: object = None) -> None:
        """`template.format(group)` names an entry. A single array stands for all, if `template` has no place for
        a number. `source` is the caller's array, if the entries are views of one.
        """
        self.template, self._names = template, _Names(template)
        self.arrays = tuple(arrays) if source is None else (source,)
        table, self._owners = _core.tabulate(self._names, tuple(arrays))
        shared = self._names[0] == self._names[1]
        self._table: Integers = np.repeat(table, groups, axis=1) if shared else table
        self._owners *= groups if shared else 1
        self.addresses: Integers = self._table[0]
        self.row_bytes, self.col_bytes, rows, cols, ranks, codes = self._table[1:7]
        self.on_host = self._table[7] == HOST[0]

        if (group := first((ranks < 0) | (ranks > 2))) is not None:
            if ranks[group] > 2:
                raise ShapeError(f"{self._names[group]} has {ranks[group]} axes; in a list, an array has at most two")
            raise ArgumentTypeError(f"{self._names[group]} is {self._owners[group]!r}, not an array")
        # An empty array has no say in the type, as an empty list has none of its own.
        self.filled = filled = rows * cols > 0
        voter = first(filled) or 0
        dtype = BY_CODE.get(int(codes[voter])) if groups else F32
        if dtype is None or (group := first(filled & (codes != dtype.code))) is not None:
            found = (BY_CODE.get(int(codes[each]), "of an unsupported type") for each in (group or 0, voter))
            raise ArgumentTypeError(
                f"{self._names[group or 0]} is {next(found)}, but {self._names[voter]} is {next(found)}; "
                "a list's arrays must have one supported type"
            )
        alignment = int(np.gcd.reduce(self.addresses[filled], initial=16))
        down, along = (each // dtype.size * filled for each in (self.row_bytes, self.col_bytes))
        self.layouts = Layouts(template, dtype, ranks, rows, cols, down, along, alignment)

    @staticmethod
    def read(name: str, given: Any, groups: int, position: int, per_group: bool, planning: bool) -> "Column":
        """From a list, from an array with an entry for each group, or from one array for all."""
        template = "scatter[{}][1]" if name == "scatter[1]" else name.replace("{", "{{").replace("}", "}}") + "[{}]"
        if not isinstance(given, list | tuple):
            entry = stand_in(given, position) if planning else given
            return Column._sliced(template, entry, groups) if per_group else Column(template[:-4], [entry], groups)
        if len(given) != groups:
            raise ShapeError(
                f"a has {groups} entries, but {template.replace('[{}]', '')} has {len(given)}, so group "
                f"{min(groups, len(given))} is incomplete; every list needs one entry for each group"
            )
        if given and isinstance(given[0], numbers.Number) and all(isinstance(x, numbers.Number) for x in given):
            return Column._sliced(template, np.array(given), groups)
        if planning:
            given = [stand_in(each, position, group) for group, each in enumerate(given)]
        return Column(template, given, groups)

    @staticmethod
    def _sliced(template: str, array: object, groups: int) -> "Column":
        name = template.replace("[{}]", "")
        whole = describe(_Names(name), 0, array)  # type: ignore[arg-type]
        if not isinstance(whole, _core.View) or whole.shape[:1] != (groups,):
            raise ShapeError(
                f"{name} has shape {getattr(whole, 'shape', ())}, but needs an entry for each of {groups} groups"
            )
        if not whole.native and whole.memory == HOST:
            return Column(template, [transfer.host_array(whole)[group, ...] for group in range(groups)], groups)
        address, (stride, *strides), shape = whole.address, whole.strides, whole.shape[1:]
        views = [
            _core.View(
                address + group * stride, whole.dtype, shape, strides, whole.memory, native=whole.native, owner=whole
            )
            for group in range(groups)
        ]
        return Column(template, views, groups, source=array)

    def locate(self) -> tuple[Integers, list[Any]]:
        """Reads the caller's arrays again: a table of their addresses and layouts, and the owners of that memory."""
        return _core.tabulate(self._names, self.arrays)

    @property
    def native(self) -> bool:
        return bool(self._table[10].all())

    def made_native(self) -> "Column":
        """With copies in place of the entries that are byte-swapped or misaligned."""
        views = [self.view(group) for group in range(len(self.addresses))]
        if (group := first(~self.on_host & (self._table[10] == 0))) is not None:
            raise ArgumentError(f"{self._names[group]} is not aligned to its element size; pass a copy")
        dtype = self.layouts.dtype.numpy
        copies = [each if each.native else NUMPY.view(transfer.host_array(each).astype(dtype)) for each in views]
        column = Column(self.template, copies[:1] if self.layouts.shared else copies, len(views))
        column.arrays = self.arrays
        return column

    def detached(self) -> "Column":
        """With a copy of each entry, in the same kind of memory."""
        copies = [
            transfer.host_array(view).copy()
            if view.memory == HOST
            else to_device(array, device_holding(view.memory, "it"))
            for array, view in zip(self.arrays, map(self.view, range(len(self.arrays))), strict=True)
        ]
        return Column(self.template, copies, len(copies))

    def view(self, group: int) -> _core.View:
        address, *strides, _, _, rank, code, kind, number, writable, native = self._table[:, group].tolist()
        return _core.View(
            address, code, self.layouts.shape(group), strides[2 - rank :], (kind, number),
            writable=bool(writable), native=bool(native), owner=self._owners[group],
        )  # fmt: skip

    def memories(self) -> dict[str, Memory]:
        """Each memory that holds an entry, under the name of the first."""
        kinds, numbers = self._table[7:9]
        firsts = np.unique(kinds << 32 | numbers, return_index=True)[1].tolist()
        return {self._names[group]: (int(kinds[group]), int(numbers[group])) for group in firsts}

    @cached_property
    def spans(self) -> tuple[Integers, Integers]:
        """Each entry's first byte, and the one past its last."""
        reaches = np.stack([(self.layouts.rows - 1) * self.row_bytes, (self.layouts.cols - 1) * self.col_bytes])
        low = self.addresses + np.minimum(reaches, 0).sum(0)
        return low, np.where(self.filled, self.addresses + np.maximum(reaches, 0).sum(0) + self.layouts.dtype.size, low)

    @cached_property
    def identities(self) -> tuple[Integers, Integers]:
        """The first group of each distinct view that is not empty, and for each group the first with the same view."""
        order = np.lexsort(self._table[:5])
        starts = np.ones(len(order), bool)
        starts[1:] = (np.diff(self._table[:5, order]) != 0).any(0)
        leaders, same_as = order[starts], np.empty_like(order)
        same_as[order] = leaders[np.cumsum(starts) - 1]
        return leaders[self.filled[leaders]], same_as

    @cached_property
    def host_contents(self) -> list[transfer.NumpyArray]:
        """Live views of the entries, with -1 throughout for those on a device."""
        return [
            owner if isinstance(owner, np.ndarray)
            else transfer.host_array(self.view(group)) if self.on_host[group]
            else np.full(self.layouts.cols[group], -1)
            for group, owner in enumerate(self._owners)
        ]  # fmt: skip

    def check_writable(self) -> None:
        rows, cols, size = self.layouts.rows, self.layouts.cols, self.layouts.dtype.size
        down, along = abs(self.row_bytes), abs(self.col_bytes)
        by_rows = ((cols < 2) | (along >= size)) & ((rows < 2) | (down >= np.maximum(along * cols, size)))
        by_cols = (down >= size) & (along >= down * rows)
        for suspect in np.flatnonzero(~(by_rows | by_cols) | (self._table[9] == 0)).tolist():
            outputs.check_writable(self._names[suspect], self.view(suspect))
        if (group := first(self._table[10] == 0)) is not None:
            raise ArgumentError(f"{self._names[group]} is byte-swapped or misaligned; pass a plain array")
