"""What a plan expects of the arrays that it is called with."""

from itertools import zip_longest
from typing import Any

from anygemm import _core
from anygemm.arrays.arguments import stand_in, views_of
from anygemm.arrays.lists import ArrayList
from anygemm.arrays.quantized import QuantizedArray
from anygemm_builder.model.dtypes import BY_CODE
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.quantized import QuantizedSpec
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.operations.grouped.lists import Layouts, first

from .blueprint import Blueprint
from .request import Objects, Request
from .variant import Variant

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]
"""An array's type code, shape and byte strides."""


class Expected:
    """The planned call: its blueprint, its numbers and the layouts of its arrays, but never the arrays themselves."""

    def __init__(self, request: Request, objects: Objects, target: Target | None) -> None:
        arguments = request.arguments(tuple(stand_in(given, position) for position, given in enumerate(objects)))
        self.request, self.target, self._layouts = request, target, _layouts(arguments)
        self.blueprint = Blueprint(request, arguments, target, runnable=False)
        self.numbers = tuple(None if at in self._layouts else given for at, given in enumerate(arguments.objects))

    def specs(self) -> Objects:
        """The planned objects, with a `TensorSpec` for each array."""
        specs = list(self.numbers)
        for position, layout in self._layouts.items():
            if isinstance(layout, Layouts) and layout.storages:
                specs[position] = _quantized_specs(layout)
            elif isinstance(layout, Layouts):
                specs[position] = layout.spec(0) if layout.shared and len(layout.rows) else layout.specs
            elif isinstance(layout, QuantizedSpec):
                specs[position] = layout
            else:
                specs[position] = TensorSpec(layout[1], BY_CODE[layout[0]], byte_strides=layout[2])
        return tuple(specs)

    def build(self, arguments: _core.Arguments) -> Variant:
        """Checks a call against the plan, and builds its variant."""
        planned, names = self.blueprint, self.request.names
        self._check_layouts(arguments)
        found = Blueprint(self.request, arguments, self.target, runnable=True)
        for position, ours, theirs in zip(
            found.output_positions, planned.posed.results, found.posed.results, strict=True
        ):
            if theirs.dtype is not ours.dtype:
                raise ArgumentTypeError(
                    f"the plan's {names[position]} is {ours.dtype}, but this call's is {theirs.dtype}; make a new plan"
                )
        # The config that the plan shows runs, whatever the tuning store has learnt since, if the arrays allow it.
        if (
            found.problem == planned.problem
            and found.device is planned.device
            and found.builder.target == planned.builder.target
        ):
            found.choose(planned.candidate, planned.tuned)
        return Variant(found, arguments)

    def _check_layouts(self, arguments: _core.Arguments) -> None:
        layouts = _layouts(arguments)
        for position, name in enumerate(self.request.names):
            planned, found = self._layouts.get(position), layouts.get(position)
            if position in self.blueprint.output_positions and not (planned and found):
                continue  # `out` may come and go
            if planned and not found:
                raise ArgumentError(f"the plan was made with an array for {name}, so each call must pass one")
            # Without `c`, a plan has no `beta` either, so it would ignore even a number.
            unplanned_c = name == "c" and self.numbers[position] is None and arguments[position] is not None
            if not planned and (found or unplanned_c):
                raise ArgumentError(f"the plan was made without an array for {name}; make a new plan")
            if isinstance(planned, Layouts) and isinstance(found, Layouts):
                _check_list(planned, found)
            elif (
                isinstance(planned, tuple | QuantizedSpec)
                and isinstance(found, tuple | QuantizedSpec)
                and found != planned
            ):
                error = ShapeError if _type_of(found) == _type_of(planned) else ArgumentTypeError
                raise error(f"{name} is {_text(found)}, but the plan was made for {_text(planned)}; make a new plan")


def _layouts(arguments: _core.Arguments) -> dict[int, Layout | Layouts | QuantizedSpec]:
    layouts: dict[int, Any] = {}
    for position, view in views_of(arguments).items():
        if isinstance(given := arguments[position], ArrayList):
            layouts[position] = given.layouts
        elif isinstance(given, QuantizedArray):
            layouts[position] = QuantizedSpec(given._storage.encoding, given._storage.shape, given._turned)
        else:
            layouts[position] = view.dtype, view.shape, view.strides if all(view.shape) else (0,) * len(view.shape)
    return layouts


def _type_of(layout: Layout | QuantizedSpec) -> object:
    return layout.encoding if isinstance(layout, QuantizedSpec) else layout[0]


def _text(layout: Layout | QuantizedSpec) -> str:
    if isinstance(layout, QuantizedSpec):
        return str(layout)
    return f"{BY_CODE.get(layout[0], 'an unsupported type')} of shape {layout[1]} and byte strides {layout[2]}"


def _quantized_specs(layouts: Layouts) -> list[QuantizedSpec]:
    return [QuantizedSpec(each.encoding, each.shape, layouts.turned) for each in layouts.storages]


def _check_list(planned: Layouts, found: Layouts) -> None:
    for at, (ours, theirs) in enumerate(zip_longest(_quantized_specs(planned), _quantized_specs(found))):
        if ours != theirs and len(found.rows) == len(planned.rows):
            error = ShapeError if ours and theirs and ours.encoding == theirs.encoding else ArgumentTypeError
            raise error(
                f"{found.entry(at)} is {theirs or 'not quantised'}, but the plan's is {ours or 'not'}; make a new plan"
            )
    if found.dtype is not planned.dtype:
        raise ArgumentTypeError(
            f"{found.entry(0)} is {found.dtype}, but the plan's is {planned.dtype}; make a new plan"
        )
    if len(found.rows) != len(planned.rows):
        raise ShapeError(f"there are {len(found.rows)} groups, but the plan has {len(planned.rows)}; make a new plan")
    if (group := first((found.numbers() != planned.numbers()).any(0))) is not None:
        strides = [(int(each.row_strides[group]), int(each.col_strides[group])) for each in (found, planned)]
        raise ShapeError(
            f"{found.about(group)} and element strides {strides[0]}, but the plan was made for {planned.shape(group)} "
            f"and {strides[1]}; make a new plan"
        )
