"""`Plan.bind`: a call that is made again and again on the same arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.arrays.lists import ArrayList, table_of
from anygemm.arrays.untraced import untraced

from .request import Objects, Request

_MOST_STAMPED = 64
"""How many entries of a list on a device each run looks at. Many more would take longer than a launch."""


def bind(request: Request, dispatcher: _core.Dispatcher, objects: Objects, stream: object) -> Callable[[], Any]:
    """Makes the function that `Plan.bind` returns.

    Single arrays are read again on every run. Lists take too long for that, so they are read once, and then watched.
    """
    if request.operation.reader(request):
        objects = tuple(list(each) if isinstance(each, list) else each for each in objects)  # the caller's may change
    afresh: Callable[[], Any] = untraced(lambda: dispatcher.call(objects, stream))
    arguments = request.arguments(objects)
    variant = dispatcher.prepare(arguments)
    lists = [each for each in arguments.objects if isinstance(each, ArrayList)]
    # Only the libraries other than NumPy can give an array new memory.
    movable = [_Watch(each) for each in lists if not all(isinstance(array, np.ndarray) for array in each.arrays)]
    if not lists or any(each.copied for each in lists) or any(watch.moved() for watch in movable):
        return afresh

    table = None
    if not (variant.staged or variant.fresh):  # every run has the same table, and a CUDA graph cannot capture its copy
        own_stream = variant.stream_for(arguments.objects, stream)
        table = table_of(variant.posed.table, arguments.objects, variant.device, own_stream)

    @untraced
    def run() -> Any:
        for watch in movable:
            if watch.moved() if watch.on_host else watch.resized():
                return afresh()
        return variant(arguments.copy(), stream, table)

    return run


class _Watch:
    """Remembers where a list's arrays are.

    On the host, looking again costs little beside the product, so a run follows arrays that move. On a device it
    would outlast the launch, so views hold on to the memory that the arrays had. Only PyTorch can take that away.
    """

    def __init__(self, watched: ArrayList) -> None:
        self.on_host = bool(watched.on_host.any())
        self._locate = partial(_core.tabulate, watched.name_of, watched.arrays)
        self._table, self._owners = self._locate()
        self._views = [each.library.view(array) for each in watched.members if each.on_device for array in each.arrays]
        self._stamped = tuple(view.owner for view in self._views[:_MOST_STAMPED])
        self._stamp = _core.stamp_tensors(self._stamped)

    def moved(self) -> bool:
        """Whether any array has moved. Always true for nested lists and lazy conjugates, which reading copies."""
        return not np.array_equal(self._locate()[0], self._table)

    def resized(self) -> bool:
        """Whether a tensor's storage has been resized. It is also true while PyTorch may be tracing."""
        return self._stamp is None or _core.stamp_tensors(self._stamped) != self._stamp
