"""A call that has been checked, placed and planned, for one combination of layouts and alignments."""

from anygemm import _core
from anygemm.arrays import outputs, transfer
from anygemm.backends.protocol import HOST
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import ArgumentTypeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument

from .decision import Decision, check_options, device_for
from .request import Described, Request


def scalar(position: int, given: object) -> ScalarArgument | None:
    kinds = (bool, int, float, complex)
    return None if given is None else ScalarArgument(position, next(k for k in kinds if isinstance(given, k)))


def views_of(arguments: _core.Arguments) -> dict[int, _core.View]:
    return {position: view for position in range(len(arguments)) if (view := arguments.view(position))}


class Blueprint(Decision):
    def __init__(self, request: Request, arguments: _core.Arguments, target: Target | None, runnable: bool) -> None:
        check_options(request)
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

        memories = {names[position]: view.memory for position, view in views.items()}
        device = device_for(request, memories, target) if runnable or target is None else None
        reaches_host = device is None or device.reads_host_memory
        self.staged = [
            position for position, view in views.items() if view.memory == HOST and not (reaches_host and view.native)
        ]
        self.described = [
            self._describe(position, arguments[position], views.get(position)) for position in range(len(names))
        ]
        problem, self.results = request.operation.problem(request, self.described, arguments.aliased)
        super().__init__(request, problem, device, target)

    def _describe(self, position: int, given: object, view: _core.View | None) -> Described:
        if view is None:
            return scalar(position, given)
        if position in self.staged or not view.native:
            return ArrayArgument(position, transfer.dense_spec(view))
        return ArrayArgument(position, transfer.spec_of(view), view.alignment)
