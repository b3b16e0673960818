"""The path of a plain call: find the request's dispatcher, which does the rest."""

import contextlib
from typing import Any

from anygemm import _core
from anygemm_builder.model.errors import ArgumentTypeError

from .blueprint import Blueprint
from .request import Request
from .variant import Variant

_MAX_REQUESTS = 256
_dispatchers: dict[tuple[Any, ...], _core.Dispatcher] = {}


def dispatch(fields: tuple[Any, ...], objects: tuple[object, ...], stream: object) -> Any:
    try:
        dispatcher = _dispatchers[fields]
    except (KeyError, TypeError):
        dispatcher = None
    return (dispatcher or _add(Request(*fields))).call(objects, stream, _build)


def forget() -> None:
    """Makes later calls choose their kernels again."""
    _dispatchers.clear()


def _build(request: Request, arguments: _core.Arguments) -> Variant:
    return Variant(Blueprint(request, arguments, None, runnable=True), arguments)


def check_hashable(request: Request) -> None:
    for name, value in (*request._asdict().items(), *(("out_dtype", each) for each in request.out_dtypes)):
        try:
            hash(None if name == "out_dtypes" else value)
        except TypeError:
            hint = "; use anygemm.Config(...)" if name == "config" else ""
            raise ArgumentTypeError(f"{name} cannot be a {type(value).__name__}{hint}") from None


def _add(request: Request) -> _core.Dispatcher:
    check_hashable(request)
    with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
        while len(_dispatchers) >= _MAX_REQUESTS:
            del _dispatchers[next(iter(_dispatchers))]
    return _dispatchers.setdefault(request, request.dispatcher())
