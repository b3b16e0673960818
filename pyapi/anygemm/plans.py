"""`plan`: the choice and the compile of a call, done ahead of it and open to inspection."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anygemm_builder.config import Config
from anygemm_builder.dtypes import BY_CODE
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, PlacementError, ShapeError
from anygemm_builder.problem import Problem
from anygemm_builder.target import Target

from . import _core, dispatch, kernels, registry
from .backend import Backend, Device
from .blueprint import Blueprint, views_of
from .explanation import Explanation, explain
from .matmul import GEMM, gemm
from .placement import default_device, device_named
from .request import Operation, Request, stand_in
from .variant import Variant

OPERATIONS: dict[Callable[..., Any], Operation] = {gemm: GEMM}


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
        if not callable(operation) or operation not in OPERATIONS:
            names = ", ".join(f"anygemm.{each.__name__}" for each in OPERATIONS)
            raise ArgumentTypeError(f"the first argument of plan must be one of {names}")
        if len(args) > OPERATIONS[operation].operands:
            raise ArgumentTypeError(f"{operation.__name__} takes all but its operands by keyword")
        try:
            fields, objects, self._stream = OPERATIONS[operation].parse(*args, **keywords)
        except TypeError as error:
            if str(error).startswith("_parse()"):
                raise ArgumentTypeError(str(error).replace("_parse()", operation.__name__)) from None
            raise
        self._request = Request(*fields)
        self._target = None if target is None else registry.target_named(target)
        _check_target(self._target, self._request)
        arguments = self._request.arguments(tuple(map(stand_in, objects, range(len(objects)))))
        self._blueprint = Blueprint(self._request, arguments, self._target, runnable=False)
        views = views_of(arguments)
        self._layouts = {position: _layout(view) for position, view in views.items()}
        self._numbers = tuple(None if position in views else arguments[position] for position in range(len(objects)))
        self._operands = self._request.operation.operands
        self._rest = self._numbers[self._operands :]
        self._dispatcher = self._request.dispatcher()
        self._objects = partial(self._request.operation.rebind, self._request, self._numbers)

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
        """None if the plan was made for a `target`."""
        return self._blueprint.device

    @property
    def source(self) -> str:
        """The C++ of the kernel that multiplies; empty if the result is."""
        schedule = self._blueprint.schedule
        return schedule.launches[schedule.main].source if schedule.launches else ""

    def explain(self) -> Explanation:
        """The problem, the chosen config, the launches, and how the other candidates fared."""
        return explain(self._blueprint)

    def emit(self, form: str) -> bytes:
        """The kernel that multiplies, as "source", or as its back end's "ptx", "cubin" or "spirv"."""
        if not self.source:
            raise ArgumentError("the result is empty, so there is no kernel to emit")
        return (
            self.source.encode() if form == "source" else self._backend().intermediate(form, self.source, self.target)
        )

    def compile(self) -> None:
        if self.device:
            kernels.program(self.device, self._blueprint.schedule)
        else:
            for launch in self._blueprint.schedule.launches:
                kernels.image(self._backend(), launch.source, self.target, None)

    def _backend(self) -> Backend:
        return registry.backend_named(self.target.backend) if self.target.backend else default_device().plugin

    def __call__(self, *args: Any, stream: Any = None, **keywords: Any) -> Any:
        # With the operands alone, everything else is as planned.
        plain = not keywords and len(args) == self._operands
        objects = args + self._rest if plain else self._objects(*args, **keywords)
        return self._dispatcher.call(objects, self._stream if stream is None else stream, self._build)

    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """A function that makes this call each time it is run. It keeps the arrays alive."""
        objects = self._objects(*args, **keywords)
        self._dispatcher.prepare(objects, self._build)
        return partial(self._dispatcher.call, objects, self._stream if stream is None else stream, self._build)

    def tune(self, candidates: int = 12, *, progress: bool = True) -> Config:
        """Times the best candidates on scratch buffers, and keeps the fastest, here and in the tuning store."""
        from .tuning import tune  # it draws with a library that is slow to import

        tune(self._blueprint, self._numbers, candidates, progress)
        self._dispatcher.clear()
        dispatch.forget()
        return self.config

    def _build(self, request: Request, arguments: _core.Arguments) -> Variant:
        self._check_fit(arguments)
        blueprint = Blueprint(request, arguments, self._target, runnable=True)
        for position, planned, found in zip(
            blueprint.output_positions, self._blueprint.results, blueprint.results, strict=True
        ):
            if found.dtype is not planned.dtype:
                raise ArgumentTypeError(
                    f"the plan's {request.names[position]} is {planned.dtype}, but this call's is {found.dtype}; "
                    "make a new plan"
                )
        # What `config` shows is what runs, whatever the tuning store has learnt since; unless the arrays rule it out.
        if blueprint.problem == self.problem and blueprint.device is self.device:
            blueprint.choose(self._blueprint.candidate, self._blueprint.tuned)
        return Variant(blueprint, arguments)

    def _check_fit(self, arguments: _core.Arguments) -> None:
        for position, name in enumerate(self._request.names):
            view, planned = arguments.view(position), self._layouts.get(position)
            found = view and _layout(view)
            if position in self._blueprint.output_positions and None in (planned, found):
                continue  # `out` may come and go
            if found is None and planned is not None:
                raise ArgumentError(f"the plan was made with an array for {name}, so each call must pass one")
            if planned is None and (
                found or (name == "c" and self._numbers[position] is None and arguments[position] is not None)
            ):
                raise ArgumentError(f"the plan was made without an array for {name}; make a new plan")
            if found and planned and found != planned:
                error = ShapeError if found[0] == planned[0] else ArgumentTypeError
                raise error(f"{name} is {_text(found)}, but the plan was made for {_text(planned)}; make a new plan")

    def __repr__(self) -> str:
        return f"<Plan for {self.problem} on {self.target.name}>"


def _check_target(target: Target | None, request: Request) -> None:
    if target is None or target.backend is None:
        return
    asked = request.backend if request.device is None else device_named(request.device, request.backend).backend
    if asked not in ("auto", target.backend):
        raise PlacementError(f"the target {target.name} is for the {target.backend} back end, not for {asked!r}")


Layout = tuple[int, tuple[int, ...], tuple[int, ...]]


def _layout(view: _core.View) -> Layout:
    return view.dtype, view.shape, view.strides if all(view.shape) else (0,) * len(view.shape)


def _text(layout: Layout) -> str:
    return f"{BY_CODE.get(layout[0], 'an unsupported type')} of shape {layout[1]} and byte strides {layout[2]}"
