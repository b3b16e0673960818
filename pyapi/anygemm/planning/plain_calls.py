"""Builds the variants of plain calls. A call that differs from an earlier one only a little in M reuses its plan."""

from collections import deque

from anygemm import _core
from anygemm.arrays.untraced import untraced

from . import tuning_store
from .blueprint import Blueprint
from .request import Request
from .variant import Variant

_MOST_KEYS, _MOST_FOR_A_KEY = 64, 64


class PlainCalls:
    """The `build` function of one request's dispatcher."""

    def __init__(self, request: Request) -> None:
        self._request = request
        uses_position = request.trace is not None and request.trace.uses("row", "batch", "axis")
        self._rows_may_vary = request.operation.rows_may_vary and not uses_position
        self._roomy: dict[bytes, deque[Variant]] = {}
        """The variants that serve a range of M, by all else that is known of their arguments."""

    @untraced
    def __call__(self, arguments: _core.Arguments) -> Variant:
        rows, key = arguments.key_without_rows() if self._rows_may_vary else (0, b"")
        for roomy in tuple(self._roomy.get(key, ())):
            if rows in roomy.rows and not tuning_store.mentions(roomy.device.target, rows):
                return roomy.for_rows(rows, arguments)

        variant = Variant(Blueprint(self._request, arguments, None, runnable=True, planned=False, rows=rows), arguments)
        if variant.rows:
            if len(self._roomy) >= _MOST_KEYS:
                self._roomy.clear()
            self._roomy.setdefault(key, deque(maxlen=_MOST_FOR_A_KEY)).appendleft(variant)
        return variant
