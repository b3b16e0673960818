"""A call that has been checked, placed and planned, for one combination of layouts and alignments."""

from dataclasses import replace

from anygemm_builder.builder import Candidate
from anygemm_builder.config import Config
from anygemm_builder.dtypes import BY_CODE
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, PlacementError
from anygemm_builder.problem import PRECISIONS
from anygemm_builder.target import Target
from anygemm_builder.tensors import ArrayArgument, ScalarArgument

from . import _core, outputs, transfer, tuning_store
from .backend import HOST, Device
from .collective import CollectiveBuilder
from .placement import place
from .request import NOWHERE, Described, Request


def views_of(arguments: _core.Arguments) -> dict[int, _core.View]:
    return {position: view for position in range(len(arguments)) if (view := arguments.view(position))}


class Blueprint:
    """The problem that a call poses and the kernels chosen for it. With a `target`, it needs no device.

    It holds no array.
    """

    def __init__(self, request: Request, arguments: _core.Arguments, target: Target | None, runnable: bool) -> None:
        _check_options(request)
        self.request = request
        names = request.names
        views = views_of(arguments)
        self.output_positions = range(len(names) - len(request.out_dtypes), len(names))
        for position, view in views.items():
            if view.dtype not in BY_CODE:
                raise ArgumentTypeError(f"{names[position]} has the unsupported type {arguments[position].dtype}")
        for position in self.output_positions:
            if position in views:
                outputs.check_writable(names[position], views[position])
            elif arguments[position] is not None:
                raise ArgumentTypeError(f"{names[position]} must be an array, not {arguments[position]!r}")

        self.device = self._place(views, target) if runnable or target is None else None
        reaches_host = self.device is None or self.device.reads_host_memory
        self.staged = [
            position for position, view in views.items() if view.memory == HOST and not (reaches_host and view.native)
        ]
        self.described = [
            self._describe(position, arguments[position], views.get(position)) for position in range(len(names))
        ]
        self.problem, self.results = request.operation.problem(request, self.described, arguments.aliased)

        if self.device is not None:
            target = replace(target, backend=self.device.backend) if target else self.device.target
        assert target is not None
        self.builder = CollectiveBuilder(target)
        tuned = self._stored_choice()
        self.choose(tuned or self.builder.choose(self.problem, request.config), tuned=tuned is not None)

    def _stored_choice(self) -> Candidate | None:
        config = tuning_store.look_up(self.builder.target, self.problem, self.request.config)
        return self.builder.accepts(self.problem, config) if config else None

    def choose(self, candidate: Candidate, tuned: bool) -> None:
        self.candidate, self.tuned = candidate, tuned
        self.schedule = self.builder.schedule(self.problem, candidate)

    def _place(self, views: dict[int, _core.View], target: Target | None) -> Device:
        request, names = self.request, self.request.names
        memories = {names[position]: view.memory for position, view in views.items() if view.memory != NOWHERE}
        backend = target.backend if target and target.backend and request.backend == "auto" else request.backend
        device = place(memories, backend, request.device)
        if target and not _can_run(device, target):
            raise PlacementError(
                f"this plan is for the target {target.name}, which {device!r} cannot run; plan without target="
            )
        return device

    def _describe(self, position: int, given: object, view: _core.View | None) -> Described:
        if view is None:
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
