"""Keeps arrays alive until the kernels that use them have ended."""

import atexit
import contextlib
from collections import deque
from typing import Protocol

from anygemm import _core
from anygemm_builder.model.errors import Error


class Pollable(Protocol):
    def poll(self, block: bool, /) -> bool: ...


_held: deque[tuple[Pollable, object]] = deque()


def hold(event: Pollable, objects: object) -> None:
    """Keeps `objects` alive until `event` has passed."""
    collect()
    _held.append((event, objects))


def collect(block: bool = False) -> None:
    """Drops the objects whose events have passed. It needs no lock, as a thread takes an entry out to look at it."""
    for _ in range(len(_held) if block else min(len(_held), 16)):
        try:
            entry = _held.popleft()
        except IndexError:
            return
        if not entry[0].poll(block):
            _held.append(entry)


@atexit.register
def _drain() -> None:
    # A runtime that is torn down under a running kernel crashes.
    with contextlib.suppress(Error):
        collect(block=True)
    _core.begin_exit()
