"""Runs a blueprint: allocates the results, copies host arrays over and back, and keeps streams in order."""

from functools import partial
from typing import Any

from anygemm import _core
from anygemm.arrays import inflight, outputs, transfer
from anygemm.arrays.libraries import NUMPY, library_of, rank
from anygemm.backends.protocol import HOST, Stream
from anygemm.compilation import kernels
from anygemm_builder.model.errors import ArgumentError, Error
from anygemm_builder.model.tensors import TensorSpec

from .blueprint import Blueprint, views_of
from .request import OPERANDS


class Variant:
    """It holds no array, so it may be cached for good and shared between threads."""

    def __init__(self, blueprint: Blueprint, arguments: _core.Arguments) -> None:
        assert blueprint.device is not None
        self.device, self.request, self.output_positions = (
            blueprint.device,
            blueprint.request,
            blueprint.output_positions,
        )
        views = views_of(arguments)
        self.libraries = {position: library_of(arguments[position]) for position in views}
        self.types = [type(arguments[position]) for position in views]  # their addresses are in the dispatcher's key
        self.interleaved = arguments.interleaved
        self.on_device = [position for position, view in views.items() if view.memory != HOST]
        for position in self.on_device:
            if not views[position].native:
                raise ArgumentError(f"{self.request.names[position]} is not aligned to its element size; pass a copy")

        # The result is of the first kind that says the most: on a device before on the host, NumPy's last.
        leaders = self.on_device or range(OPERANDS)
        self.lead = min(leaders, key=lambda position: rank(self.libraries[position]))
        self.library = self.libraries[self.lead]
        self.fresh = {
            p: spec for p, spec in zip(self.output_positions, blueprint.results, strict=True) if p not in views
        }
        self.given = [position for position in self.output_positions if position in views]
        self.staged = blueprint.staged + ([] if self.on_device or self.device.reads_host_memory else list(self.fresh))
        self.problem = blueprint.problem
        self.inspected = [p for p in self.request.operation.inspected if p in views and p not in self.on_device]
        self.synchronous = len(self.on_device) < len(views)

        room = self.device.target.memory_bytes if self.on_device else outputs.host_memory_bytes()
        for spec in self.fresh.values():
            if spec.nbytes > room:
                raise outputs.too_large(
                    spec, f"{self.device.name if self.on_device else 'the host'} has {room / 2**30:,.1f}"
                )
        self.program = kernels.program(self.device, blueprint.schedule)
        self.direct = self._direct_call(arguments[self.lead])

    def _direct_call(self, like: object) -> _core.DirectCall | None:
        plain = not (self.staged or self.inspected or self.interleaved or (self.on_device and self.synchronous))
        alike = all(self.libraries[position] is self.library for position in self.on_device + self.given)
        shortcut = self.library.shortcut(like, list(self.fresh.values())) if plain and alike else None
        if shortcut is None:
            return None
        return _core.DirectCall(
            program=self.program,
            allocators=list(zip(self.fresh, shortcut.allocators, strict=True)),
            given=self.given,
            stream_handle=shortcut.stream_handle,
            written=shortcut.written,
            allocation_failed=partial(allocation_failed, self.fresh),
            package=self.request.package,
            synchronous=self.synchronous,
        )

    def __call__(self, arguments: _core.Arguments, given_stream: object) -> Any:
        """The general path: for host arrays to copy, several libraries, a chosen stream, or memory to keep alive."""
        device, library, like = self.device, self.library, arguments[self.lead]
        chosen = given_stream is not None
        if chosen:
            stream = device.plugin.stream(given_stream, device)
        else:
            stream = library.current_stream(like, device) if self.on_device else Stream()
        if self.interleaved:
            names = self.request.names
            outputs.check_distinct({names[p]: view for p in self.given if (view := arguments.view(p))})
        if self.inspected:
            contents = {p: transfer.host_array(view) for p in self.inspected if (view := arguments.view(p))}
            self.request.operation.inspect(self.problem, contents)

        for position in self.on_device:
            self.libraries[position].acquire(arguments[position], device, stream, chosen)
        for position, spec in self.fresh.items():
            try:
                arguments[position] = library.empty(spec, like, device, stream)
            except Exception as error:
                allocation_failed(self.fresh, position, error)
                raise
        originals = [arguments[position] for position in range(len(arguments))]
        self._launch(arguments, stream)

        for position in {*self.on_device, *self.output_positions}:
            owner = self.libraries.get(position) or library_of(originals[position])
            if owner is not NUMPY:
                owner.release(originals[position], device, stream, chosen, position in self.output_positions)
        results = [
            library.deliver(originals[p], like) if p in self.fresh else originals[p] for p in self.output_positions
        ]
        return package(tuple(results)) if (package := self.request.package) else results[0]

    def _launch(self, arguments: _core.Arguments, stream: Stream) -> None:
        device = self.device
        staged = {position: view for position in self.staged if (view := arguments.view(position))}
        for position, view in staged.items():
            if position in self.output_positions and not self.problem.keeps_outputs:
                arguments[position] = transfer.allocate(transfer.dense_spec(view), device, stream)
            else:
                arguments[position] = transfer.upload(view, device, stream)
        try:
            self.program.run(arguments, stream.handle, self.synchronous)
        finally:
            if not self.synchronous:
                inflight.hold(_core.Event(device.native, stream.handle), (arguments, stream, self.program))
        for position, view in staged.items():
            if position in self.output_positions:
                transfer.download(arguments[position], view, device, stream)


def allocation_failed(fresh: dict[int, TensorSpec], position: int, error: Exception) -> None:
    """Each library has its own class for running out of memory."""
    if not isinstance(error, Error) and (isinstance(error, MemoryError) or "memory" in str(error).lower()):
        raise outputs.too_large(fresh[position], "not so much is free") from error
