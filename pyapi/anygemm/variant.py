"""A call that has been checked, placed and planned, for one combination of layouts and alignments."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from anygemm_builder.builder import Candidate
from anygemm_builder.config import Config
from anygemm_builder.dtypes import BY_CODE
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, Error, PlacementError
from anygemm_builder.problem import PRECISIONS
from anygemm_builder.target import Target
from anygemm_builder.tensors import ArrayArgument, ScalarArgument

from . import _core, inflight, kernels, outputs, transfer
from .backend import HOST, Device, Stream
from .collective import CollectiveBuilder
from .libraries import NUMPY, OWN, library_of
from .placement import place
from .request import NOWHERE, Described, Request


class Blueprint:
    """The problem that a call poses and the kernels chosen for it. With a `target`, it needs no device."""

    def __init__(self, request: Request, arguments: _core.Arguments, target: Target | None, runnable: bool) -> None:
        _check_options(request)
        self.request = request
        names = request.names
        self.views = {position: view for position in range(len(names)) if (view := arguments.view(position))}
        self.output_positions = range(len(names) - len(request.out_dtypes), len(names))
        for position, view in self.views.items():
            if view.dtype not in BY_CODE:
                raise ArgumentTypeError(f"{names[position]} has the unsupported type {arguments[position].dtype}")
        for position in self.output_positions:
            if position in self.views:
                outputs.check_writable(names[position], self.views[position])
            elif arguments[position] is not None:
                raise ArgumentTypeError(f"{names[position]} must be an array, not {arguments[position]!r}")

        self.device = self._place(target) if runnable or target is None else None
        reaches_host = self.device is None or self.device.reads_host_memory
        self.staged = [
            position
            for position, view in self.views.items()
            if view.memory == HOST and not (reaches_host and view.native)
        ]
        described = [self._describe(position, arguments[position]) for position in range(len(names))]
        self.problem, self.results = request.operation.problem(request, described, arguments.aliased)

        if self.device is not None:
            target = replace(target, backend=self.device.backend) if target else self.device.target
        assert target is not None
        self.builder = CollectiveBuilder(target)
        self.choose(self.builder.choose(self.problem, request.config))

    def choose(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.schedule = self.builder.schedule(self.problem, candidate)

    def _place(self, target: Target | None) -> Device:
        request, names = self.request, self.request.names
        memories = {names[position]: view.memory for position, view in self.views.items() if view.memory != NOWHERE}
        backend = target.backend if target and target.backend and request.backend == "auto" else request.backend
        device = place(memories, backend, request.device)
        if target and not _can_run(device, target):
            raise PlacementError(
                f"this plan is for the target {target.name}, which {device!r} cannot run; plan without target="
            )
        return device

    def _describe(self, position: int, given: object) -> Described:
        if (view := self.views.get(position)) is None:
            kinds = (bool, int, float, complex)
            return None if given is None else ScalarArgument(position, next(k for k in kinds if isinstance(given, k)))
        if position in self.staged or not view.native:
            return ArrayArgument(position, transfer.dense_spec(view))
        return ArrayArgument(position, transfer.spec_of(view), view.alignment)


def _check_options(request: Request) -> None:
    if request.precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {request.precision!r}")
    if not isinstance(request.config, Config | None):
        raise ArgumentTypeError(f"config must be an anygemm.Config, not {type(request.config).__name__}")


def _can_run(device: Device, target: Target) -> bool:
    own = device.target
    return (
        target.backend in (None, device.backend)
        and (target.architecture in ("", own.architecture) or bool(own.vector_bytes and target.vector_bytes))
        and (own.vector_bytes > 0 or target.vector_bytes == 0)
    )


class Variant:
    """Runs a blueprint. It holds no array, so it may be cached for good and shared between threads."""

    def __init__(self, blueprint: Blueprint, arguments: _core.Arguments) -> None:
        assert blueprint.device is not None
        self.device, self.request = blueprint.device, blueprint.request
        views, blueprint.views = blueprint.views, {}
        self.blueprint = blueprint
        self.output_positions = blueprint.output_positions
        self.libraries = {position: library_of(arguments[position]) for position in views}
        self.types = [type(arguments[position]) for position in views]  # their addresses are in the cache's key
        self.interleaved = arguments.interleaved
        self.on_device = [position for position, view in views.items() if view.memory != HOST]
        for position in self.on_device:
            if not views[position].native:
                raise ArgumentError(f"{self.request.names[position]} is not aligned to its element size; pass a copy")

        # The result is of the first kind that says the most: on a device before on the host, NumPy's last.
        leaders = self.on_device or range(self.request.operation.operands)
        self.lead = min(leaders, key=lambda position: self.libraries[position] in (NUMPY, OWN))
        self.library = self.libraries[self.lead]
        self.fresh = {
            p: spec for p, spec in zip(self.output_positions, blueprint.results, strict=True) if p not in views
        }
        self.given = [position for position in self.output_positions if position in views]
        self.staged = blueprint.staged + ([] if self.on_device or self.device.reads_host_memory else list(self.fresh))
        self.synchronous = len(self.on_device) < len(views)

        room = self.device.target.memory_bytes if self.on_device else outputs.host_memory_bytes()
        for spec in self.fresh.values():
            if spec.nbytes > room:
                raise outputs.too_large(
                    spec, f"{self.device.name if self.on_device else 'the host'} has {room / 2**30:,.1f}"
                )

        plain = not (self.staged or self.interleaved or (self.on_device and self.synchronous))
        alike = all(self.libraries[position] is self.library for position in self.on_device + self.given)
        self.shortcut = (
            self.library.shortcut(arguments[self.lead], list(self.fresh.values())) if plain and alike else None
        )
        self.allocators = list(zip(self.fresh, self.shortcut.allocators, strict=True)) if self.shortcut else []
        self.single = None if self.request.returns_tuple else self.output_positions[0]

    @cached_property
    def program(self) -> _core.Program:
        return kernels.program(self.device, self.blueprint.schedule)

    def __call__(self, arguments: _core.Arguments, stream: object) -> Any:
        shortcut = self.shortcut
        if shortcut is None or stream is not None:
            return self._run_in_general(arguments, stream)
        for position, allocate in self.allocators:
            arguments[position] = self._allocated(position, allocate)
        self.program.run(arguments, shortcut.stream_handle(), self.synchronous)
        if shortcut.written:
            for position in self.given:
                shortcut.written(arguments[position])
        if self.single is not None:
            return arguments[self.single]
        return tuple(arguments[position] for position in self.output_positions)

    def _allocated(self, position: int, allocate: Callable[[], object]) -> object:
        try:
            return allocate()
        except (MemoryError, RuntimeError) as error:  # each library has its own class for it
            if isinstance(error, Error) or not (isinstance(error, MemoryError) or "memory" in str(error).lower()):
                raise
            raise outputs.too_large(self.fresh[position], "not so much is free") from error

    def _run_in_general(self, arguments: _core.Arguments, given_stream: object) -> Any:
        """With host arrays to copy, several libraries, a chosen stream, or memory that must be kept alive."""
        device, library, like = self.device, self.library, arguments[self.lead]
        chosen = given_stream is not None
        if chosen:
            stream = device.plugin.stream(given_stream, device)
        else:
            stream = library.current_stream(like, device) if self.on_device else Stream()
        if self.interleaved:
            names = self.request.names
            outputs.check_distinct({names[p]: view for p in self.given if (view := arguments.view(p))})
        program = self.program

        for position in self.on_device:
            self.libraries[position].acquire(arguments[position], device, stream, chosen)
        for position, spec in self.fresh.items():
            arguments[position] = self._allocated(position, lambda spec=spec: library.empty(spec, like, device, stream))  # type: ignore[misc]
        originals = [arguments[position] for position in range(len(arguments))]

        staged = {position: view for position in self.staged if (view := arguments.view(position))}
        for position, view in staged.items():
            if position in self.output_positions:
                arguments[position] = transfer.allocate(transfer.dense_spec(view), device, stream)
            else:
                arguments[position] = transfer.upload(view, device, stream)
        try:
            program.run(arguments, stream.handle, self.synchronous)
        finally:
            if not self.synchronous:
                inflight.hold(_core.Event(device.native, stream.handle), (arguments, stream))
        for position in self.output_positions:
            if position in staged:
                transfer.download(arguments[position], staged[position], device, stream)

        for position in {*self.on_device, *self.output_positions}:
            owner = self.libraries.get(position) or library_of(originals[position])
            if owner is not NUMPY:
                owner.release(originals[position], device, stream, chosen, position in self.output_positions)
        results = [
            library.deliver(originals[p], like) if p in self.fresh else originals[p] for p in self.output_positions
        ]
        return tuple(results) if self.single is None else results[0]
