"""Runs a blueprint: allocates the results, copies host arrays over and back, and keeps streams in order."""

from functools import partial
from typing import Any

from anygemm import _core
from anygemm.arrays import inflight, outputs, transfer
from anygemm.arrays.arguments import library_for, quantized_in, views_of
from anygemm.arrays.libraries import NUMPY, OWN, PACKED, is_committed, library_of, rank
from anygemm.arrays.lists import ArrayList, table_of
from anygemm.arrays.mirror import Mirror
from anygemm.arrays.quantized import memory_of
from anygemm.arrays.untraced import untraced
from anygemm.backends.protocol import Device, Lender, Library, Stream
from anygemm.compilation import kernels
from anygemm_builder.model.errors import ArgumentError, Error, OutOfMemoryError
from anygemm_builder.model.tensors import TensorSpec

from . import limits
from .blueprint import Blueprint
from .derived import Keeper
from .request import OPERANDS
from .upgrade import Upgrade


class Variant:
    """A blueprint with its kernels loaded. It keeps none of the caller's arrays, so threads may share it."""

    @untraced
    def __init__(self, blueprint: Blueprint, arguments: _core.Arguments, ready: kernels.Images | None = None) -> None:
        """Loads the kernels, and works out what each call must allocate, copy and wait for.

        `ready` holds any images that have been compiled for it in the background.
        """
        assert blueprint.device is not None
        self.device, self.request, self.posed = blueprint.device, blueprint.request, blueprint.posed
        self.output_positions, self.on_device = blueprint.output_positions, blueprint.on_device
        self.package, self.interleaved = self.request.package, arguments.interleaved
        views = views_of(arguments)
        self.libraries = {position: library_for(arguments[position]) for position in views}
        self.types = [type(arguments[position]) for position in views]  # kept alive, as the key holds their addresses
        for position in self.on_device:
            if not views[position].native:
                raise ArgumentError(f"{self.request.names[position]} is not aligned to its element size; pass a copy")

        # Results take their kind and stream from the lead: a device array if there is one, or else an operand.
        operands = [position for position in range(OPERANDS) if position in views]
        self.lead = _lead({position: arguments[position] for position in self.on_device or operands})
        self.library = self.libraries[self.lead]
        results = zip(self.output_positions, self.posed.results, strict=True)
        self.fresh: dict[int, Any] = {position: spec for position, spec in results if position not in views}
        """The layout of each result that the call allocates, by position. The caller has `given` the others."""
        self.given = [position for position in self.output_positions if position in views]
        results_are_copied_back = not (self.on_device or self.device.reads_host_memory)
        self.staged = blueprint.staged + (list(self.fresh) if results_are_copied_back else [])
        self.released = sorted({*self.on_device, *self.output_positions})
        self.inspects = any(position in blueprint.on_host for position in self.request.operation.inspected)
        awaited = (_awaited(memory_of(arguments[position]), self.device) for position in self.on_device)
        self.synchronous = bool(blueprint.on_host) or any(awaited)
        self.workspace_bytes = blueprint.schedule.workspace_bytes

        limits.check_call(blueprint)
        self.program = transfer.with_room(self.device, partial(kernels.program, self.device, blueprint.schedule, ready))
        self.rows = blueprint.rows
        if self.rows:
            self.program = self.program.with_rows(blueprint.problem.m)
        self.keeper = Keeper(self.device, blueprint.schedule) if blueprint.schedule.setup else None
        self.direct = self._direct_call(memory_of(arguments[self.lead]))
        self._upgrade = Upgrade(self.request) if blueprint.provisional else None

    def for_rows(self, rows: int, arguments: _core.Arguments) -> "Variant":
        """Copies this variant for a call that differs only in M, which is one of `self.rows`. It skips all checks."""
        first = arguments.view(0)
        assert first is not None
        variant = object.__new__(Variant)
        vars(variant).update(vars(self), _upgrade=Upgrade(self.request))
        variant.fresh = {at: TensorSpec((*first.shape[:-1], x.shape[-1]), x.dtype) for at, x in self.fresh.items()}
        variant.program = self.program.with_rows(rows)
        variant.direct = variant._direct_call(memory_of(arguments[self.lead]))
        return variant

    @property
    def calls_to_review(self) -> int:
        """After how many more calls the dispatcher should call `review`, or 0 if never."""
        return self._upgrade.calls_to_review if self._upgrade else 0

    @untraced
    def review(self, arguments: _core.Arguments) -> "Variant":
        """The variant to use from now on: one with a better kernel if that is ready, or else this one."""
        if self._upgrade is None or (better := self._upgrade.advance(arguments)) is None:
            return self
        try:
            return Variant(better.blueprint, arguments, better.images)
        except OutOfMemoryError:
            self._upgrade = None
            return self

    def _direct_call(self, like: object) -> _core.DirectCall | None:
        """Lets the dispatcher run this variant without Python. None unless a call only allocates and launches."""
        plain = not (self.staged or self.inspects or self.interleaved or (self.on_device and self.synchronous))
        alike = all(self.libraries[position] in (self.library, PACKED) for position in self.on_device + self.given)
        shortcut = self.library.shortcut(like, list(self.fresh.values())) if plain and alike else None
        if shortcut is None:
            return None
        return _core.DirectCall(
            program=self.program,
            allocators=list(zip(self.fresh, shortcut.allocators, strict=True)),
            given=self.given,
            stream_handle=shortcut.stream_handle,
            lender=self._lender(like, None),
            keeper=self.keeper,
            written=shortcut.written,
            allocation_failed=partial(_allocation_failed, self.fresh),
            package=self.package,
            synchronous=self.synchronous,
        )

    def _lender(self, like: object, stream: Stream | None) -> Lender | None:
        """A function that borrows the workspace from the arrays' library, which may be holding all free memory."""
        size = self.workspace_bytes
        lender = self.library.lender(size, like, self.device, stream) if size and self.on_device else None
        return lender and partial(_lend, lender, size)

    def stream_for(self, objects: list[Any], given_stream: object) -> Stream:
        """The stream of a call: the given one, or else the current one of its device arrays' library."""
        if given_stream is not None:
            return self.device.plugin.stream(given_stream, self.device)
        for position in (self.lead, *self.on_device) if self.on_device else ():
            if self.libraries[position].names_stream(objects[position]):
                return self.libraries[position].current_stream(objects[position], self.device)
        return Stream()

    @untraced
    def __call__(self, arguments: _core.Arguments, given_stream: object, table: _core.View | None = None) -> Any:
        """Runs any call, with host arrays to copy, lists, several libraries or a chosen stream. It uses up `arguments`.

        `table` is the table of the call's lists, if that has been made already.
        """
        device, objects, chosen = self.device, list(map(memory_of, arguments.objects)), given_stream is not None
        like = objects[self.lead]
        stream = self.stream_for(objects, given_stream)
        if self.interleaved:
            names = self.request.names
            outputs.check_distinct({names[at]: view for at in self.given if (view := arguments.view(at))})
        if self.inspects:
            self.request.operation.inspect(self.posed, arguments)

        for position in self.on_device:
            self.libraries[position].acquire(objects[position], device, stream, chosen)
        for position, spec in self.fresh.items():
            try:
                arguments[position] = objects[position] = self.library.empty(spec, like, device, stream)
            except Exception as error:
                _allocation_failed(self.fresh, position, error)
                raise
        self._launch(arguments, objects, stream, table)

        for position in self.released:
            library = self.libraries.get(position) or library_for(objects[position])
            if library is not NUMPY:
                library.release(objects[position], device, stream, chosen, position in self.output_positions)
        results = []
        for position in self.output_positions:
            result = objects[position]
            if position in self.fresh:
                result = self.library.deliver(result, like)
            results.append(result.given if isinstance(result, ArrayList) else result)
        return self.package(tuple(results)) if self.package else results[0]

    def _launch(self, arguments: _core.Arguments, objects: list[Any], stream: Stream, table: _core.View | None) -> None:
        copies = {position: self._stage(arguments, position, stream) for position in self.staged}
        if self.posed.table:
            if table is None:
                lists = [copies.get(position, each) for position, each in enumerate(objects)]
                table = table_of(self.posed.table, lists, self.device, stream)
            arguments[0] = table
        lender = self._lender(objects[self.lead], stream)
        loan = lender() if lender else None
        kept = self.keeper(objects[1]) if self.keeper else 0
        run = partial(self.program.run, arguments, stream.handle, self.synchronous, loan[0] if loan else 0, kept)
        try:
            if self.workspace_bytes and not loan:  # the program allocates it, before it launches anything
                transfer.with_room(self.device, run)
            else:
                run()
        finally:
            if not self.synchronous:
                inflight.hold(_core.Event(self.device.native, stream.handle), (arguments, stream, self.program))
        for position, copy in copies.items():
            if position in self.output_positions:
                copy.copy_back()

    def _stage(self, arguments: _core.Arguments, position: int, stream: Stream) -> transfer.Staged | Mirror:
        """Copies a host argument to the device. An output that the kernels write in full is only allocated there."""
        with_contents = position not in self.output_positions or self.posed.problem.keeps_outputs
        if isinstance(given := arguments[position], ArrayList):
            return Mirror(given, self.device, stream, with_contents)
        view = arguments.view(position)
        assert view is not None
        staged = transfer.Staged(view, self.device, stream, with_contents)
        arguments[position] = staged.copy
        return staged


def _example(argument: object) -> tuple[Library, object]:
    """An array that stands for an argument, with its library."""
    if isinstance(argument, ArrayList):
        return argument.leader.library, argument.leader.arrays[0]
    return library_of(argument), argument


def _lead(candidates: dict[int, object]) -> int:
    """The position of the argument whose library, and whose JAX device, the results follow."""
    plain = {position: each for position, each in candidates.items() if not quantized_in(each)}
    examples = {position: _example(memory_of(argument)) for position, argument in (plain or candidates).items()}
    best = min((library for library, _ in examples.values()), key=rank)
    positions = [position for position, (library, _) in examples.items() if library is best]
    return max(positions, key=lambda position: is_committed(*examples[position]))


def _awaited(argument: object, device: Device) -> bool:
    """Whether this argument makes the call wait for its kernels before it returns. Ctrl-C can end such a wait."""
    if device.kind == "cpu" and _example(argument)[0] is OWN:  # see `OwnArrays.release`
        return True
    return argument.awaited if isinstance(argument, ArrayList) else library_of(argument).awaited


def _ran_out_of_memory(error: Exception) -> bool:
    """Whether an error is another library's way of saying that it is out of memory."""
    return not isinstance(error, Error) and (isinstance(error, MemoryError) or "memory" in str(error).lower())


def _allocation_failed(fresh: dict[int, Any], position: int, error: Exception) -> None:
    if _ran_out_of_memory(error):
        raise outputs.too_large(fresh[position], "not so much is free") from error


def _lend(lender: Lender, size: int) -> tuple[int, object] | None:
    try:
        return lender()
    except Exception as error:
        if _ran_out_of_memory(error):
            raise OutOfMemoryError(f"the device has no room for {size} bytes of workspace; free some arrays") from error
        raise
