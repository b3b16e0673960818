"""Recognises a call that has been made before, so that it is neither checked nor described again."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anygemm import Pair
from anygemm.autodiff.calls import Call
from anygemm.operations.fused import traced

from . import autocast
from .framework import TORCH, record
from .kinds import NOT_PLAIN, are_plain, kind_of
from .scripts import layouts
from .tapes import ScriptedTape, Turns

_is_autocasting, _is_compiling = torch._C._is_any_autocast_enabled, torch.compiler.is_compiling


class _Memory:
    """What is known of calls with the same key. Without gradients, only a second one gets a tape."""

    was_seen = False
    tape: ScriptedTape | None = None


@lru_cache(maxsize=512)
def _memory(key: Hashable) -> _Memory:
    return _Memory()


class Repeat:
    """A call on plain tensors, which may have been made before."""

    def __init__(self, key: Hashable, tensors: list[Tensor]) -> None:
        self.tensors, self._records = tensors, torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        self._memory = _memory((key, self._records and tuple([each.requires_grad for each in tensors])))
        self.tape = self._memory.tape

    @staticmethod
    def of_arguments(settings: tuple[Any, ...], own: Sequence[Any], epilogue: Any, inputs: Any) -> "Repeat | None":
        """`own` are the arguments that may be tensors, in the order of the call's values. None unless all are plain."""
        if _is_compiling() or not (inputs is None or isinstance(inputs, Mapping)):
            return None
        values = [half for each in own for half in ((each.first, each.second) if type(each) is Pair else (each, None))]
        values += inputs.values() if inputs else ()
        tensors = [each for each in values if each is not None and type(each) not in (int, float)]
        if kind_of(*tensors) == NOT_PLAIN or not (isinstance(values[0], Tensor) and isinstance(values[2], Tensor)):
            return None
        if _is_autocasting():
            values[0], values[2] = autocast.narrowed(values[0], values[2])
            if isinstance(values[3], Tensor):
                values[3] = autocast.narrowed(values[0], values[3])[1]
            tensors = [each for each in values if isinstance(each, Tensor)]
        trace = traced(epilogue, inputs, lambda: "that of the product", values[3] is not None)
        return Repeat((repr(settings), trace, tuple(inputs or ()), layouts(values)), tensors)

    @staticmethod
    def of_call(call: Call, values: Sequence[Any]) -> "Repeat | None":
        if not are_plain(values):
            return None
        return Repeat((call, layouts(values)), [each for each in values if isinstance(each, Tensor)])

    def learn(self, call: Call, values: Sequence[Any], turns: Turns) -> None:
        """Keeps a tape, unless the call has views of its own in place of the caller's tensors."""
        memory, tensors = self._memory, [each for each in values if isinstance(each, Tensor)]
        # Checkpointing needs the first call to save the same tensors as later ones.
        if (self._records or memory.was_seen) and layouts(tensors) == layouts(self.tensors):
            needed = tuple(self._records and isinstance(each, Tensor) and each.requires_grad for each in values)
            self.tape = memory.tape = ScriptedTape(TORCH, call, values, needed, turns)
        memory.was_seen = True

    def results(self) -> Sequence[Tensor]:
        tape = self.tape
        assert tape is not None
        results = record(tape, *self.tensors) if self._records else tape.results(self.tensors)
        return results[: len(tape.recording.call.out_dtypes)]

    def returned(self) -> Any:
        assert self.tape is not None
        return tuple(self.results()) if self.tape.recording.call.trace.returns_tuple else self.results()[0]
