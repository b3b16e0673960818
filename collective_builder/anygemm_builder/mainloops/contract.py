"""What the builder asks of a mainloop, and the helpers that mainloops share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.model.target import Target
from anygemm_builder.problem.matrix import Matrix
from anygemm_builder.problem.problem import Layout, Problem
from anygemm_builder.problem.tiling import MAX_GROUPS, Cut, Tiling, slice_count

T = TypeVar("T")

GPU_LAUNCH_SECONDS = 4.9e-6
"""What an empty kernel takes with cold caches. It keeps the GPU mainloops' estimates comparable."""


class Choice(Protocol):
    """A `Config` with every field filled in."""

    mainloop: str
    atom: str
    tile: tuple[int, int, int]
    block: tuple[int, int]
    stages: int
    split_k: int
    cluster: tuple[int, int]
    schedule: str
    loaders: tuple[str, str]
    store: str
    repack: tuple[bool, bool]
    swap: bool
    producers: int
    accumulation: str | None


@dataclass(frozen=True)
class Refusal:
    reason: str


Rule = Callable[[Choice, Problem, Target], Refusal | None]


class Mainloop(ABC):
    """A family of kernels. Apart from the first three, its methods see a problem after any swap and repack."""

    name: str
    atoms: tuple[str, ...]
    rules: Sequence[Rule] = ()
    """Applied in order, so a rule may rely on those before it."""

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        """Why no config at all would do."""
        return None

    def swaps(self, problem: Problem) -> Sequence[bool]:
        """The values of `Config.swap` worth trying. Kernels write along rows, so by default `out` decides."""
        return [not problem.outputs[0].row_major]

    def preferred_layout(self, problem: Problem, operand: Matrix) -> Layout:
        """What a repack turns an operand into."""
        return operand.dtype, operand.row_major

    def gains_from_repack(self, problem: Problem, operand: Matrix) -> bool:
        return operand.indirect and not operand.access

    def view(self, config: Choice, problem: Problem) -> Problem:
        """The problem as this mainloop's kernel sees it, if it arranges the result in some other way."""
        return problem

    @abstractmethod
    def configs(self, problem: Problem, target: Target, request: Config) -> Iterable[Config]:
        """Completions of `request`. They need not be valid: the rules come next."""

    @abstractmethod
    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        """The estimated time of the main kernel."""

    @abstractmethod
    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts: ...


def options(requested: T | None, defaults: Iterable[T]) -> Iterable[T]:
    return defaults if requested is None else [requested]


def split_options(request: Config, k: int, slab: int, tiles: int, slots: int, least_slabs: int = 4) -> Iterator[int]:
    """No split, and those that fill one or two waves of `slots` when the tiles alone do not."""
    if request.split_k:
        yield request.split_k
        return
    most = max(1, ceil_div(k, slab) // least_slabs)
    wanted = {1} | {min(most, max(1, waves * slots // (2 * tiles))) for waves in (1, 2, 4) if tiles < slots}
    yield from sorted({slice_count(k, slab, split) for split in wanted})


def overlapped(first: float, second: float) -> float:
    """The time of two things that run side by side, but get in each other's way."""
    return max(first, second) + 0.25 * min(first, second)


def tiling_of(config: Choice, problem: Problem, band: int = 1, turns: int = 1) -> Tiling:
    return problem.tiling(Cut(config.tile, config.split_k, config.cluster, band, turns))


def most_groups(tiling: Tiling, resident: int) -> int:
    """For a mainloop that would sooner leave the sharing out of tiles to the device."""
    return resident if tiling.persistent else MAX_GROUPS


def tile_constants(config: Choice, problem: Problem) -> dict[str, int | DType]:
    names = ("kTileM", "kTileN", "kTileK", "kBlockM", "kBlockN")
    return {"Accumulator": problem.accumulator} | dict(zip(names, (*config.tile, *config.block), strict=True))


def owner_constants(problem: Problem, owners: int, width: int) -> dict[str, int | DType]:
    """For a sink that reduces rows: how many work-items share one, in sets that each take `width` columns."""
    return {"kOwners": owners, "kOwnedWidth": width} if problem.reduces_rows else {}


def composed(template: str, *parts: str) -> str:
    """A mainloop's C++ type, with a line for each of its parts."""
    return ",\n    ".join((f"{template}<Config", *parts)) + ">"


def one_of(field: str, *allowed: object) -> Rule:
    """A rule for a field that can take only these values."""

    def rule(config: Choice, problem: Problem, target: Target) -> Refusal | None:
        value = getattr(config, field)
        if all(each in allowed for each in (value if field == "loaders" else [value])):
            return None
        if allowed == (None,):
            return Refusal(f"it has no {field}")
        return Refusal(f"{field} is {value!r}, but can only be {' or '.join(map(repr, allowed))}")

    return rule


def blocks_divide_tile(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.tile[0] % config.block[0] or config.tile[1] % config.block[1]:
        return Refusal(
            f"a {config.tile[0]}x{config.tile[1]} tile is not made of whole {config.block[0]}x{config.block[1]} blocks"
        )
    return None


def within_limits(items: int, shared_bytes: int, target: Target) -> Refusal | None:
    if shared_bytes > target.shared_bytes:
        return Refusal(f"needs {shared_bytes} bytes of shared memory; {target.name} has {target.shared_bytes}")
    if items > target.max_work_items:
        return Refusal(f"needs {items} work-items in a group; {target.name} allows {target.max_work_items}")
    return None
