"""What the three shapes of the `universal` mainloop share: the parts that a back end may replace one at a time."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.target import Target
from anygemm_builder.problem.fields import instance
from anygemm_builder.problem.problem import Problem
from anygemm_builder.problem.sinks import DIRECT

from .atoms import Atom
from .contract import Choice, Mainloop, Refusal
from .helpers import composed

FIXED = {"stages": 2, "cluster": (1, 1), "schedule": "tiled", "store": DIRECT, "producers": None}
"""The fields in which no shape has a choice."""

GPU_FIXED = FIXED | {"loaders": ("registers", "registers")}
"""The fields in which the GPU shape and the matrix shape have no choice."""


def staged_size(atom: Atom, problem: Problem) -> int:
    """The bytes of one element in either of the atom's stages."""
    staged = atom.staged(problem)
    return (staged.a if staged else problem.accumulator).size


class Universal(Mainloop):
    """The base of the CPU, GPU and matrix shapes. Each kernel is two copy policies and an atom."""

    name = "universal"
    headers: Sequence[str]
    """The headers that define the copy policies, as paths under `anygemm/` in any of the include directories."""
    plain_atoms: Sequence[Atom]
    """The shape's atoms that are written in plain arithmetic, and so take every type on every device."""
    batch_invariant = suits_neighbours = has_room_for_tiles = True

    @property
    def records(self) -> Sequence[Atom]:
        return super().records or self.plain_atoms

    def atoms_to_try(self, problem: Problem, target: Target, request: Config) -> list[Atom]:
        return [self.atom_named(request.atom, problem)] if request.atom else self.usable_atoms(problem, target)

    def sum_order(self, config: Choice, problem: Problem) -> Hashable:
        commutes = self.commutes(problem, self.atom_named(config.atom, problem))
        return config.tile[2], None if commutes else (config.swap, config.schedule)

    def commutes(self, problem: Problem, atom: Atom) -> bool:
        """Whether the atom is sure to give the same bits with its operands swapped."""
        return problem.accumulator.is_integer or (atom in self.plain_atoms and problem.accumulator.kind != "complex")

    def swaps(self, problem: Problem) -> Sequence[bool]:
        able = (each for each in self.records if each.staged(problem))
        if problem.batch_invariant and not all(self.commutes(problem, each) for each in able):
            return [False]
        return self.free_swaps(problem)

    def free_swaps(self, problem: Problem) -> Sequence[bool]:
        """The values of `Config.swap` worth trying when `batch_invariant` does not rule a swap out."""
        return super().swaps(problem)

    def staged_type(self, config: Choice, problem: Problem, side: int) -> DType:
        """The type of the elements in the stage of A (side 0) or B (side 1)."""
        staged = self.atom_named(config.atom, problem).staged(problem)
        assert staged is not None
        return staged[side]

    def copy_policy(self, template: str, config: Choice, problem: Problem, side: int, *sizes: str) -> str:
        """One of the built-in copy policies, which stages its operand as the atom's record asks."""
        atom = self.atom_named(config.atom, problem)
        arguments = ["Config", f"decltype(Params::{'ab'[side]})", *sizes]
        if atom.types is not None:
            step, flips = max(1, atom.shape[2] // atom.packing), atom.flips_a and side == 0
            element = self.staged_type(config, problem, side).cpp
            arguments.append(instance("universal::Staged", element, atom.packing, step, flips))
        return instance(f"universal::{template}", *arguments)

    @abstractmethod
    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        """The C++ copy policy of A (side 0) or B (side 1); see `contracts.hpp`."""

    def atom_type(self, config: Choice, problem: Problem) -> str:
        return self.atom_named(config.atom, problem).cpp_type

    def mainloop_type(self, config: Choice, problem: Problem) -> str:
        copies = (self.copy_type(config, problem, side) for side in (0, 1))
        return composed("universal::Mainloop", *copies, self.atom_type(config, problem))

    def kernel_headers(self, config: Choice, problem: Problem) -> list[str]:
        return [*self.headers, self.atom_named(config.atom, problem).header]

    def refuses_atom(self, atom: Atom, config: Choice, problem: Problem, target: Target) -> Refusal | None:
        if atom.lanes > 1:
            return Refusal(f"the {atom.name} atom spans {atom.lanes} lanes, so it belongs in UniversalMatrix")
        return super().refuses_atom(atom, config, problem, target)
