"""A call has two parts: its *objects*, which are the arrays and numbers that may change, and its `Request`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from anygemm import _core
from anygemm.backends import registry
from anygemm_builder.epilogue.tracing import Trace
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.operations.grouped.lists import Layouts
from anygemm_builder.problem.problem import PRECISION_NAMES, Problem

OPERANDS = 2
"""Every operation's objects begin with this many arrays, which are multiplied."""

Objects = tuple[Any, ...]
"""In order: the operation's own arrays and numbers, the epilogue's inputs, and the outputs."""

Described = ArrayArgument | ScalarArgument | None
"""One of the objects, as the builder sees it."""

Parsed = tuple[tuple[Any, ...], Objects, object]
"""A whole call: the fields of its `Request` as a plain tuple, which is quicker to make; its objects; its stream."""


class Request(NamedTuple):
    """Everything about a call except its objects and its stream. Calls with equal requests share a dispatcher."""

    operation: "Operation"
    trace: Trace | None
    """The traced epilogue, or None if there is no epilogue."""
    input_names: tuple[str, ...]
    out_dtypes: tuple[Any, ...]
    """A type or None for each output, as the caller spelled it."""
    backend: str
    device: Any
    config: Config | None
    precision: str

    @property
    def names(self) -> list[str]:
        """The name of each object, for error messages."""
        outs = [f"out[{index}]" for index in range(len(self.out_dtypes))] if self.package else ["out"]
        return [*self.operation.names, *(f"epilogue input {name!r}" for name in self.input_names), *outs]

    def respelled(self) -> "Request":
        """The request with its names as anygemm spells them. A repeated call is looked up as typed, without this."""
        backend, device = registry.spelled(self.backend), registry.spelled(self.device)
        return self._replace(backend=backend, device=device, precision=PRECISION_NAMES.read(self.precision))

    def name_of(self, position: int) -> str:
        return self.names[position]

    @property
    def package(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """The function that makes a call's return value from several results, or None if there is just one."""
        if named := self.operation.result_type:
            return partial(tuple.__new__, named)
        return tuple if self.trace and self.trace.returns_tuple else None

    def arguments(self, objects: Objects) -> _core.Arguments:
        """Reads the objects as the dispatcher does."""
        if reader := self.operation.reader(self):
            objects = reader(objects)
        return _core.Arguments(self.name_of, objects, self.operation.read_anywhere, len(self.out_dtypes))


class Posed(NamedTuple):
    """The problem that an operation poses for a call, and the layouts of the call's results."""

    problem: Problem
    results: Sequence[TensorSpec | Layouts]
    """The layout of each output."""
    table: dict[int, Layouts] | None = None
    """The lists of arrays, by position. The kernels read them from one table, which replaces the first argument."""


class Operation(ABC):
    """One of the public functions with its options, as `plan` and the dispatcher see it. It must be hashable."""

    names: ClassVar[tuple[str, ...]]
    """The names of the objects that come before the epilogue's inputs."""
    read_anywhere: ClassVar[int] = OPERANDS
    """How many of the first objects are read at other places than the one being written, so `out` cannot be them."""
    result_type: ClassVar[Any] = None
    """The named tuple that the operation returns, if it returns one."""
    inspected: ClassVar[tuple[int, ...]] = ()
    """The positions of the objects whose contents `inspect` checks."""
    quantized_operands: ClassVar[tuple[int, ...]] = ()
    """The positions of the objects that may be quantised."""
    rows_may_vary: ClassVar[bool] = False
    """Whether M is all the leading axes of the first operand, and of each result; see `Arguments.key_without_rows`."""
    same_when_bare: ClassVar[bool] = False
    """Whether all calls that give only the operands have one request, whatever those are."""
    splits_operands: ClassVar[bool] = False
    """Whether an operand, as the caller gives it, stands for several objects."""
    cached: ClassVar[tuple[int, int]] = (256, 1024)
    """How many requests are kept, and how many variants of each."""

    @abstractmethod
    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        """Checks shapes and types, and poses the problem. `aliased` says whether an output may overlap an input."""

    @abstractmethod
    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        """The objects of a plan's call. Numbers that are left out keep their planned values."""

    @abstractmethod
    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        """The public function's arguments for this call, other than `backend`, `device`, `config` and `precision`."""

    def with_row_major_results(self) -> "Operation":
        """The operation for an array library that can allocate no other layout."""
        return self

    def reader(self, request: Request) -> Callable[[Objects], Objects] | None:
        """A function that the objects of each call go through first, if they need one."""
        return None

    def inspect(self, posed: Posed, arguments: _core.Arguments) -> None:
        """Raises if the contents of an `inspected` object in host memory are wrong."""
        raise NotImplementedError

    def typical_contents(self, posed: Posed) -> Mapping[int, Any]:
        """What to tune on, for the objects where random numbers would not do."""
        return {}


def operand(name: str, given: Described) -> ArrayArgument:
    """Checks that the argument `name` is an array, and returns it."""
    if isinstance(given, ArrayArgument):
        return given
    if given is None:
        raise ArgumentTypeError(f"{name} is None, not an array")
    raise ShapeError(f"{name} is a number, but must be an array with at least one axis")


def named_arguments(names: Sequence[str], planned: Objects, args: Objects, keywords: dict[str, Any]) -> list[object]:
    """Takes the arguments with these names out of a plan's call. One that is left out keeps its planned value.

    The first two names are the operands, which every call must give.
    """
    given = [*args, *(keywords.pop(name, None) for name in names[len(args) :])]
    if len(args) > OPERANDS or given[0] is None or given[1] is None:
        raise ArgumentTypeError(f"a plan is called with {names[0]} and {names[1]}, and then keywords")
    if fixed_by_plan := keywords.keys() - {"out", "epilogue_inputs"}:
        raise ArgumentTypeError(f"a plan's call takes only arrays, numbers and stream, not {min(fixed_by_plan)}")
    return [usual if each is None else each for each, usual in zip(given, planned, strict=False)]
