"""`plan`: the choice and the compile of a call, done ahead of it and open to inspection."""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from anygemm.arrays.arguments import stand_in
from anygemm.arrays.placement import default_device, device_named
from anygemm.arrays.untraced import untraced
from anygemm.backends import registry
from anygemm.backends.protocol import Backend, Device
from anygemm.compilation import kernels
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, PlacementError
from anygemm_builder.model.spelling import Names
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from . import bound, choice, dispatch, stored
from .expected import Expected
from .explanation import Explanation, explain
from .request import OPERANDS, Request


@untraced
def plan(operation: Callable[..., Any], *args: Any, target: Target | str | None = None, **keywords: Any) -> "Plan":
    """Plans and compiles `operation(*args, **keywords)`, in which any array may be a `TensorSpec`.

    With `target`, a name such as "sm90" or a `Target`, it does so for a device that need not be present.
    """
    planned = Plan(operation, args, keywords, target)
    planned.compile()
    return planned


FORMS = ("source", "ptx", "cubin", "spirv", "isa")
"""What `Plan.emit` gives with the built-in back ends."""


class Plan:
    """An operation with its shapes, strides, types and epilogue fixed. Call it with arrays like the planned ones.

    `plan` makes one. Made directly, it chooses its kernels but compiles none until it is called.
    """

    __module__ = "anygemm"  # the name that pickles use

    def __init__(
        self,
        operation: Callable[..., Any],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        target: Target | str | None,
    ) -> None:
        if not callable(operation) or operation not in dispatch.PARSERS:
            raise ArgumentTypeError(
                "the first argument of plan must be one of anygemm's operations, such as anygemm.gemm"
            )
        try:
            inspect.signature(operation).bind(*args, **keywords)
        except TypeError as error:
            hint = "; it takes all but its operands by keyword" if "positional" in str(error) else ""
            raise ArgumentTypeError(f"{operation.__name__}: {error}{hint}") from None
        fields, objects, self._stream = dispatch.PARSERS[operation](*args, **keywords)
        self._operation, self._request = operation, Request(*fields).respelled()
        target = None if target is None else registry.target_named(target)
        dispatch.check_hashable(self._request)
        _check_target(target, self._request)
        self._expected = Expected(self._request, objects, target)
        self._blueprint, self._after_operands = self._expected.blueprint, self._expected.numbers[OPERANDS:]
        self._takes_operands_whole = not self._request.operation.splits_operands
        self._rebind = partial(self._request.operation.rebind, self._request, self._expected.numbers)
        self._dispatcher = dispatch.dispatcher_for(self._request, self._expected.build)

    def __getstate__(self) -> dict[str, Any]:
        """What was asked for and what was chosen; see `stored`. Kernels come from the disk cache or the compiler."""
        if self._stream is not None:
            raise ArgumentError("a plan that holds a stream cannot leave its process; give the stream to each call")
        request, target, device = self._request, self._expected.target, self._request.device
        if self.device and self.device is not default_device(request.backend):
            device = str(self.device)  # the arrays may have chosen it, and their specs do not say so
        elif not isinstance(device, str | None):
            device = str(device_named(device, request.backend))
        keywords = request.operation.keywords(request, self._expected.specs())
        keywords |= {
            "backend": request.backend,
            "device": device,
            "config": request.config,
            "precision": request.precision,
        }
        return {
            "format": stored.FORMAT,
            "operation": self._operation,
            "keywords": {name: stored.to_plain(value) for name, value in keywords.items() if value is not None},
            "target": target and asdict(target),
            "config": self.config.to_json(),
            "tuned": self._blueprint.tuned,
            "symmetric": self.problem.symmetric,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != stored.FORMAT:
            raise ArgumentError(
                f"the pickled plan has format {state['format']!r}, but this anygemm reads {stored.FORMAT}; upgrade it"
            )
        keywords = {name: stored.from_plain(value) for name, value in state["keywords"].items()}
        if state.get("symmetric"):  # b lies where a does
            keywords["b"] = stand_in(keywords["b"], position=0)
        Plan.__init__(self, state["operation"], (), keywords, state["target"] and Target(**state["target"]))
        if candidate := self._blueprint.builder.accepts(self.problem, Config.from_json(state["config"])):
            self._blueprint.choose(candidate, state["tuned"])

    @property
    def problem(self) -> Problem:
        return self._blueprint.problem

    @property
    def config(self) -> Config:
        return self._blueprint.candidate.config

    @property
    def target(self) -> Target:
        return self._blueprint.builder.target

    @property
    def device(self) -> Device | None:
        """The device that the plan runs on, or None if it was made for a `target`."""
        return self._blueprint.device

    @property
    def source(self) -> str:
        """The C++ of the kernel that multiplies. An empty result has no kernel, and gives ""."""
        schedule = self._blueprint.schedule
        return schedule.launches[schedule.main].source if schedule.launches else ""

    def explain(self) -> Explanation:
        """The problem, the chosen config, the launches, and how the other candidates fared."""
        return explain(self._blueprint)

    def emit(self, form: str) -> bytes:
        """The kernel that multiplies, as "source", or as its back end's "ptx", "cubin", "spirv" or "isa"."""
        if not self.source:
            raise ArgumentError("the result is empty, so there is no kernel to emit")
        form = Names("form", FORMS).find(form) or form  # a back end may have others
        if form == "source":
            return self.source.encode()
        return kernels.intermediate(self._backend(), form, self.source, self.target)

    def compile(self, *, every_m: bool = False) -> None:
        """Compiles the plan's kernels. `every_m` adds the general ones, with which no plain call like it waits."""
        self._blueprint.prove_atoms()
        schedules = [self._blueprint.schedule]
        if every_m and self.source:
            schedules += choice.schedules_for_every_m(self._blueprint.builder, self.problem)
        if self.device:
            kernels.prepare(self.device, schedules)
        else:
            sources = (launch.source for schedule in schedules for launch in schedule.kernels)
            kernels.images(self._backend(), sources, self.target, None)

    def _backend(self) -> Backend:
        return registry.backend_named(self.target.backend) if self.target.backend else default_device().plugin

    @untraced
    def __call__(self, *args: Any, stream: Any = None, **keywords: Any) -> Any:
        # With the operands alone, everything else is as planned.
        plain = not keywords and len(args) == OPERANDS and self._takes_operands_whole
        objects = args + self._after_operands if plain else self._rebind(*args, **keywords)
        return self._dispatcher.call(objects, self._stream if stream is None else stream)

    @untraced
    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """A function that makes this call each time it is run. It keeps the arrays alive."""
        objects = self._rebind(*args, **keywords)
        return bound.bind(self._request, self._dispatcher, objects, self._stream if stream is None else stream)

    def tune(self, candidates: int = 12, *, progress: bool = True) -> Config:
        """Times the best candidates on scratch buffers, and keeps the fastest, here and in the tuning store."""
        from .tuning import tune  # it draws with a library that is slow to import

        tune(self._blueprint, self._expected.numbers, candidates, progress)
        self._dispatcher.clear()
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
