"""The start of every call: its request finds a dispatcher, and the dispatcher finds or builds a variant."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from anygemm import _core
from anygemm.arrays.untraced import announce, untraced
from anygemm_builder.model.errors import ArgumentTypeError

from .plain_calls import PlainCalls
from .request import OPERANDS, Objects, Parsed, Request
from .variant import Variant

P = ParamSpec("P")

PARSERS: dict[Callable[..., Any], Callable[..., Parsed]] = {}
"""For each public operation, the function that reads its arguments without running it."""

_dispatchers: dict[Any, _core.Dispatcher] = {}


@untraced
def call(fields: tuple[Any, ...], objects: Objects, stream: object) -> Any:
    """Runs a call that has been parsed."""
    try:
        dispatcher = _dispatchers[fields]
    except (KeyError, TypeError):
        dispatcher = None
    return (dispatcher or _add(Request(*fields))).call(objects, stream)


class _Bare:
    """Lets a *bare* call, which gives only the two operands, skip parsing. That takes as long as a small product.

    It remembers the first such call's dispatcher, and the objects that followed the operands.
    """

    def __init__(self) -> None:
        self.call: Callable[[Objects, object], Any] | None = None
        self.rest: Objects = ()
        _bare_calls.append(self)

    def learn(self, fields: tuple[Any, ...], objects: Objects) -> None:
        if dispatcher := _dispatchers.get(fields):
            self.rest, self.call = objects[OPERANDS:], dispatcher.call


_bare_calls: list[_Bare] = []


def public_operation(parse: Callable[P, Parsed]) -> Callable[P, Any]:
    """Turns a function that parses a call into the public function, which also runs the call."""
    bare = _Bare()

    @untraced
    @wraps(parse)
    def run(*args: P.args, **keywords: P.kwargs) -> Any:
        if (quick := bare.call) and not keywords and len(args) == OPERANDS:
            return quick(args + bare.rest, None)
        try:
            fields, objects, stream = parse(*args, **keywords)
        except TypeError:
            check_signature(parse, args, keywords)
            raise
        result = call(fields, objects, stream)
        if not keywords and fields[0].same_when_bare:
            bare.learn(fields, objects)
        return result

    run.__module__ = "anygemm"  # the name that pickles use
    show_return_type(run, Any)
    PARSERS[run] = parse
    return run


def check_signature(operation: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Raises one of anygemm's own errors if the operation has no such parameters, or lacks one that it needs."""
    name, signature = operation.__name__, inspect.signature(operation)
    if unknown := keywords.keys() - signature.parameters.keys():
        raise ArgumentTypeError(
            f"{name} does not take the keyword {min(unknown)!r}; it takes {', '.join(signature.parameters)}"
        ) from None
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        hint = "; it takes all but its operands by keyword" if "positional" in str(error) else ""
        raise ArgumentTypeError(f"{name}: {error}{hint}") from None


def show_return_type(operation: Any, returned: object) -> None:
    """Makes `help` and `typing.get_type_hints` show what a public operation returns, and not what its parser does."""
    operation.__annotations__ = operation.__annotations__ | {"return": returned}
    operation.__signature__ = inspect.signature(operation).replace(return_annotation=returned)


def dispatcher_for(request: Request, build: Callable[[_core.Arguments], Variant]) -> _core.Dispatcher:
    """A new dispatcher for a request. It calls `build` when it meets layouts that it has no variant for."""
    operation, outputs = request.operation, len(request.out_dtypes)
    reader, capacity = operation.reader(request), operation.cached[1]
    return _core.Dispatcher(request.name_of, operation.read_anywhere, outputs, reader, build, capacity)


def forget() -> None:
    """Makes later calls choose their kernels again."""
    _dispatchers.clear()
    for each in _bare_calls:
        each.call = None


def check_hashable(request: Request) -> None:
    """Raises a clear error for an option that cannot be hashed, such as a dict for `config`."""
    options = [(name, value) for name, value in request._asdict().items() if name != "out_dtypes"]
    for name, value in options + [("out_dtype", each) for each in request.out_dtypes]:
        try:
            hash(value)
        except TypeError:
            hint = "; use anygemm.Config(...)" if name == "config" else ""
            raise ArgumentTypeError(f"{name} cannot be a {type(value).__name__}{hint}") from None


def _add(request: Request) -> _core.Dispatcher:
    """Makes and keeps the dispatcher of a new request. If its kind of operation now has too many, the oldest go."""
    announce()
    check_hashable(request)
    dispatcher = _dispatchers.setdefault(request, dispatcher_for(request, PlainCalls(request.respelled())))
    limits = request.operation.cached
    alike, most_requests = [each for each in list(_dispatchers) if each.operation.cached == limits], limits[0]
    for oldest in alike[:-most_requests]:
        _dispatchers.pop(oldest, None)  # another thread may have dropped it
    return dispatcher
