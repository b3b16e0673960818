"""Reads one argument of a call, which may be a number, an array or a list of arrays."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends.protocol import Library
from anygemm_builder.model.dtypes import U8
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, Error
from anygemm_builder.model.quantized import QuantizedSpec
from anygemm_builder.model.tensors import TensorSpec

from .libraries import library_of
from .lists import LISTS, ArrayList
from .packed import Packed
from .quantized import QuantizedArray, memory_of

NOWHERE = (0, 0)
"""The memory of a `TensorSpec` that stands in for an array."""


def library_for(argument: object) -> Library:
    return LISTS if isinstance(argument, ArrayList) else library_of(memory_of(argument))


def quantized_in(argument: object) -> tuple[QuantizedArray, ...]:
    """The quantised arrays that an argument is, or is a list of."""
    if isinstance(argument, ArrayList):
        return argument.quantized
    return (argument,) if isinstance(argument, QuantizedArray) else ()


def views_of(arguments: _core.Arguments) -> dict[int, _core.View]:
    """The views of the arguments that are arrays or lists, by position."""
    return {position: view for position in range(len(arguments)) if (view := arguments.view(position))}


def stand_in(given: object, position: int, entry: int = 0) -> object:
    """Replaces a `TensorSpec`, or each one in a list, by a view that is fully aligned and overlaps no other."""
    if isinstance(given, list | tuple) and not {TensorSpec, QuantizedSpec}.isdisjoint(map(type, given)):
        return [stand_in(each, position, index) for index, each in enumerate(given)]
    address = ((position + 1) << 56) + (entry << 36)
    if isinstance(given, QuantizedSpec):
        view = _core.View(address, U8.code, (), (), NOWHERE)
        return QuantizedArray(view, view, given.storage, given.turned, None)
    if not isinstance(given, TensorSpec):
        return given
    return _core.View(address, given.dtype.code, given.shape, given.byte_strides, NOWHERE)


def _describe(name_of: Callable[[int], str], position: int, given: Any) -> _core.View | complex:
    """Reads an argument that the native module cannot read by itself."""
    if type(given) is Packed or isinstance(given, QuantizedArray):
        return given._view
    if isinstance(given, ArrayList):
        return given.view
    if isinstance(given, _core.View):
        return given
    if isinstance(given, np.generic) and isinstance(number := given.item(), int | float | complex):
        return number
    if isinstance(given, numbers.Complex):
        return float(given) if isinstance(given, numbers.Real) else complex(given)
    try:
        if isinstance(given, TensorSpec):
            raise ArgumentTypeError("it is a TensorSpec, which has no contents and serves only anygemm.plan")
        view = library_of(given).view(given)
        if not view.address and all(view.shape):
            raise ArgumentError("it has elements, but no memory")
        return view
    except Error as error:
        raise type(error)(f"{name_of(position)} cannot be used: {error}") from None


_core.set_describer(_describe)
