"""What a plan does with its arrays, apart from what it shows."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from anygemm import _core
from anygemm.backends.protocol import Device
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec

from . import scratch
from .blueprint import Blueprint, views_of
from .decision import Decision
from .request import Request, stand_in
from .variant import Variant


class Planned(Protocol):
    """It holds no array."""

    @property
    def decision(self) -> Decision: ...

    @property
    def numbers(self) -> tuple[object, ...]:
        """The planned arguments, with None for each array."""

    def specs(self) -> tuple[object, ...]:
        """The planned arguments, with a `TensorSpec` for each array."""

    def call(self, objects: tuple[object, ...], stream: object) -> Any: ...

    def bind(self, objects: tuple[object, ...], stream: object) -> Callable[[], Any]: ...

    def scratch(self, device: Device) -> _core.Arguments: ...

    def forget(self) -> None:
        """Makes later calls follow a changed decision."""


def check_presence(name: str, planned: bool, found: bool) -> None:
    if planned and not found:
        raise ArgumentError(f"the plan was made with an array for {name}, so each call must pass one")
    if found and not planned:
        raise ArgumentError(f"the plan was made without an array for {name}; make a new plan")


class PlannedArrays:
    """For every operation but the list form of `grouped_gemm`."""

    def __init__(self, request: Request, objects: tuple[object, ...], target: Target | None) -> None:
        self._request, self._target = request, target
        arguments = request.arguments(tuple(map(stand_in, objects, range(len(objects)))))
        self.decision = Blueprint(request, arguments, target, runnable=False)
        views = views_of(arguments)
        self._layouts = {position: _layout(view) for position, view in views.items()}
        self.numbers = tuple(None if position in views else arguments[position] for position in range(len(objects)))
        self._dispatcher = request.dispatcher()

    def specs(self) -> tuple[object, ...]:
        specs = {
            at: TensorSpec(shape, BY_CODE[code], byte_strides=strides)
            for at, (code, shape, strides) in self._layouts.items()
        }
        return tuple(specs.get(position, number) for position, number in enumerate(self.numbers))

    def call(self, objects: tuple[object, ...], stream: object) -> Any:
        return self._dispatcher.call(objects, stream, self._build)

    def bind(self, objects: tuple[object, ...], stream: object) -> Callable[[], Any]:
        self._dispatcher.prepare(objects, self._build)
        return partial(self._dispatcher.call, objects, stream, self._build)

    def forget(self) -> None:
        self._dispatcher.clear()

    def scratch(self, device: Device) -> _core.Arguments:
        blueprint = self.decision
        arrays = {each.position: each for each in blueprint.described if isinstance(each, ArrayArgument)}
        for position, spec in zip(blueprint.output_positions, blueprint.results, strict=True):
            arrays.setdefault(position, ArrayArgument(position, spec))
        contents = self._request.operation.typical_contents(blueprint.problem)
        objects = (
            scratch.array_like(arrays[at], device, contents.get(at)) if at in arrays else number
            for at, number in enumerate(self.numbers)
        )
        return self._request.arguments(tuple(objects))

    def _build(self, request: Request, arguments: _core.Arguments) -> Variant:
        self._check_fit(arguments)
        blueprint = Blueprint(request, arguments, self._target, runnable=True)
        for position, planned, found in zip(
            blueprint.output_positions, self.decision.results, blueprint.results, strict=True
        ):
            if found.dtype is not planned.dtype:
                raise ArgumentTypeError(
                    f"the plan's {request.names[position]} is {planned.dtype}, but this call's is {found.dtype}; "
                    "make a new plan"
                )
        blueprint.follow(self.decision)
        return Variant(blueprint, arguments)

    def _check_fit(self, arguments: _core.Arguments) -> None:
        for position, name in enumerate(self._request.names):
            view, planned = arguments.view(position), self._layouts.get(position)
            found = view and _layout(view)
            if position in self.decision.output_positions and None in (planned, found):
                continue  # `out` may come and go
            number_for_nothing = name == "c" and self.numbers[position] is None and arguments[position] is not None
            check_presence(name, planned is not None, found is not None or (planned is None and number_for_nothing))
            if found and planned and found != planned:
                error = ShapeError if found[0] == planned[0] else ArgumentTypeError
                raise error(f"{name} is {_text(found)}, but the plan was made for {_text(planned)}; make a new plan")


Layout = tuple[int, tuple[int, ...], tuple[int, ...]]


def _layout(view: _core.View) -> Layout:
    return view.dtype, view.shape, view.strides if all(view.shape) else (0,) * len(view.shape)


def _text(layout: Layout) -> str:
    return f"{BY_CODE.get(layout[0], 'an unsupported type')} of shape {layout[1]} and byte strides {layout[2]}"
