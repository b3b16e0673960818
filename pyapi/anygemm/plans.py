"""`plan`: the choice and the compile of a call, done ahead of it and open to inspection."""

from collections.abc import Callable
from typing import Any

from anygemm_builder.config import Config
from anygemm_builder.dtypes import BY_CODE
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.problem import Problem
from anygemm_builder.target import Target
from anygemm_builder.tensors import TensorSpec

from . import _core, kernels, registry
from .backend import Backend, Device
from .dispatch import Variants
from .explanation import Explanation, explain
from .matmul import GEMM, gemm
from .placement import default_device
from .request import Operation, Request, stand_in
from .variant import Blueprint, Variant

OPERATIONS: dict[Callable[..., Any], Operation] = {gemm: GEMM}


def plan(operation: Callable[..., Any], *args: Any, target: Target | str | None = None, **keywords: Any) -> "Plan":
    """Plans and compiles `operation(*args, **keywords)`, in which any array may be a `TensorSpec`.

    With `target`, a name such as "sm90" or a `Target`, it does so for a device that need not be present.
    """
    planned = Plan(operation, args, keywords, target)
    planned.compile()
    return planned


class Plan:
    """An operation with its shapes, strides, types and epilogue fixed. Call it with arrays like the planned ones."""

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
            self._request, objects, self._stream = OPERATIONS[operation].parse(*args, **keywords)
        except TypeError as error:
            raise (
                ArgumentTypeError(str(error).replace("_parse()", operation.__name__))
                if type(error) is TypeError
                else error
            ) from None
        self._target = None if target is None else registry.target_named(target)
        arguments = self._request.arguments(tuple(map(stand_in, objects, range(len(objects)))))
        self._blueprint = Blueprint(self._request, arguments, self._target, runnable=False)
        views, self._blueprint.views = self._blueprint.views, {}  # a plan keeps no array alive
        self._layouts = {position: _layout(view) for position, view in views.items()}
        self._numbers = tuple(None if position in views else arguments[position] for position in range(len(objects)))
        self._variants: Variants[bytes] = Variants()
        self._rebind = self._request.operation.rebind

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
        arguments = self._request.arguments(self._rebind(self._request, self._numbers, *args, **keywords))
        variant = self._variants.get(arguments.key) or self._add_variant(arguments)
        return variant(arguments, self._stream if stream is None else stream)

    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """A function that makes this call, again and again. It keeps the arrays alive, and reads their latest contents."""
        objects = self._rebind(self._request, self._numbers, *args, **keywords)
        arguments = self._request.arguments(objects)
        if arguments.key not in self._variants:
            self._add_variant(arguments)

        def run() -> Any:
            # Read again, because a library may give an array new memory.
            arguments = self._request.arguments(objects)
            variant = self._variants.get(arguments.key) or self._add_variant(arguments)
            return variant(arguments, self._stream if stream is None else stream)

        return run

    def _add_variant(self, arguments: _core.Arguments) -> Variant:
        self._check_fit(arguments)
        request = self._request._replace(out_dtypes=tuple(spec.dtype for spec in self._blueprint.results))
        blueprint = Blueprint(self._request, arguments, self._target, runnable=True)
        for name, planned, found in zip(
            request.names[-len(request.out_dtypes) :], request.out_dtypes, blueprint.results, strict=True
        ):
            if found.dtype is not planned:
                raise ArgumentTypeError(
                    f"the plan's {name} is {planned}, but this call's is {found.dtype}; make a new plan"
                )
        return self._variants.add(arguments.key, Variant(blueprint, arguments))

    def _check_fit(self, arguments: _core.Arguments) -> None:
        for position, name in enumerate(self._request.names):
            view, planned = arguments.view(position), self._layouts.get(position)
            found = view and _layout(view)
            if position in self._blueprint.output_positions and None in (planned, found):
                continue  # `out` may come and go
            if found is None and planned is not None:
                raise ArgumentError(f"the plan was made with an array for {name}, so each call must pass one")
            if found is not None and planned is None:
                raise ArgumentError(f"the plan was made without an array for {name}; make a new plan")
            if found and planned and found != planned:
                error = ShapeError if found[0] == planned[0] else ArgumentTypeError
                raise error(f"{name} is {_text(found)}, but the plan was made for {_text(planned)}; make a new plan")

    def __repr__(self) -> str:
        return f"<Plan for {self.problem} on {self.target.name}>"


Layout = tuple[int, tuple[int, ...], tuple[int, ...]]


def _layout(view: _core.View) -> Layout:
    return view.dtype, view.shape, view.strides if all(view.shape) else (0,) * len(view.shape)


def _text(layout: Layout) -> str:
    return f"{BY_CODE.get(layout[0], 'an unsupported type')} of shape {layout[1]} and byte strides {layout[2]}"
