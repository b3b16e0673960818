"""Finds all that an epilogue function reads from outside, so that it is traced again only when some of that changes.

A fingerprint holds the function's code, and the present value of each variable and attribute that the code names.
A function that reaches anything whose behaviour cannot be seen in this way, such as a clock or an array, has none.
"""

import builtins
import dis
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anygemm_builder.model.dtypes import DType

from .recorded import Recorded

_DEEPEST = 12
"""How far functions and containers may be nested. It also ends the walk through a recursive function."""
_LONGEST = 256

_PURE_NAMES = (
    "abs all any bool complex dict divmod enumerate float int isinstance len list map max min pow print range "
    "reversed round sorted str sum tuple zip"
)
_PURE_BUILTINS = {getattr(builtins, name) for name in _PURE_NAMES.split()}
_PURE_MODULES = ("math", "cmath", "_operator", "_functools")
_OUR_MODULES = ("anygemm.epilogue", "anygemm_builder.epilogue.expression")
_CONSTANT_TYPES = (np.ufunc, type(np.where), np.dtype, DType, range)


class _Opaque(Exception):
    """Something may behave differently from one call to the next, with no sign of it."""


class _Read(NamedTuple):
    """A variable that some code loads, and the attributes that it takes from it at once: `config.scale`."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


def fingerprint(function: object) -> Hashable | None:
    """Functions with equal fingerprints have equal traces. None if that cannot be known."""
    try:
        return _frozen(function, _DEEPEST)
    except Exception:  # also a name that is not defined; tracing reports that
        return None


def _frozen(value: Any, depth: int) -> Hashable:
    """A value's present state. Numbers keep their type and sign, as 1 and 1.0, or 0.0 and -0.0, trace differently."""
    kind: Any = type(value)
    if kind is FunctionType:
        return value if value.__globals__.get("__name__") in _OUR_MODULES else _of_function(value, None, depth)
    if kind is float:
        return kind, value.hex()
    if kind in (int, bool, str) or value is None:
        return kind, value
    if kind is complex or isinstance(value, np.number | np.bool_):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, _CONSTANT_TYPES):
        return kind, value
    if kind is BuiltinFunctionType or kind is type:
        return _of_built_in(value, depth)
    return _of_compound(value, depth)


def _of_compound(value: Any, depth: int) -> Hashable:
    kind = type(value)
    if kind is MethodType and type(value.__func__) is FunctionType:
        return _of_function(value.__func__, value.__self__, depth)
    if kind in (tuple, list):
        parts = value
    elif kind is dict:
        parts = (*value, *value.values())
    elif kind is partial:
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, Recorded):
        parts = (value.op, value.detail, *value.args)
    elif type(call := getattr(kind, "__call__", None)) is FunctionType and depth == _DEEPEST:  # noqa: B004
        return _of_function(call, value, depth)  # the epilogue itself, which is only ever called
    else:
        raise _Opaque
    if not depth or len(parts) > _LONGEST:
        raise _Opaque
    return kind, *[_frozen(part, depth - 1) for part in parts]


def _of_built_in(value: Any, depth: int) -> Hashable:
    owner = getattr(value, "__self__", None)
    if type(owner) is list and value.__name__ == "append":  # it only writes
        return list.append
    if type(owner) in (dict, list, tuple, str, float, int):
        return value.__name__, _frozen(owner, depth)
    is_number_type = isinstance(value, type) and issubclass(value, np.generic)
    if is_number_type or value in _PURE_BUILTINS or value.__module__ in _PURE_MODULES:
        return BuiltinFunctionType, value
    raise _Opaque


def _of_function(function: FunctionType, instance: object, depth: int) -> Hashable:
    """`instance` is what a method is bound to, or None."""
    if not depth:
        raise _Opaque
    code = function.__code__
    found: list[Hashable] = [code]
    for is_global, name, attributes in _reads(code, instance is not None):
        if is_global:
            value = function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
        elif function.__closure__ and name in code.co_freevars:
            value = function.__closure__[code.co_freevars.index(name)].cell_contents
        else:
            value = instance
        for attribute in attributes:
            if type(value) is not ModuleType and isinstance(getattr(type(value), attribute, None), property):
                raise _Opaque  # reading it might have an effect
            value = getattr(value, attribute)
        found.append(_frozen(value, depth - 1))
    if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
        found.append(_frozen((function.__defaults__, function.__kwdefaults__, function.__dict__), depth - 1))
    return tuple(found)


@lru_cache(maxsize=256)
def _reads(code: CodeType, is_method: bool) -> tuple[_Read, ...]:
    """What the code reads from outside: globals, captured variables, and a method's instance."""
    if is_method and not code.co_argcount:  # the instance is somewhere in *args
        raise _Opaque
    outside = {*code.co_freevars, *code.co_varnames[: int(is_method)]}
    return tuple(dict.fromkeys(read for read in _loads(code) if read.is_global or read.name in outside))


def _loads(code: CodeType) -> Iterator[_Read]:
    """Every load of a variable, in the code and in the functions that it defines."""
    loads: list[_Read] = []
    last_is_on_top = False
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation.startswith("IMPORT") or operation in ("LOAD_NAME", "LOAD_BUILD_CLASS"):
            raise _Opaque
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and last_is_on_top and not instruction.is_jump_target:
            loads[-1] = loads[-1]._replace(attributes=(*loads[-1].attributes, argument))
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in operation:
            names = argument if isinstance(argument, tuple) else (argument,)  # newer Pythons load two at once
            loads += [_Read(operation == "LOAD_GLOBAL", name, ()) for name in names]
            last_is_on_top = True
        elif operation != "EXTENDED_ARG":
            last_is_on_top = False
    yield from loads
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads(constant)
