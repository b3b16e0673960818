"""Runs the list form. A call hands its kernels one table, which says where every array is."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from anygemm_builder.errors import ArgumentTypeError, ShapeError
from anygemm_builder.grouped.lists import Layouts, first
from anygemm_builder.target import Target
from anygemm_builder.tensors import ArrayArgument, TensorSpec

from .. import _core, inflight, kernels, scratch, transfer
from ..backend import HOST, Device, Library, Stream
from ..dispatch import check_hashable
from ..libraries import NUMPY, library_of, rank
from ..planned import check_presence
from ..recent import Recent
from ..request import Request
from ..variant import allocation_failed
from . import indices
from .columns import Column
from .mirror import Mirror
from .operation import COLS, GATHER, ROWS, A, B
from .survey import ListDecision, Survey

_KEPT = 8
"""Each holds tables as long as its lists."""


class Compiled:
    """It holds no array, so it may be cached and shared between threads."""

    def __init__(self, decision: ListDecision) -> None:
        assert decision.device is not None
        self.decision, self.device = decision, decision.device
        self.program = kernels.program(self.device, decision.schedule)
        self._specs: dict[int, list[TensorSpec]] = {}

    def specs(self, position: int) -> list[TensorSpec]:
        if position not in self._specs:
            each = self.decision.table[position]
            shapes = zip(each.rows.tolist(), each.cols.tolist(), strict=True)
            self._specs[position] = [TensorSpec(shape, each.dtype) for shape in shapes]
        return self._specs[position]


class Launcher:
    """A call that is ready to be made, as often as wanted. It keeps its arrays alive."""

    def __init__(self, survey: Survey, compiled: Compiled, objects: tuple[object, ...], stream: object) -> None:
        self.survey, self.compiled, self.device = survey, compiled, compiled.device
        self.given = {at: objects[at] for at in survey.output_positions if at in survey.columns}
        self.chosen = None if stream is None else self.device.plugin.stream(stream, self.device)
        columns = survey.columns
        self.synchronous = any(each.on_host.any() for each in columns.values())
        self.staged = self.synchronous and not self.device.reads_host_memory

        on_device = {at: _members(each, ~each.on_host) for at, each in columns.items()}
        leaders = [x for each in on_device.values() for x in each] or [
            x for at in (A, B) for x in _members(columns[at])
        ]
        self.library, (self.like, *_) = min(leaders, key=lambda each: rank(each[0]), default=(NUMPY, (None,)))
        self.leads_on_device = any(on_device.values())
        # Such a library keeps all its arrays in order on one stream, so none of them needs a look.
        self.shortcut = self.library.shortcut(self.like, [])
        self.written = tuple(
            x for out in survey.outs for library, xs in _members(out) if library is self.library for x in xs
        )
        self.others = [
            (library, array, at in self.given)
            for at, each in columns.items()
            for library, arrays in (_members(each) if at in self.given else on_device[at])
            if library is not NUMPY and not (self.shortcut and library is self.library)
            for array in arrays
        ]

    def _stream(self) -> Stream:
        return self.chosen or (
            self.library.current_stream(self.like, self.device) if self.leads_on_device else Stream()
        )

    @cached_property
    def _lasting_arguments(self) -> _core.Arguments:
        return self._arguments(self.survey.columns, {}, self._stream())

    @property
    def _repeats(self) -> bool:
        """Whether every run has the same table."""
        return not self.staged and len(self.given) == len(self.survey.output_positions)

    def prepare(self) -> "Launcher":
        """Copies the table to the device now, which cannot be done while a CUDA graph is captured."""
        if self._repeats:
            _ = self._lasting_arguments
        return self

    def __call__(self) -> Any:
        survey, device, stream, chosen = self.survey, self.device, self._stream(), self.chosen is not None
        survey.inspect(self.compiled.decision)
        for library, array, _ in self.others:
            library.acquire(array, device, stream, chosen)
        fresh = {at: self._allocate(at, stream) for at in survey.output_positions if at not in self.given}
        self._launch(survey.columns | {at: Column("out[{}]", each, len(each)) for at, each in fresh.items()}, stream)

        made = [] if self.shortcut else [(self.library, array, True) for each in fresh.values() for array in each]
        for library, array, written in self.others + made:
            library.release(array, device, stream, chosen, written)
        if self.written and self.shortcut and self.shortcut.written:
            self.shortcut.written(self.written)
        results = tuple(
            [self.library.deliver(each, self.like) for each in fresh[at]] if at in fresh else self.given[at]
            for at in survey.output_positions
        )
        return results if survey.request.package else results[0]

    def _allocate(self, position: int, stream: Stream) -> list[Any]:
        specs, arrays = self.compiled.specs(position), []
        try:
            for spec in specs:
                arrays.append(self.library.empty(spec, self.like, self.device, stream))
        except Exception as error:
            allocation_failed(dict(enumerate(specs)), len(arrays), error)
            raise
        return arrays

    def _launch(self, columns: dict[int, Column], stream: Stream) -> None:
        mirrors: dict[int, Mirror] = {}
        written, problem = self.survey.output_positions, self.compiled.decision.problem
        for is_output in (False, True) if self.staged else ():
            some = {at: each for at, each in columns.items() if (at in written) == is_output}
            mirror = Mirror(list(some.values()), self.device, stream, problem.keeps_outputs or not is_output)
            mirrors |= dict.fromkeys(some, mirror)
        arguments = self._lasting_arguments if self._repeats else self._arguments(columns, mirrors, stream)
        try:
            self.compiled.program.run(arguments, stream.handle, self.synchronous)
        finally:
            if not self.synchronous:
                inflight.hold(_core.Event(self.device.native, stream.handle), (self, columns, arguments, stream))
        if self.staged:
            mirrors[written[0]].copy_back()

    def _arguments(self, columns: dict[int, Column], mirrors: dict[int, Mirror], stream: Stream) -> _core.Arguments:
        entries = [
            layouts.entries(mirrors[at].addresses(columns[at]) if mirrors else columns[at].addresses)
            for at, layouts in self.compiled.decision.table.items()
        ]
        return self.survey.arguments(_reachable(np.concatenate(entries), self.device, stream))


def _reachable(array: transfer.NumpyArray, device: Device, stream: Stream) -> _core.View:
    view = NUMPY.view(array)
    return view if device.reads_host_memory else transfer.upload(view, device, stream)


def _members(column: Column, where: Any = True) -> list[tuple[Library, tuple[Any, ...]]]:
    """Some of a column's arrays, by library."""
    arrays = column.arrays
    if not np.any(where) or not len(column.addresses):
        return []
    if not np.all(where):
        arrays = tuple(arrays[group] for group in np.flatnonzero(where).tolist())
    kinds = dict(zip(map(type, arrays), arrays, strict=True))
    if len(kinds) == 1:
        return [(library_of(arrays[0]), arrays)]
    return [(library_of(one), tuple(x for x in arrays if type(x) is kind)) for kind, one in kinds.items()]


_compiled: Recent[Compiled] = Recent(_KEPT)


def call(request: Request, objects: tuple[object, ...], stream: object) -> Any:
    check_hashable(request)
    survey = Survey(request, objects)
    compiled = _compiled.get(survey.key(), lambda: Compiled(survey.decide(None, runnable=True)))
    return Launcher(survey, compiled, objects, stream)()


def forget() -> None:
    """Makes later calls choose their kernels again."""
    _compiled.clear()


class PlannedLists:
    def __init__(self, request: Request, objects: tuple[object, ...], target: Target | None) -> None:
        survey = Survey(request, objects, planning=True)
        self._request, self._target, self._outputs = request, target, survey.output_positions
        self.decision = survey.decide(target, runnable=False)
        self.numbers = tuple(survey.numbers)
        self._layouts = {position: each.layouts for position, each in survey.columns.items()}
        self._compiled: Recent[Compiled] = Recent(_KEPT)

    def specs(self) -> tuple[object, ...]:
        specs: dict[int, object] = {}
        for position, each in self._layouts.items():
            entries = [each.spec(group) for group in range(len(each.ranks))]
            specs[position] = entries[0] if each.shared and entries else entries
        return tuple(specs.get(position, number) for position, number in enumerate(self.numbers))

    def call(self, objects: tuple[object, ...], stream: object) -> Any:
        return self._launcher(objects, stream)()

    def bind(self, objects: tuple[object, ...], stream: object) -> Callable[[], Any]:
        objects = tuple(list(each) if isinstance(each, list) else each for each in objects)  # the caller's may change
        launcher = self._launcher(objects, stream)
        return partial(self.call, objects, stream) if launcher.survey.copied else launcher.prepare()

    def forget(self) -> None:
        self._compiled.clear()

    def _launcher(self, objects: tuple[object, ...], stream: object) -> Launcher:
        survey = Survey(self._request, objects)
        return Launcher(survey, self._compiled.get(survey.key(), partial(self._compile, survey)), objects, stream)

    def _compile(self, survey: Survey) -> Compiled:
        for position, name in enumerate(self._request.names):
            planned, found = self._layouts.get(position), survey.columns.get(position)
            if position not in self._outputs:  # `out` may come and go
                check_presence(name, planned is not None, found is not None)
            if planned and found:
                _check_fit(planned, found.layouts)
        decision = survey.decide(self._target, runnable=True)
        for position in self._outputs:
            _check_type(self.decision.table[position], decision.table[position])
        decision.follow(self.decision)
        return Compiled(decision)

    def scratch(self, device: Device) -> _core.Arguments:
        entries, buffers = [], []
        for position, layouts in self.decision.table.items():
            contents = None
            if position in (GATHER, ROWS, COLS):
                layouts = replace(layouts, row_strides=np.ones_like(layouts.rows), col_strides=0 * layouts.rows)
                contents = np.concatenate([*map(indices.typical, layouts.rows.tolist(), layouts.cols.tolist())])
            reaches = np.stack([(layouts.rows - 1) * layouts.row_strides, (layouts.cols - 1) * layouts.col_strides])
            rooms = layouts.rows if contents is not None else abs(reaches).sum(0) // 16 * 16 + 32
            below = -np.minimum(reaches, 0).sum(0)
            starts = np.cumsum(rooms) - rooms if contents is not None or not layouts.shared else 0 * rooms
            spec = TensorSpec(int((starts + rooms).max()), layouts.dtype)
            buffers.append(scratch.array_like(ArrayArgument(position, spec), device, contents))
            entries.append(layouts.entries(buffers[-1].address + (starts + -(-below // 16) * 16) * layouts.dtype.size))
        table = _reachable(np.concatenate(entries), device, Stream())
        holder = _core.View(table.address, table.dtype, (), (), HOST, owner=(table, buffers))
        return _core.Arguments(self._request, (holder, *self.numbers[1:]), 0, 0)


def _check_type(planned: Layouts, found: Layouts) -> None:
    if found.dtype is not planned.dtype:
        raise ArgumentTypeError(
            f"{found.entry(0)} is {found.dtype}, but the plan's is {planned.dtype}; make a new plan"
        )


def _check_fit(planned: Layouts, found: Layouts) -> None:
    _check_type(planned, found)
    if len(found.rows) != len(planned.rows):
        raise ShapeError(f"there are {len(found.rows)} groups, but the plan has {len(planned.rows)}; make a new plan")
    if (group := first((found.numbers() != planned.numbers()).any(0))) is not None:
        strides = [(int(each.row_strides[group]), int(each.col_strides[group])) for each in (found, planned)]
        raise ShapeError(
            f"{found.about(group)} and element strides {strides[0]}, but the plan was made for {planned.shape(group)} "
            f"and {strides[1]}; make a new plan"
        )
