"""Builds the variants of plain calls. A call that differs from an earlier one only a little in M reuses its work."""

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
        self._reusable: dict[bytes, deque[Variant]] = {}
        """The variants that serve a range of M, under a key for everything about their arguments except M."""

    @untraced
    def __call__(self, arguments: _core.Arguments) -> Variant:
        rows, key = arguments.key_without_rows() if self._rows_may_vary else (0, b"")
        for earlier in tuple(self._reusable.get(key, ())):
            if rows in earlier.rows and not tuning_store.mentions(earlier.device.target, rows):
                return earlier.for_rows(rows, arguments)

        variant = Variant(Blueprint(self._request, arguments, None, runnable=True, planned=False, rows=rows), arguments)
        if variant.rows:
            if len(self._reusable) >= _MOST_KEYS:
                self._reusable.clear()
            self._reusable.setdefault(key, deque(maxlen=_MOST_FOR_A_KEY)).appendleft(variant)
        return variant
