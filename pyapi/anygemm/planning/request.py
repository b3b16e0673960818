"""A call in two parts: the arrays and numbers that may change from one call to the next, and the rest."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anygemm import _core
from anygemm.arrays.libraries import library_of
from anygemm.arrays.transfer import NumpyArray
from anygemm_builder.epilogue.tracing import Trace
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, Error, ShapeError
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.problem.problem import Problem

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
        outs = [f"out[{index}]" for index in range(len(self.out_dtypes))] if self.package else ["out"]
        return [*self.operation.names, *(f"epilogue input {name!r}" for name in self.input_names), *outs]

    @property
    def package(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """What makes a call's return value of several results; None if there is just one."""
        if named := self.operation.result_type:
            return partial(tuple.__new__, named)
        return tuple if self.trace and self.trace.returns_tuple else None

    def arguments(self, objects: tuple[object, ...]) -> _core.Arguments:
        return _core.Arguments(self, objects, self.operation.read_anywhere, len(self.out_dtypes))

    def dispatcher(self) -> _core.Dispatcher:
        return _core.Dispatcher(self, self.operation.read_anywhere, len(self.out_dtypes))


Given = Mapping[str, Any]
"""All the arguments of a public function, by name."""

OPERANDS = 2
"""Every operation's arguments begin with so many arrays, which are multiplied."""

Parsed = tuple[tuple[Any, ...], tuple[object, ...], object]
"""The fields of a `Request` as a plain tuple, which is quicker to make; the arrays and numbers; and the stream."""


class Operation(ABC):
    """One of the public functions with its options, as `plan` and the dispatcher see it. It must be hashable."""

    names: ClassVar[tuple[str, ...]]
    """Of the arguments before the epilogue's inputs and the outputs."""
    read_anywhere: ClassVar[int] = OPERANDS
    """So many of the first arguments are not just read where the result is written, so `out` may not be one."""
    result_type: ClassVar[Any] = None
    """A named tuple, for an operation that returns one."""
    inspected: ClassVar[tuple[int, ...]] = ()
    """The arguments whose contents `inspect` looks at, if they are in host memory."""

    @abstractmethod
    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        """The problem, and the layout of each output."""

    @abstractmethod
    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        """The arrays and numbers of a plan's call. Numbers that are left out keep their planned values."""

    def inspect(self, problem: Problem, contents: Mapping[int, NumpyArray]) -> None:
        """Raises if the contents are wrong."""
        raise NotImplementedError

    def typical_contents(self, problem: Problem) -> Mapping[int, NumpyArray]:
        """For tuning: the arguments for which random numbers would not do."""
        return {}


def fields_of(
    operation: Operation, given: Given, trace: Trace | None = None, out_dtypes: tuple[Any, ...] = (None,)
) -> tuple[Any, ...]:
    inputs = tuple(given.get("epilogue_inputs") or ())
    return operation, trace, inputs, out_dtypes, given["backend"], given["device"], given["config"], given["precision"]


def operand(name: str, given: Described) -> ArrayArgument:
    if isinstance(given, ArrayArgument):
        return given
    if given is None:
        raise ArgumentTypeError(f"{name} is None, not an array")
    raise ShapeError(f"{name} is a number, but must be an array with at least one axis")


def named_arguments(
    names: Sequence[str], planned: Sequence[object], args: Sequence[object], keywords: dict[str, Any]
) -> list[object]:
    """Takes the arguments of these names out of a plan's call. The first are the operands, which it must give."""
    given = [*args, *(keywords.pop(name, None) for name in names[len(args) :])]
    if len(args) > OPERANDS or given[0] is None or given[1] is None:
        raise ArgumentTypeError(f"a plan is called with {names[0]} and {names[1]}, and then keywords")
    if fixed_by_plan := keywords.keys() - {"out", "epilogue_inputs"}:
        raise ArgumentTypeError(f"a plan's call takes only arrays, numbers and stream, not {min(fixed_by_plan)}")
    return [usual if each is None else each for each, usual in zip(given, planned, strict=False)]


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


def stand_in(given: object, position: int, entry: int = 0) -> object:
    """For a `TensorSpec`, a view that is fully aligned and overlaps no other."""
    if not isinstance(given, TensorSpec):
        return given
    return _core.View((position + 1 << 56) + (entry << 36), given.dtype.code, given.shape, given.byte_strides, NOWHERE)


_core.set_describer(describe)
