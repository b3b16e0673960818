"""Keeps `torch.compile` from tracing anygemm's own Python. Its graph breaks at a call, which then runs as usual."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_REASON = "anygemm's plain operations cannot be traced; use anygemm.torch, whose operators can"

_unannounced: set[CodeType] = set()


def untraced(function: F) -> F:
    """Marks a function as `torch.compiler.disable` does, but with no wrapper to slow it and no import of PyTorch."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    _unannounced.add(function.__code__)
    announce()
    return function


def announce() -> None:
    """If PyTorch has been imported by now, tells it to compile neither the marked functions nor what they call."""
    frames = getattr(sys.modules.get("torch._C._dynamo"), "eval_frame", None)
    if frames is None or not hasattr(frames, "set_code_exec_strategy"):
        return
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for code in list(_unannounced):
        frames.set_code_exec_strategy(code, skip_all)
        _unannounced.discard(code)
