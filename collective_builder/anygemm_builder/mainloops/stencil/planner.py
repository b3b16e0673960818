"""What the `stencil` mainloop asks of the planner that each of its atoms has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from anygemm_builder.mainloops.contract import Choice, Refusal
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import Field
from anygemm_builder.problem.tiling import MAX_GROUPS

from .views import View

TileAndBlock = tuple[tuple[int, int], tuple[int, int]]


class Parts(NamedTuple):
    cpp_type: str
    headers: Sequence[str]
    constants: Mapping[str, int | DType]
    fields: Sequence[Field] = ()
    definitions: str = ""
    max_groups: int = MAX_GROUPS


class Planner(ABC):
    """Lists, checks and scores the tiles of one atom, for one convolution on one target."""

    name: ClassVar[str]
    needs: ClassVar[str] = ""
    """What a convolution must have for the atom to get a view of it."""
    stages: ClassVar[tuple[int, ...]] = (1,)
    """The values of `Config.stages` that it takes."""

    def __init__(self, view: View, target: Target) -> None:
        self.view, self.target, self.simd = view, target, target.vector_bytes > 0

    def tile(self, config: Choice) -> tuple[int, int, int]:
        """The config's tile, in the rows and columns of the view."""
        return config.tile

    def shared_bytes(self, config: Choice) -> int:
        """The work-group memory that it needs, beside the sink's."""
        return 0

    @abstractmethod
    def shapes(self) -> Iterator[TileAndBlock]: ...

    @abstractmethod
    def refuses(self, config: Choice) -> Refusal | None: ...

    @abstractmethod
    def items(self, config: Choice) -> int:
        """The work-items of a group."""

    @abstractmethod
    def run(self, config: Choice) -> int:
        """The adjacent columns that a work-item stores together."""

    @abstractmethod
    def seconds(self, config: Choice) -> float: ...

    @abstractmethod
    def parts(self, config: Choice) -> Parts: ...
