"""`Pair`, and how an operation takes one: its second halves are two more objects, after the operation's own."""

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


@dataclass(frozen=True, eq=False)
class Pair(Halves):
    """Two matrices of one shape, which take the place of `b`. The epilogue gets both products.

    Args:
        first, second: Arrays, which may be views of one array, packed, or quantised alike. As `bias`, a Pair has
            one for each product.

    Example:
        ag.gemm(x, ag.Pair(gate.T, up.T), epilogue=lambda g, u: ep.silu(g) * u)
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
        return tuple(np.shape(self.first))

    @property
    def T(self) -> "Pair":
        return Pair(self.first.T, self.second.T)

    @property
    def mT(self) -> "Pair":
        return Pair(self.first.mT, self.second.mT)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentTypeError("it is a Pair, which only b of gemm and grouped_gemm may be, and then their bias too")


def halves(given: Any) -> tuple[Any, Any]:
    """The two halves of a Pair, or of a list of them. Anything else is a first half that has no second."""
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
