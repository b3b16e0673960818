"""Plain calls and plans of the list form."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import HOST, Device, Stream
from anygemm.planning import scratch
from anygemm.planning.dispatch import check_hashable
from anygemm.planning.planned import check_presence
from anygemm.planning.recent import Recent
from anygemm.planning.request import Request
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.grouped.lists import Layouts, first

from . import indices
from .bound import Bound
from .launcher import Compiled, Launcher, reachable
from .operation import COLS, GATHER, ROWS
from .survey import Survey

_KEPT = 8
"""Each holds tables as long as its lists."""


_compiled: Recent[Compiled] = Recent(_KEPT)


def call(request: Request, objects: tuple[object, ...], stream: object) -> Any:
    check_hashable(request)
    survey = Survey(request, objects)
    compiled = _compiled.get(survey.key(), lambda: Compiled(survey.decide(None, runnable=True)))
    return Launcher(survey, compiled, objects, stream)()


def forget() -> None:
    """Makes later calls choose their kernels again."""
    _compiled.clear()


class PlannedLists:
    def __init__(self, request: Request, objects: tuple[object, ...], target: Target | None) -> None:
        survey = Survey(request, objects, planning=True)
        self._request, self._target, self._outputs = request, target, survey.output_positions
        self.decision = survey.decide(target, runnable=False)
        self.numbers = tuple(survey.numbers)
        self._layouts = {position: each.layouts for position, each in survey.columns.items()}
        self._compiled: Recent[Compiled] = Recent(_KEPT)

    def specs(self) -> tuple[object, ...]:
        specs: dict[int, object] = {}
        for position, each in self._layouts.items():
            entries = [each.spec(group) for group in range(len(each.ranks))]
            specs[position] = entries[0] if each.shared and entries else entries
        return tuple(specs.get(position, number) for position, number in enumerate(self.numbers))

    def call(self, objects: tuple[object, ...], stream: object) -> Any:
        return self._launcher(objects, stream)()

    def bind(self, objects: tuple[object, ...], stream: object) -> Callable[[], Any]:
        objects = tuple(list(each) if isinstance(each, list) else each for each in objects)  # the caller's may change
        return Bound(self._launcher(objects, stream), partial(self.call, objects, stream))

    def forget(self) -> None:
        self._compiled.clear()

    def _launcher(self, objects: tuple[object, ...], stream: object) -> Launcher:
        survey = Survey(self._request, objects)
        return Launcher(survey, self._compiled.get(survey.key(), partial(self._compile, survey)), objects, stream)

    def _compile(self, survey: Survey) -> Compiled:
        for position, name in enumerate(self._request.names):
            planned, found = self._layouts.get(position), survey.columns.get(position)
            if position not in self._outputs:  # `out` may come and go
                check_presence(name, planned is not None, found is not None)
            if planned and found:
                _check_fit(planned, found.layouts)
        decision = survey.decide(self._target, runnable=True)
        for position in self._outputs:
            _check_type(self.decision.table[position], decision.table[position])
        decision.follow(self.decision)
        return Compiled(decision)

    def scratch(self, device: Device) -> _core.Arguments:
        entries, buffers = [], []
        for position, layouts in self.decision.table.items():
            contents = None
            if position in (GATHER, ROWS, COLS):
                layouts = replace(layouts, row_strides=np.ones_like(layouts.rows), col_strides=0 * layouts.rows)
                contents = np.concatenate([*map(indices.typical, layouts.rows.tolist(), layouts.cols.tolist())])
            reaches = np.stack([(layouts.rows - 1) * layouts.row_strides, (layouts.cols - 1) * layouts.col_strides])
            rooms = layouts.rows if contents is not None else abs(reaches).sum(0) // 16 * 16 + 32
            below = -np.minimum(reaches, 0).sum(0)
            starts = np.cumsum(rooms) - rooms if contents is not None or not layouts.shared else 0 * rooms
            spec = TensorSpec(int((starts + rooms).max()), layouts.dtype)
            buffers.append(scratch.array_like(ArrayArgument(position, spec), device, contents))
            entries.append(layouts.entries(buffers[-1].address + (starts + -(-below // 16) * 16) * layouts.dtype.size))
        table = reachable(np.concatenate(entries), device, Stream())
        holder = _core.View(table.address, table.dtype, (), (), HOST, owner=(table, buffers))
        return _core.Arguments(self._request, (holder, *self.numbers[1:]), 0, 0)


def _check_type(planned: Layouts, found: Layouts) -> None:
    if found.dtype is not planned.dtype:
        raise ArgumentTypeError(
            f"{found.entry(0)} is {found.dtype}, but the plan's is {planned.dtype}; make a new plan"
        )


def _check_fit(planned: Layouts, found: Layouts) -> None:
    _check_type(planned, found)
    if len(found.rows) != len(planned.rows):
        raise ShapeError(f"there are {len(found.rows)} groups, but the plan has {len(planned.rows)}; make a new plan")
    if (group := first((found.numbers() != planned.numbers()).any(0))) is not None:
        strides = [(int(each.row_strides[group]), int(each.col_strides[group])) for each in (found, planned)]
        raise ShapeError(
            f"{found.about(group)} and element strides {strides[0]}, but the plan was made for {planned.shape(group)} "
            f"and {strides[1]}; make a new plan"
        )
