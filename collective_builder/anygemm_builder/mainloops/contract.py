"""What the builder asks of a mainloop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol, cast

from anygemm_builder.codegen.emitter import KernelParts
from anygemm_builder.model.config import Config
from anygemm_builder.model.target import Target
from anygemm_builder.problem.operands import Operand
from anygemm_builder.problem.problem import Copy, Layout, Problem
from anygemm_builder.problem.workspace import Workspace

from .atoms import Atom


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
    extra: Mapping[str, int | str]


@dataclass(frozen=True)
class Refusal:
    """Why a config cannot be used, in words for the user."""

    reason: str


Rule = Callable[[Choice, Problem, Target], Refusal | None]


class Mainloop(ABC):
    """A family of kernels. The builder asks it for `configs`, applies its `rules`, and scores the rest by `seconds`.

    `parts` then describes the winner's kernel. All four see the problem after any swap and repack.
    """

    name: str
    atoms: Sequence[Atom | str]
    """Its atoms' records. An atom may also be a bare name, which the mainloop's own rules must then judge."""
    extra_fields: Mapping[str, Sequence[int | str]] = MappingProxyType({})
    """Config fields of its own, with the values that each can take. The builder tries them all, in `Config.extra`."""
    rules: Sequence[Rule] = ()
    """The rules that a config must meet. They are applied in order, so one may rely on those before it."""
    suits_neighbours: bool = False
    """Whether a config that it offers for one size also suits slightly smaller ones, once it is `resized`.

    A field of its own that holds M must then say where; see `rows_among`.
    """
    batch_invariant: bool = False
    """Whether, for a `batch_invariant` problem, all its configs with one atom have the same `sum_order` at every M."""
    has_room_for_tiles: bool = False
    """Whether it leaves the sink memory for a whole tile, by passing the tile's columns to `Problem.sink_bytes`.

    Pairs need that, and so do reductions down the columns.
    """
    swaps_convolutions: bool = False
    """Whether it can take a convolution's windows as B. Its rules then say when."""
    on_request: bool = False
    """Whether it is used only for a config that names it or one of its own atoms, as another is always faster."""
    in_software: bool = False
    """Whether its atoms only model another device's. Then nothing but an atom's name asks for it."""

    def is_wanted(self, request: Config) -> bool:
        """Whether it competes beside other mainloops that also have the request's name and atom."""
        return not self.on_request or (request.mainloop == self.name and not self.in_software)

    @property
    def records(self) -> Sequence[Atom]:
        """The atoms that describe themselves."""
        return [each for each in self.atoms if isinstance(each, Atom)]

    @property
    def atom_names(self) -> list[str]:
        return list(dict.fromkeys(each if isinstance(each, str) else each.name for each in self.atoms))

    def features(self, target: Target) -> Collection[str]:
        """The features that its atoms may count on."""
        return target.features

    def usable_atoms(self, problem: Problem, target: Target) -> list[Atom]:
        """The records that take the problem's types and precision on this target."""
        return [each for each in self.records if not each.refuses(problem, self.features(target))]

    def atom_named(self, name: str, problem: Problem) -> Atom:
        """The record of that name which takes the problem's types. A bare name gets a record with the defaults."""
        for each in self.records:
            if each.name == name and each.staged(problem):
                return each
        return Atom(name, f"{self.name}::{str(name).title()}Atom<Config>")

    def refuses(self, problem: Problem, target: Target) -> Refusal | None:
        """Why no config at all would do, or None. The builder itself asks the atoms about types and features."""
        return None

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        """Why this config does not suit its atom's record. The builder asks this before it applies the rules."""
        m, n, k = atom.shape
        if atom.blocks and config.block not in atom.blocks:
            return Refusal(f"the {atom.name} atom takes only the block {' or '.join(map(str, atom.blocks))}")
        if m * n * k > 1 and (config.block[0] % m or config.block[1] % n or config.tile[2] % k):
            return Refusal(f"a block and a slab must be a multiple of {m}x{n}x{k}, the shape of the {atom.name} atom")
        return None

    def swaps(self, problem: Problem) -> Sequence[bool]:
        """The values of `Config.swap` worth trying. Kernels write along rows, so by default `out` decides."""
        return [not problem.outputs[0].row_major]

    def preferred_layout(self, problem: Problem, operand: Operand) -> Layout:
        """The type that a repack gives an operand, and whether the copy's lines run along K."""
        return operand.dtype, operand.row_major

    def gains_from_repack(self, problem: Problem, operand: Operand) -> bool:
        """Whether a repack of this operand is worth scoring."""
        return operand.indirect and not operand.access_along(True)

    def repacked(self, problem: Problem, repack: tuple[bool, bool], workspace: Workspace) -> tuple[Problem, list[Copy]]:
        """The problem on copies of the operands that `repack` marks, and the passes that make those copies."""
        if not any(repack):
            return problem, []
        pairs = zip(repack, (problem.a, problem.b), strict=True)
        return problem.repacked(
            [self.preferred_layout(problem, x) if wanted else None for wanted, x in pairs], workspace
        )

    def prepared(
        self, problem: Problem, repack: tuple[bool, bool], workspace: Workspace, target: Target
    ) -> tuple[Problem, list[Copy]]:
        """Applies `repacked`. A mainloop whose layouts depend on the target overrides this method instead."""
        return self.repacked(problem, repack, workspace)

    def view(self, config: Choice, problem: Problem) -> Problem:
        """The problem as this mainloop's kernel sees it, if it arranges the result in some other way."""
        return problem

    def general_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        """A few partial configs whose kernels, between them, serve every size well. By default all configs do.

        They must leave open any field that the problem fixes, such as `swap`, `repack` or `split_k`.
        """
        return [Config()]

    def supersedes(self, problem: Problem) -> Collection[str]:
        """The mainloops, later in the list, whose general configs are not worth scoring if this one has some."""
        return ()

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        """What the bits of a sum depend on, beside the atom and the split of K. By default the whole config does.

        Two configs that agree in this can stand in for each other. `problem` is the caller's, before any swap.
        """
        return cast(Config, config)

    def resized(self, config: Config, chosen_for: Problem, problem: Problem) -> Config:
        """A config, adjusted to a slightly smaller problem than it was chosen for. Its kernel must stay the same."""
        return config

    @abstractmethod
    def configs(self, problem: Problem, target: Target, request: Config) -> Iterable[Config]:
        """Completions of `request`. They need not be valid: the rules come next."""

    @abstractmethod
    def seconds(self, config: Choice, problem: Problem, target: Target) -> float:
        """The estimated time of the main kernel."""

    @abstractmethod
    def parts(self, config: Choice, problem: Problem, target: Target) -> KernelParts:
        """The C++ types, constants and parameters of the kernel."""
