"""A call in two parts: the arrays and numbers that may change from one call to the next, and the rest."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm_builder.config import Config
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, Error
from anygemm_builder.problem import Problem
from anygemm_builder.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.tracing import Trace

from . import _core
from .libraries import library_of

Described = ArrayArgument | ScalarArgument | None

NOWHERE = (0, 0)
"""The memory of a `TensorSpec` that stands in for an array."""


class Request(NamedTuple):
    """All of a call but its arrays, numbers and stream."""

    operation: "Operation"
    trace: Trace | None
    """None if there is no epilogue."""
    input_names: tuple[str, ...]
    out_dtypes: tuple[Any, ...]
    """One for each output, as the caller spelled it."""
    backend: str
    device: Any
    config: Config | None
    precision: str

    @property
    def names(self) -> list[str]:
        """What errors call each argument."""
        outs = [f"out[{index}]" for index in range(len(self.out_dtypes))] if self.returns_tuple else ["out"]
        return [*self.operation.names, *(f"epilogue input {name!r}" for name in self.input_names), *outs]

    @property
    def returns_tuple(self) -> bool:
        return self.trace is not None and self.trace.returns_tuple

    def arguments(self, objects: tuple[object, ...]) -> _core.Arguments:
        return _core.Arguments(self, objects, self.operation.operands, len(self.out_dtypes))

    def dispatcher(self) -> _core.Dispatcher:
        return _core.Dispatcher(self, self.operation.operands, len(self.out_dtypes))


Parsed = tuple[tuple[Any, ...], tuple[object, ...], object]
"""The fields of a `Request` as a plain tuple, which is quicker to make; the arrays and numbers; and the stream."""


class Operation(ABC):
    """One of the public functions, as `plan` and the dispatcher see it."""

    names: tuple[str, ...]
    """Of the arguments before the epilogue's inputs and the outputs."""
    operands: int
    """How many of those come first and are multiplied."""
    parse: Callable[..., Parsed]
    """Takes the function's own arguments."""

    @abstractmethod
    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        """The problem, and the layout of each output."""

    @abstractmethod
    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        """The arrays and numbers of a plan's call. Numbers that are left out keep their planned values."""


def describe(request: Request, position: int, given: Any) -> _core.View | complex:
    """What the native module asks for each argument that it cannot read by itself."""
    try:
        if isinstance(given, _core.View):
            return given
        if isinstance(given, np.generic) and isinstance(number := given.item(), int | float | complex):
            return number
        if isinstance(given, numbers.Complex):
            return float(given) if isinstance(given, numbers.Real) else complex(given)
        if isinstance(given, TensorSpec):
            raise ArgumentTypeError("it is a TensorSpec, which has no contents and serves only anygemm.plan")
        view = library_of(given).view(given)
        if not view.address and all(view.shape):
            raise ArgumentError("it has elements, but no memory")
        return view
    except Error as error:
        raise type(error)(f"{request.names[position]} cannot be used: {error}") from None


def stand_in(given: object, position: int) -> object:
    """For a `TensorSpec`, a view that is fully aligned and overlaps no other."""
    if not isinstance(given, TensorSpec):
        return given
    return _core.View((position + 1) << 56, given.dtype.code, given.shape, given.byte_strides, NOWHERE)


_core.set_describer(describe)
