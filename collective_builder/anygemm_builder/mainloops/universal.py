"""What the two shapes of the `universal` mainloop share: the parts that a back end may replace one at a time."""

from abc import abstractmethod
from collections.abc import Sequence

from anygemm_builder.problem.problem import Problem

from .contract import Choice, Mainloop, composed


class Universal(Mainloop):
    name = "universal"
    headers: Sequence[str]
    """Under `anygemm/` in any of the back end's include directories. They define the types below."""

    @abstractmethod
    def copy_type(self, config: Choice, problem: Problem, side: int) -> str:
        """The C++ copy policy of A (side 0) or B (side 1); see `universal/mainloop.hpp`."""

    def atom_type(self, config: Choice, problem: Problem) -> str:
        return f"universal::{config.atom.title()}Atom<Config>"

    def mainloop_type(self, config: Choice, problem: Problem) -> str:
        copies = (self.copy_type(config, problem, side) for side in (0, 1))
        return composed("universal::Mainloop", *copies, self.atom_type(config, problem))
