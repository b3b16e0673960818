"""What the `stencil` mainloop asks of the planner that each of its atoms has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from anygemm_builder.mainloops.atoms import Atom
from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field

from .views import View

TileAndBlock = tuple[tuple[int, int], tuple[int, int]]


class Cost(NamedTuple):
    instructions: float
    """The instructions for each element of the result, or with SIMD for each vector."""
    waste: float
    """The bytes that are moved for each byte that is needed."""


class Parts(NamedTuple):
    constants: dict[str, int]
    fields: list[Field]
    run: int
    """The adjacent columns that a work-item stores together."""
    shared_bytes: int = 0


class Planner(ABC):
    """Lists, checks and scores the tiles of one atom, for one convolution on one target."""

    atom: ClassVar[Atom]

    def __init__(self, view: View, target: Target) -> None:
        self.view, self.target, self.simd = view, target, target.vector_bytes > 0
        self.lanes = max(1, (target.vector_bytes or 16) // view.accumulator.size)

    @abstractmethod
    def shapes(self) -> Iterator[TileAndBlock]: ...

    @abstractmethod
    def refuses(self, config: Choice) -> Refusal | None: ...

    @abstractmethod
    def cost(self, config: Choice) -> Cost: ...

    @abstractmethod
    def parts(self, config: Choice) -> Parts: ...
