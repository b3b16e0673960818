"""`Pair`, and how an operation takes one.

The first halves of `b` and `bias` keep their places among a call's objects. The second halves follow the operation's
other objects.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from anygemm.planning.request import OPERANDS, Described, Objects, Operation, Request, operand
from anygemm.planning.stored import Halves
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.tensors import ArrayArgument

SECONDS = ("b.second", "bias.second")
"""The names of those two objects."""
MISPLACED = "is a Pair, which only b of gemm and grouped_gemm may be, and then their bias too"


@dataclass(frozen=True, eq=False)
class Pair(Halves):
    """Two matrices of one shape that take the place of `b`, as in a gated layer.

    One kernel multiplies `a` by both, and the epilogue is a function of the two products.

    Args:
        first, second: Arrays, which may be views of one array, packed, or quantised in the same way. A Pair that is
            passed as `bias` holds the bias of each product.

    Example:
        >>> x, gate, up = np.float32([[1, 2], [3, 4]]), np.float32([[1, 0], [0, -1]]), np.float32([[2, 0], [0, 2]])
        >>> ag.gemm(x, ag.Pair(gate, up), epilogue=lambda g, u: ep.relu(g) * u)
        array([[ 2.,  0.],
               [18.,  0.]], dtype=float32)
    """

    __module__ = "anygemm"  # the name that pickles use

    def __post_init__(self) -> None:
        shapes = [tuple(each.shape) for each in self if hasattr(each, "shape")]
        if len(shapes) == 2 and shapes[0] != shapes[1]:
            raise ShapeError(f"the two halves of a Pair must have one shape, but have {shapes[0]} and {shapes[1]}")
        if self.first is None or self.second is None:
            raise ArgumentTypeError("a Pair needs two arrays; for one bias alone, make the other zero")

    def __iter__(self) -> Iterator[Any]:
        return iter((self.first, self.second))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of each half."""
        return tuple(np.shape(self.first))

    @property
    def T(self) -> "Pair":
        """A Pair of the two halves' transposes."""
        return Pair(self.first.T, self.second.T)

    @property
    def mT(self) -> "Pair":
        """A Pair of the two halves with their last two axes swapped."""
        return Pair(self.first.mT, self.second.mT)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentTypeError(f"it {MISPLACED}")


def halves(given: Any) -> tuple[Any, Any]:
    """Splits a Pair, or a list of Pairs, into first and second halves. For anything else, it gives (given, None)."""
    if isinstance(given, Halves):
        return given.first, given.second
    if isinstance(given, list | tuple) and given and all(isinstance(each, Pair) for each in given):
        return [each.first for each in given], [each.second for each in given]
    return given, None


def seconds_of(operation: Operation, described: Sequence[Described]) -> tuple[ArrayArgument | None, Described]:
    """The second halves of `b` and of `bias`, if the call has them."""
    if not isinstance(operation, Paired):
        return None, None
    b, bias = described[len(operation.names) - 2 : len(operation.names)]
    return operand(SECONDS[0], b), bias


class Paired(Operation):
    """The first base class of an operation whose `b` is a Pair. Its names end with `SECONDS`."""

    read_anywhere = sys.maxsize
    splits_operands = True
    rows_may_vary = same_when_bare = False

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        if len(args) == OPERANDS:
            args, keywords = args[:1], keywords | {"b": args[1]}
        for name, second in zip(("b", "bias"), SECONDS, strict=True):
            keywords[name], keywords[second] = halves(keywords.get(name))
        if keywords[SECONDS[0]] is None:
            raise ArgumentTypeError("the plan was made with a Pair for b, so each call must pass one")
        return super().rebind(request, planned, *args, **keywords)  # type: ignore[safe-super]

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        keywords = super().keywords(request, objects)  # type: ignore[safe-super]
        for name, second_name in zip(("b", "bias"), SECONDS, strict=True):
            if (second := keywords.pop(second_name)) is not None:
                keywords[name] = Halves(keywords[name], second)
        return keywords
