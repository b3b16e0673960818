"""The path of a plain call: read the arrays, find or build the variant, run it."""

import contextlib
from typing import Any, Generic, TypeVar

from anygemm_builder.errors import ArgumentTypeError

from .request import Request
from .variant import Blueprint, Variant

Key = TypeVar("Key")


class Variants(dict[Key, Variant], Generic[Key]):
    """Forgets its oldest entry when it is full."""

    LIMIT = 1024

    def add(self, key: Key, variant: Variant) -> Variant:
        with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
            while len(self) >= self.LIMIT:
                del self[next(iter(self))]
        self[key] = variant
        return variant


variants: Variants[tuple[Request, bytes]] = Variants()


def dispatch(request: Request, objects: tuple[object, ...], stream: object) -> Any:
    arguments = request.arguments(objects)
    key = (request, arguments.key)
    try:
        variant = variants.get(key)
    except TypeError:
        raise _unhashable(request) from None
    if variant is None:
        variant = variants.add(key, Variant(Blueprint(request, arguments, None, runnable=True), arguments))
    return variant(arguments, stream)


def _unhashable(request: Request) -> ArgumentTypeError:
    options = (
        request._asdict() | {"out_dtypes": None} | {f"out_dtype[{i}]": d for i, d in enumerate(request.out_dtypes)}
    )
    name, value = next((name, value) for name, value in options.items() if value.__hash__ is None)
    hint = "; use anygemm.Config(...)" if name == "config" else ""
    return ArgumentTypeError(f"{name} cannot be a {type(value).__name__}{hint}")
