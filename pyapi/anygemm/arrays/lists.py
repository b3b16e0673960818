"""A list with an array for each group, as one argument of a call.

Such a list may hold thousands of arrays, so it is read once into columns of numbers, and NumPy checks those.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from anygemm import _core
from anygemm.backends import room
from anygemm.backends.protocol import HOST, Device, Lender, Library, Memory, Shortcut, Stream
from anygemm_builder.model.dtypes import BY_CODE, F32
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.operations.grouped.lists import Layouts, first
from anygemm_builder.operations.grouped.tilings import Integers

from . import outputs, transfer
from .libraries import NUMPY, is_committed, library_of, rank
from .quantized import QuantizedArray, memory_of


class Members(NamedTuple):
    """The arrays of a list that have one Python type, and are all on the host or all on a device."""

    library: Library
    arrays: tuple[Any, ...]
    on_device: bool = False
    shortcut: Shortcut | None = None

    def to_order(self, stream: Stream, chosen: bool) -> tuple[Any, ...]:
        """The arrays to acquire and release. A library with a shortcut keeps all of its own on one stream."""
        if self.shortcut is None:
            return self.arrays
        own_stream = self.shortcut.stream_handle
        return () if chosen or own_stream is None or own_stream() == stream.handle else self.arrays[:1]


class ArrayList:
    """The address and layout of one array for each group. It keeps those arrays alive."""

    given: object = None
    """What the caller passed, which a call returns if this is `out`."""
    copied = False
    """Whether some entries are copies, which do not follow a change to the caller's arrays."""
    aliased = False
    """Whether this is an output that may overlap an input."""
    tangled = False
    """Whether this is an output whose entries overlap without being the same view."""

    def __init__(self, template: str, entries: Sequence[object], groups: int, source: object = None) -> None:
        """`template.format(group)` names an entry. If it has no place for a number, one entry stands for all.

        `source` is the caller's array, if the entries are slices of one.
        """
        self.template, self.name_of = template, template.format
        self.arrays = tuple(entries) if source is None else (source,)
        self.quantized = self._quantized(entries)
        """All of the entries, if they are quantised, and otherwise none."""
        if self.quantized:
            self.arrays = tuple(map(memory_of, entries))
        self._table, self._owners = _core.tabulate(self.name_of, tuple(entries))
        if self.name_of(0) == self.name_of(1):
            self._table, self._owners = np.repeat(self._table, groups, axis=1), self._owners * groups
        self.addresses, self.row_bytes, self.col_bytes, rows, cols, ranks, codes = self._table[:7]
        self._memory_types, self._memory_numbers, self._writable, self._native = self._table[7:]
        self.on_host = self._memory_types == HOST[0]
        self.filled = filled = rows * cols > 0

        if (group := first((ranks < 0) | (ranks > 2))) is not None:
            name = self.name_of(group)
            if ranks[group] > 2:
                raise ShapeError(f"{name} has {ranks[group]} axes; in a list, an array has at most two")
            raise ArgumentTypeError(f"{name} is {self._owners[group]!r}, not an array")
        # The first array that has elements sets the type, because `[]` has no type of its own.
        typed = first(filled) or 0
        dtype = BY_CODE.get(int(codes[typed])) if groups else F32
        odd = typed if dtype is None else first(filled & (codes != dtype.code))
        if dtype is None or odd is not None:
            found = BY_CODE.get(int(codes[odd]), "of an unsupported type")
            beside = f", but {self.name_of(typed)} is {dtype}" if dtype else ""
            raise ArgumentTypeError(
                f"{self.name_of(odd)} is {found}{beside}; a list's arrays must have one supported type"
            )
        alignment = int(np.gcd.reduce(self.addresses[filled], initial=16))
        row_strides, col_strides = (each // dtype.size * filled for each in (self.row_bytes, self.col_bytes))
        self.layouts = Layouts(template, dtype, ranks, rows, cols, row_strides, col_strides, alignment)
        if self.quantized:
            storages = tuple(each._storage for each in self.quantized)
            self.layouts = replace(self.layouts, storages=storages, turned=self.quantized[0]._turned)

    def _quantized(self, entries: Sequence[Any]) -> tuple[QuantizedArray, ...]:
        if not any(issubclass(kind, QuantizedArray) for kind in set(map(type, entries))):
            return ()
        for group, each in enumerate(entries):
            if not isinstance(each, QuantizedArray):
                raise ArgumentTypeError(f"{self.name_of(group)} is not quantised, but others in its list are")
            if each._turned != entries[0]._turned:
                raise ArgumentTypeError(
                    f"only one of {self.name_of(0)} and {self.name_of(group)} is transposed, but the quantised "
                    "matrices of a list must all be, or none"
                )
        return tuple(entries)

    @cached_property
    def view(self) -> _core.View:
        """The list as the dispatcher sees it: no elements, and a digest of all that a variant depends on."""
        layouts, library = self.layouts, self.leader.library
        traits = (
            layouts.shared,
            layouts.alignment,
            self.aliased,
            self.tangled,
            [x._description for x in self.quantized],
        )
        kinds = (rank(library), is_committed(library, self.leader.arrays[0]), self.awaited)
        digest = hashlib.sha256(repr((traits, kinds, *self.memories.values())).encode())
        digest.update(layouts.numbers().data)
        return _core.View(0, layouts.dtype.code, (0,), (0,), HOST, digest=digest.digest())

    def entry(self, group: int) -> _core.View:
        address, *strides, _, _, axes, code, kind, number, writable, native = self._table[:, group].tolist()
        return _core.View(
            address, code, self.layouts.shape(group), strides[2 - axes :], (kind, number),
            writable=bool(writable), native=bool(native), owner=self._owners[group],
        )  # fmt: skip

    @cached_property
    def memories(self) -> dict[str, Memory]:
        """Each memory that holds an entry, under the name of the first such entry."""
        types, numbers = self._memory_types, self._memory_numbers
        firsts = np.unique(types << 32 | numbers, return_index=True)[1].tolist()
        return {self.name_of(group): (int(types[group]), int(numbers[group])) for group in firsts}

    @cached_property
    def members(self) -> list[Members]:
        """The caller's arrays by library, without the bare views that plans and tuning put in their place."""
        found = []
        for on_device, where in ((True, ~self.on_host), (False, self.on_host)):
            arrays = self.arrays if where.all() else tuple(compress(self.arrays, where.tolist()))
            kinds = dict.fromkeys(map(type, arrays))
            for kind in kinds:
                alike = arrays if len(kinds) == 1 else tuple(each for each in arrays if type(each) is kind)
                if kind is not _core.View and len(where):
                    library = library_of(alike[0])
                    found.append(Members(library, alike, on_device, library.shortcut(alike[0], [])))
        return found

    @cached_property
    def leader(self) -> Members:
        """The members whose kind and stream a result would take."""
        no_arrays = Members(NUMPY, (None,))
        return min(self.members, key=lambda each: (not each.on_device, rank(each.library)), default=no_arrays)

    @property
    def awaited(self) -> bool:
        return any(each.library.awaited for each in self.members)

    @cached_property
    def spans(self) -> tuple[Integers, Integers]:
        """Each entry's first byte, and the one past its last."""
        reaches = np.stack([(self.layouts.rows - 1) * self.row_bytes, (self.layouts.cols - 1) * self.col_bytes])
        low = self.addresses + np.minimum(reaches, 0).sum(0)
        high = self.addresses + np.maximum(reaches, 0).sum(0) + self.layouts.dtype.size
        return low, np.where(self.filled, high, low)

    @cached_property
    def same_as(self) -> Integers:
        """For each group, the first group whose entry has the same address, strides and shape."""
        order = np.lexsort(self._table[:5])
        starts = np.ones(len(order), bool)
        starts[1:] = (np.diff(self._table[:5, order]) != 0).any(0)
        same_as = np.empty_like(order)
        same_as[order] = order[starts][np.cumsum(starts) - 1]
        return same_as

    @cached_property
    def distinct(self) -> Integers:
        """The groups whose entry has elements and repeats no earlier one."""
        return np.flatnonzero(self.filled & (self.same_as == np.arange(len(self.same_as))))

    @cached_property
    def host_contents(self) -> list[transfer.NumpyArray]:
        """Live NumPy views of entries of one axis. An entry on a device appears as -1 throughout."""
        return [
            owner if isinstance(owner, np.ndarray)
            else transfer.host_array(self.entry(group)) if self.on_host[group]
            else np.full(self.layouts.cols[group], -1)
            for group, owner in enumerate(self._owners)
        ]  # fmt: skip

    def made_native(self) -> "ArrayList":
        """This list, with copies in place of any entries that are byte-swapped or misaligned."""
        if self._native.all():
            return self
        if (group := first(~self.on_host & (self._native == 0))) is not None:
            raise ArgumentError(f"{self.name_of(group)} is not aligned to its element size; pass a copy")
        groups, dtype = len(self.addresses), self.layouts.dtype.numpy
        views = list(map(self.entry, range(1 if self.layouts.shared else groups)))
        size = sum(transfer.host_array(each).nbytes for each in views if not each.native)
        room.require({f"copies of {self.name_of('...')}": size}, None, "pass aligned arrays in the native byte order")
        copies = [each if each.native else transfer.host_array(each).astype(dtype) for each in views]
        native = ArrayList(self.template, copies, groups)
        native.arrays, native.copied = self.arrays, True
        return native

    def check_writable(self) -> None:
        rows, cols, size = self.layouts.rows, self.layouts.cols, self.layouts.dtype.size
        down, along = abs(self.row_bytes), abs(self.col_bytes)
        by_rows = ((cols < 2) | (along >= size)) & ((rows < 2) | (down >= np.maximum(along * cols, size)))
        by_cols = (down >= size) & (along >= down * rows)
        for suspect in np.flatnonzero(~(by_rows | by_cols) | (self._writable == 0)).tolist():
            outputs.check_writable(self.name_of(suspect), self.entry(suspect))
        if (group := first(self._native == 0)) is not None:
            raise ArgumentError(f"{self.name_of(group)} is byte-swapped or misaligned; pass a plain array")


class ArrayLists(Library):
    """The library of `ArrayList`. It hands each job to the libraries of the entries."""

    def owns(self, array: object) -> bool:
        return isinstance(array, ArrayList)

    def view(self, array: ArrayList) -> _core.View:
        return array.view

    def empty(self, spec: Any, like: ArrayList, device: Device, stream: Stream) -> ArrayList:
        library, example = like.leader.library, like.leader.arrays[0]
        arrays = [library.empty(each, example, device, stream) for each in spec.specs]
        return ArrayList(spec.name, arrays, len(arrays))

    def lender(self, size: int, like: ArrayList, device: Device, stream: Stream | None) -> Lender | None:
        return like.leader.library.lender(size, like.leader.arrays[0], device, stream)

    def names_stream(self, array: ArrayList) -> bool:
        return array.leader.library.names_stream(array.leader.arrays[0])

    def current_stream(self, array: ArrayList, device: Device) -> Stream:
        return array.leader.library.current_stream(array.leader.arrays[0], device)

    def acquire(self, array: ArrayList, device: Device, stream: Stream, chosen: bool) -> None:
        for members in array.members:
            if members.on_device:
                for entry in members.to_order(stream, chosen):
                    members.library.acquire(entry, device, stream, chosen)

    def release(self, array: ArrayList, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        for members in array.members:
            if members.on_device or written:
                for entry in members.to_order(stream, chosen):
                    members.library.release(entry, device, stream, chosen, written)
            if written and members.shortcut and members.shortcut.written:
                members.shortcut.written(members.arrays)

    def deliver(self, result: ArrayList, like: ArrayList) -> list[Any]:
        library, example = like.leader.library, like.leader.arrays[0]
        return [library.deliver(each, example) for each in result.arrays]


LISTS = ArrayLists()


def table_of(layouts: dict[int, Layouts], lists: Sequence[Any], device: Device, stream: Stream) -> _core.View:
    """The table from which kernels learn where every entry is, in memory that `device` reads.

    `layouts` says which positions of `lists` go into it. The table keeps them alive.
    """
    entries = np.concatenate([each.entries(lists[position].addresses).ravel() for position, each in layouts.items()])
    table = NUMPY.view(entries)
    if not device.reads_host_memory:
        table = transfer.upload(table, device, stream)
    return _core.View(table.address, table.dtype, table.shape, table.strides, table.memory, owner=(table, lists))
