"""The tape of a call on plain tensors. It serves every call that is laid out alike, and runs its passes as scripts."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.autodiff.calls import Call, filled
from anygemm.autodiff.framework import Framework
from anygemm.autodiff.gradients import Tape

from .kinds import are_plain
from .scripts import Pass, Script, layouts

Axes = tuple[int, ...]


class Turns(NamedTuple):
    """How the caller's tensors are permuted to give a call's values, and its results to give the caller's."""

    values: Mapping[int, Axes]
    """By position. The other values stay as they are."""
    results: Axes | None = None

    def of_values(self, framework: Framework, values: Sequence[Any]) -> list[Any]:
        return [_turned(framework, each, self.values.get(at)) for at, each in enumerate(values)]

    def of_results(self, framework: Framework, results: Sequence[Any]) -> list[Any]:
        return [_turned(framework, each, self.results) for each in results]


def _turned(framework: Framework, array: Any, axes: Axes | None) -> Any:
    return array if axes is None or array is None else framework.permute(array, axes)


def _undone(axes: Axes | None) -> Axes | None:
    return axes and tuple(map(axes.index, range(len(axes))))


class ScriptedTape(Tape):
    """It does the turning itself, as each view would be one more node for autograd."""

    def __init__(
        self, framework: Framework, call: Call, values: Sequence[Any], needed: tuple[bool, ...], turns: Turns
    ) -> None:
        super().__init__(framework, call, turns.of_values(framework, values), needed)
        self._turns = turns
        self._scripts: dict[Hashable, Script] = {}

    def results(self, tensors: Sequence[Any]) -> Sequence[Any]:
        results = self._run(None, self._forward, tensors)
        # A view that an autograd function returns could not be written in place.
        return [each.detach() for each in results] if self._turns.results else results

    def gradients(self, kept: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        def backward(framework: Framework, arrays: list[Any]) -> list[Any]:
            turns = [*map(self._turns.values.get, self.recording.kept_values)]
            turns += [_undone(self._turns.results)] * (len(arrays) - len(turns))
            arrays = [_turned(framework, *each) for each in zip(arrays, turns, strict=True)]
            found = self.backward(framework, arrays[: len(kept)]).gradients(arrays[len(kept) :], needed)
            return [_turned(framework, each, _undone(self._turns.values.get(at))) for at, each in enumerate(found)]

        arrays = [*kept, *gradients]
        if torch.is_grad_enabled() or not are_plain(arrays):  # PyTorch has to see each step
            return backward(self.framework, arrays)
        return self._run((*needed, layouts(arrays)), backward, arrays)

    def _forward(self, framework: Framework, tensors: list[Any]) -> Sequence[Any]:
        values = self._turns.of_values(framework, filled(self.numbers, tensors))
        return self._turns.of_results(framework, self.recording.run(framework, values))

    def _run(self, key: Hashable, function: Pass, arrays: Sequence[Any]) -> list[Any]:
        if script := self._scripts.get(key):
            return script(arrays)
        self._scripts[key], results = Script.written(self.framework, function, arrays)
        return results
