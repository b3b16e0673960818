"""The tape of a call on plain tensors. It serves every call that is laid out alike, and runs its passes as scripts."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from anygemm.autodiff.calls import Call
from anygemm.autodiff.framework import Framework
from anygemm.autodiff.gradients import Tape

from .kinds import are_plain
from .scripts import Pass, Script, layouts


class ScriptedTape(Tape):
    def __init__(self, framework: Framework, call: Call, values: Sequence[Any], needed: tuple[bool, ...]) -> None:
        super().__init__(framework, call, values, needed)
        self._scripts: dict[Hashable, Script] = {}

    def results(self, values: Sequence[Any]) -> Sequence[Any]:
        return self._run(None, self.recording.run, values)

    def gradients(self, kept: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        values, count = [*kept, *gradients], len(kept)
        if torch.is_grad_enabled() or not are_plain(values):  # PyTorch has to see each step
            return super().gradients(kept, gradients, needed)

        def backward(framework: Framework, values: list[Any]) -> list[Any]:
            return self.backward(framework, values[:count]).gradients(values[count:], needed)

        return self._run((*needed, layouts(values)), backward, values)

    def _run(self, key: Hashable, function: Pass, values: Sequence[Any]) -> list[Any]:
        if script := self._scripts.get(key):
            return script(values)
        self._scripts[key], results = Script.written(self.framework, function, values)
        return results


@lru_cache(maxsize=512)
def _tapes(call: Call, needed: tuple[bool, ...], laid_out: tuple[Any, ...]) -> list[Tape]:
    """A list that holds the tape once there is one. The values themselves must not be part of a cache's key."""
    return []


def scripted_tape(framework: Framework, call: Call, values: Sequence[Any], needed: tuple[bool, ...]) -> Tape:
    if not (known := _tapes(call, needed, layouts(values))):
        known.append(ScriptedTape(framework, call, values, needed))
    return known[0]
