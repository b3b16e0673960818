"""Saves the host's time in eager mode, where working out a backward pass takes longer than a GPU needs to run it.

The steps of a pass depend only on how its tensors are laid out. So they are written down once, and then repeated.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import add, getitem, mul
from typing import Any

import torch
from torch import Tensor

from anygemm.autodiff.calls import FUNCTIONS, Call
from anygemm.autodiff.framework import Framework
from anygemm.planning import dispatch
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import Shape

Pass = Callable[[Any, list[Any]], Sequence[Any]]
"""It takes a framework and a list, and returns a list. Both hold tensors, or None."""


def layouts(values: Sequence[Any]) -> tuple[Any, ...]:
    """All that a script may depend on. A number is spelled out, as 1 equals 1.0, and 0.0 equals -0.0."""
    return tuple([_layout(each) for each in values])


def _layout(value: Any) -> Any:
    if value is None:
        return None
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else repr(value)


class Script:
    """Each value of a pass has a place in a list, and each step fills more places from earlier ones."""

    def __init__(self) -> None:
        self.constants: list[Any] = []
        """For each place, its value if that is the same on every run."""
        self.steps: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        self.results: list[int] = []

    @classmethod
    def written(cls, framework: Framework, function: Pass, values: Sequence[Any]) -> tuple["Script", list[Any]]:
        """Runs the pass. Returns its script and its results."""
        writer = _Writer(framework, cls())
        # `detach` tells two places apart that hold the same tensor this time.
        noted = [writer.noted(None if each is None else each.detach()) for each in values]
        results = function(writer, [None if each.value is None else each for each in noted])
        writer.script.results = [writer.noted(each).place for each in results]
        return writer.script, [_plain(each) for each in results]

    def new_place(self, value: Any) -> int:
        self.constants.append(None if isinstance(value, Tensor) else value)
        return len(self.constants) - 1

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        places = self.constants.copy()
        places[: len(values)] = values
        for function, arguments, filled in self.steps:
            places[filled] = function(*[places[at] for at in arguments])
        return [places[at] for at in self.results]


class _Noted:
    """A value in a script. For a tensor, it has what `Framework` expects of an array."""

    def __init__(self, writer: "_Writer", value: Any, base: "_Noted | None" = None) -> None:
        """A view names its `base`."""
        self.writer, self.value, self.base = writer, value, base
        self._place = None if base else writer.script.new_place(value)

    @property
    def place(self) -> int:
        """A view gets its step only now, so a chain of them takes one step, or none."""
        if self._place is None:
            assert self.base is not None
            layout, script = (self.value.shape, self.value.stride()), self.writer.script
            if layout == (self.base.shape, self.base.value.stride()):
                return self.base.place
            self._place = script.new_place(self.value)
            script.steps.append((Tensor.as_strided, [self.base.place, *map(script.new_place, layout)], self._place))
        return self._place

    @property
    def shape(self) -> Any:
        return self.value.shape

    @property
    def ndim(self) -> Any:
        return self.value.ndim

    def reshape(self, *shape: Any) -> Any:
        return self.writer.step(Tensor.reshape, self, *shape)

    def sum(self, axes: Any) -> Any:
        return self.writer.step(Tensor.sum, self, axes)

    def __getitem__(self, index: Any) -> Any:
        return self.writer.step(getitem, self, index)

    def __add__(self, other: Any) -> Any:
        return self.writer.step(add, self, other)

    def __mul__(self, other: Any) -> Any:
        return self.writer.step(mul, self, other)


def _plain(given: Any) -> Any:
    return given.value if isinstance(given, _Noted) else given


def _launch(fields: tuple[Any, ...], *objects: Any) -> Sequence[Tensor]:
    results = dispatch.call(fields, objects, None)
    return results if isinstance(results, tuple) else (results,)


class _Writer:
    """Stands in for a framework, and adds what that does to a script."""

    def __init__(self, framework: Framework, script: Script) -> None:
        self.framework, self.script = framework, script

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self.step, getattr(self.framework, name))

    def noted(self, value: Any) -> _Noted:
        return value if isinstance(value, _Noted) else _Noted(self, value)

    def step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The first argument is a tensor. An answer about its layout needs no step."""
        first, result = arguments[0], function(*map(_plain, arguments))
        if not isinstance(result, Tensor):
            return result
        if result is first.value:
            return first
        if result.numel() and result.data_ptr() == first.value.data_ptr():
            return _Noted(self, result, first.base or first)
        places, found = [self.noted(each).place for each in arguments], self.noted(result)
        self.script.steps.append((function, places, found.place))
        return found

    def full(self, like: _Noted, shape: Shape, dtype: DType, value: int = 0) -> Any:
        if 0 not in shape:
            return self.step(self.framework.full, like, shape, dtype, value)
        empty = self.noted(self.framework.full(like.value, shape, dtype))
        self.script.constants[empty.place] = empty.value
        return empty

    def run(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        first_out, copy = len(values) - call.outs, partial(Tensor.clone, memory_format=torch.contiguous_format)
        return self.run_into(call, [*values[:first_out], *(self.step(copy, each) for each in values[first_out:])])

    def run_into(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        """The call is parsed here, so the script only has to launch it."""
        fields, objects, _ = dispatch.PARSERS[FUNCTIONS[call.operation]](**call.keywords([*map(_plain, values)]))
        tensors = {id(each.value): each for each in values if isinstance(each, _Noted)}
        places = [(tensors[id(each)] if isinstance(each, Tensor) else self.noted(each)).place for each in objects]
        results = [self.noted(each) for each in _launch(fields, *objects)]
        self.script.steps.append((partial(_launch, fields), places, slice(results[0].place, results[-1].place + 1)))
        return results
