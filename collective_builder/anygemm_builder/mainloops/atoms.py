"""The Atom record: one way to multiply, described so that rules, cost models and conformance can all read it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from anygemm_builder.model.dtypes import BF16, FP8, I8, I16, U8, DType, as_dtype, promote
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.problem.problem import PRECISIONS, Problem

Step = tuple[int, int]


def doubling(first: int, end: int) -> list[int]:
    """The steps that count from 0 to `end` in multiples of `first`. Both are powers of two."""
    return [first << bit for bit in range((end // first).bit_length() - 1)]


class Types(NamedTuple):
    """The types in which an atom takes A and B from their stages, and in which it sums."""

    a: DType
    b: DType
    accumulator: DType


class LaneLayout(NamedTuple):
    """Which lane holds which element of a small matrix.

    Each bit of a lane's number moves the position by a step of (rows, columns). So does each bit of the number that
    an element has among those of its lane.
    """

    lane_steps: tuple[Step, ...]
    element_steps: tuple[Step, ...]

    def position(self, lane: int, element: int) -> tuple[int, int]:
        taken = [step for bit, step in enumerate(self.lane_steps) if lane >> bit & 1]
        taken += [step for bit, step in enumerate(self.element_steps) if element >> bit & 1]
        return sum(rows for rows, _ in taken), sum(cols for _, cols in taken)

    def holders(self) -> dict[tuple[int, int], int]:
        """A lane that holds each position."""
        lanes, elements = range(2 ** len(self.lane_steps)), range(2 ** len(self.element_steps))
        return {self.position(lane, element): lane for lane in lanes for element in elements}

    @property
    def lanes_in_a_row(self) -> int:
        """How many lanes share the elements of one row."""
        return 1 << sum(rows == 0 for rows, _ in self.lane_steps)


@dataclass(frozen=True, eq=False)
class Atom:
    """One way to multiply. A mainloop lists its atoms, and two may share a name if they take different types."""

    name: str
    """Its value of `Config.atom`."""
    cpp_type: str
    """The C++ type of the atom, which may name `Config`."""
    _: KW_ONLY
    header: str = ""
    """The header that defines that type, as a path under `anygemm/` in one of the include directories."""
    types: Sequence[Any] | None = None
    """Each (a, b, accumulator) that it takes. None means any, with both operands widened to the accumulator's type."""
    precisions: Sequence[str] = PRECISIONS
    """The values of `precision=` that allow it."""
    packing: int = 1
    """How many neighbours along K are packed into one word of a stage: 2 for pairs, 4 for quads."""
    shape: tuple[int, int, int] = (1, 1, 1)
    """The m, n and k of one instruction. A block and a slab are whole multiples of it."""
    lanes: int = 1
    """How many work-items issue an instruction together."""
    layouts: Mapping[str, LaneLayout] = field(default_factory=dict)
    """The lane layouts of those of "a" (m x k), "b" (n x k) and "sums" (m x n) that are held in registers."""
    features: Sequence[str] = ()
    """The features that `Target.features` must include."""
    rate: float | None = None
    """Multiply-adds a cycle in one compute unit. None means that of the device's plain arithmetic."""
    error: float = 0.0
    """What it adds to the usual error of a sum, relative to the sum of the terms' magnitudes."""
    blocks: Sequence[tuple[int, int]] = ()
    """The only values of `Config.block` that it takes, if it is written for particular ones."""
    dot_type: str = ""
    """On a CPU, a second C++ type, which reads both operands in place along K. Its sums must be integers."""
    flips_a: bool = False
    """On a CPU, whether A is staged with the highest bit of each byte flipped, to give it the other signedness."""
    takes_codes: bool = False
    """Whether it multiplies the codes of quantised operands, and applies their scales to its sums."""
    proves_itself: bool = False
    """Whether it must pass a known-answer product on first use. If it fails, the last of its features is ignored."""

    def __post_init__(self) -> None:
        if self.types is not None:
            object.__setattr__(self, "types", tuple(Types(*map(as_dtype, each)) for each in self.types))
        for a, b, _ in self.types or ():
            if a.size != b.size or (self.packing > 1 and a.size * self.packing not in (2, 4, 8)):
                raise ArgumentError(f"atom {self.name!r} must stage A and B in words of one size: 2, 4 or 8 bytes")
        if self.types is None and self.packing != 1:
            raise ArgumentError(f"atom {self.name!r} packs its operands, so it must list their types")
        if self.proves_itself and not (self.features and self.types):
            raise ArgumentError(f"atom {self.name!r} proves itself, so it must list its types and a feature")
        m, n, k = self.shape
        for name, layout in self.layouts.items():
            rows, cols = {"a": (m, k), "b": (n, k), "sums": (m, n)}[name]
            covers = layout.holders().keys() == set(product(range(rows), range(cols)))
            if not covers or 2 ** len(layout.lane_steps) != self.lanes:
                raise ArgumentError(f"atom {self.name!r} must spread {rows}x{cols} {name} over {self.lanes} lanes")

    def staged(self, problem: Problem) -> Types | None:
        """The types in which it would take this problem's operands, or None if it takes none that holds them."""
        return _staged(self, problem.a.dtype, problem.b.dtype, problem.accumulator)

    def refuses(self, problem: Problem, features: Collection[str]) -> str | None:
        """Why it cannot multiply this problem on a target with these features, or None if it can."""
        if self.staged(problem) is None:
            return f"no atom multiplies {problem.a.dtype} by {problem.b.dtype} into {problem.accumulator}"
        if missing := [each for each in self.features if each not in features]:
            return f"the {self.name} atom needs the feature {missing[0]!r}, which the target lacks"
        if problem.precision not in self.precisions:
            return f'the {self.name} atom rounds {problem.a.dtype}; allow that with precision="{self.precisions[-1]}"'
        return None


@lru_cache(maxsize=4096)
def _staged(atom: Atom, a: DType, b: DType, accumulator: DType) -> Types | None:
    if atom.types is None:
        return Types(accumulator, accumulator, accumulator)
    # The operands as they are stored, then in their common type, then 8-bit integers in 16 bits.
    # bf16 holds both kinds of fp8 exactly.
    common = BF16 if a in FP8 and b in FP8 else promote(a, b)
    offers = [Types(a, b, accumulator), Types(common, common, accumulator)]
    if common in (I8, U8):
        offers.append(Types(I16, I16, accumulator))
    return next((each for each in offers if each in atom.types), None)
