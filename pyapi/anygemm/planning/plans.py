"""`plan`: the choice and the compile of a call, done ahead of it and open to inspection."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from anygemm.arrays.placement import default_device, device_named
from anygemm.backends import registry
from anygemm.backends.protocol import Backend, Device
from anygemm.compilation import kernels
from anygemm.operations import convolution, grouped
from anygemm.operations import gemm as matmul
from anygemm.operations import nearest as neighbours
from anygemm.operations.grouped import listed
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, PlacementError
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from . import dispatch
from .explanation import Explanation, explain
from .planned import Planned, PlannedArrays
from .request import OPERANDS, Given, Parsed, Request

_PARSERS: dict[Callable[..., Any], Callable[[Given], Parsed]] = {
    matmul.gemm: lambda given: matmul.parse(**given),  # the plain call passes them by position, which is quicker
    grouped.grouped_gemm: grouped.parse,
    convolution.conv: convolution.parse_conv,
    convolution.convolve2d: convolution.parse_convolve2d,
    neighbours.nearest: neighbours.parse,
}


def plan(operation: Callable[..., Any], *args: Any, target: Target | str | None = None, **keywords: Any) -> "Plan":
    """Plans and compiles `operation(*args, **keywords)`, in which any array may be a `TensorSpec`.

    With `target`, a name such as "sm90" or a `Target`, it does so for a device that need not be present.
    """
    planned = Plan(operation, args, keywords, target)
    planned.compile()
    return planned


class Plan:
    """An operation with its shapes, strides, types and epilogue fixed. Call it with arrays like the planned ones.

    `plan` makes one. Made directly, it chooses its kernels but compiles none until it is called.
    """

    def __init__(
        self,
        operation: Callable[..., Any],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        target: Target | str | None,
    ) -> None:
        if not callable(operation) or operation not in _PARSERS:
            names = ", ".join(f"anygemm.{each.__name__}" for each in _PARSERS)
            raise ArgumentTypeError(f"the first argument of plan must be one of {names}")
        try:
            given = inspect.signature(operation).bind(*args, **keywords)
        except TypeError as error:
            hint = "; it takes all but its operands by keyword" if "positional" in str(error) else ""
            raise ArgumentTypeError(f"{operation.__name__}: {error}{hint}") from None
        given.apply_defaults()
        fields, objects, stream = _PARSERS[operation](given.arguments)
        self._set_up(Request(*fields), objects, None if target is None else registry.target_named(target), stream)

    def _set_up(self, request: Request, objects: tuple[object, ...], target: Target | None, stream: object) -> None:
        self._target, self._stream = target, stream
        dispatch.check_hashable(request)
        _check_target(target, request)
        kind = listed.PlannedLists if grouped.takes_lists(request) else PlannedArrays
        self._planned: Planned = kind(request, objects, target)
        self._decision = self._planned.decision
        self._rest = self._planned.numbers[OPERANDS:]
        self._objects = partial(request.operation.rebind, request, self._planned.numbers)

    def __getstate__(self) -> tuple[Any, ...]:
        """What was asked for and what was chosen. Kernels are compiled again, or come from the disk cache."""
        if self._stream is not None:
            raise ArgumentError("a plan that holds a stream cannot leave its process; give the stream to each call")
        decision = self._decision
        # Specs are in no memory, so a device that the arrays chose has to be named.
        request = decision.request
        if self.device and self.device is not default_device(request.backend):
            request = request._replace(device=self.device)
        return request, self._planned.specs(), self._target, self.config, decision.tuned

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        request, specs, target, config, tuned = state
        self._set_up(request, specs, target, None)
        if candidate := self._decision.builder.accepts(self.problem, config):
            self._decision.choose(candidate, tuned)

    @property
    def problem(self) -> Problem:
        return self._decision.problem

    @property
    def config(self) -> Config:
        return self._decision.candidate.config

    @property
    def target(self) -> Target:
        return self._decision.builder.target

    @property
    def device(self) -> Device | None:
        """None if the plan was made for a `target`."""
        return self._decision.device

    @property
    def source(self) -> str:
        """The C++ of the kernel that multiplies; empty if the result is."""
        schedule = self._decision.schedule
        return schedule.launches[schedule.main].source if schedule.launches else ""

    def explain(self) -> Explanation:
        """The problem, the chosen config, the launches, and how the other candidates fared."""
        return explain(self._decision)

    def emit(self, form: str) -> bytes:
        """The kernel that multiplies, as "source", or as its back end's "ptx", "cubin" or "spirv"."""
        if not self.source:
            raise ArgumentError("the result is empty, so there is no kernel to emit")
        return (
            self.source.encode() if form == "source" else self._backend().intermediate(form, self.source, self.target)
        )

    def compile(self) -> None:
        if self.device:
            kernels.program(self.device, self._decision.schedule)
        else:
            for launch in self._decision.schedule.launches:
                kernels.image(self._backend(), launch.source, self.target, None)

    def _backend(self) -> Backend:
        return registry.backend_named(self.target.backend) if self.target.backend else default_device().plugin

    def __call__(self, *args: Any, stream: Any = None, **keywords: Any) -> Any:
        # With the operands alone, everything else is as planned.
        plain = not keywords and len(args) == OPERANDS
        objects = args + self._rest if plain else self._objects(*args, **keywords)
        return self._planned.call(objects, self._stream if stream is None else stream)

    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """A function that makes this call each time it is run. It keeps the arrays alive."""
        return self._planned.bind(self._objects(*args, **keywords), self._stream if stream is None else stream)

    def tune(self, candidates: int = 12, *, progress: bool = True) -> Config:
        """Times the best candidates on scratch buffers, and keeps the fastest, here and in the tuning store."""
        from .tuning import tune  # it draws with a library that is slow to import

        tune(self._decision, self._planned.scratch, candidates, progress)
        self._planned.forget()
        listed.forget()
        dispatch.forget()
        return self.config

    def __repr__(self) -> str:
        return f"<Plan for {self.problem} on {self.target.name}>"


def _check_target(target: Target | None, request: Request) -> None:
    if target is None or target.backend is None:
        return
    asked = request.backend if request.device is None else device_named(request.device, request.backend).backend
    if asked not in ("auto", target.backend):
        raise PlacementError(f"the target {target.name} is for the {target.backend} back end, not for {asked!r}")
