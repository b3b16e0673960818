"""Launches the list form. A call hands its kernels one table, which says where every array is."""

from functools import cached_property
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.arrays import inflight, transfer
from anygemm.arrays.libraries import NUMPY, library_of, rank
from anygemm.backends.protocol import Device, Library, Stream
from anygemm.compilation import kernels
from anygemm.planning.variant import allocation_failed
from anygemm_builder.model.tensors import TensorSpec

from .columns import Column
from .mirror import Mirror
from .operation import A, B
from .survey import ListDecision, Survey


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
        return self.survey.arguments(reachable(np.concatenate(entries), self.device, stream))


def reachable(array: transfer.NumpyArray, device: Device, stream: Stream) -> _core.View:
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
