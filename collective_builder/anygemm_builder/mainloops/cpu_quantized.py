"""What the CPU shape of `universal` needs for a quantised B: the atoms that multiply its codes, and their costs."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from anygemm_builder.model.dtypes import F32, I8, U8
from anygemm_builder.model.quantized import INT8
from anygemm_builder.model.shapes import ceil_div
from anygemm_builder.problem.problem import Problem

from .atoms import Atom, Types

CODES = "codes"
"""The loader that leaves B's codes in place, for the atom to read."""


def has_code_panels(problem: Problem) -> bool:
    """Whether B's codes lie in panels along K, with whole words in each block; see `quantized/cpu_panels.hpp`."""
    codes = problem.b.codes
    if not codes or codes.turned or codes.reordered or problem.accumulator is not F32:
        return False
    return codes.storage.in_panels and codes.storage.encoding.block[1] % 8 == 0


def keeps_codes_of_a(problem: Problem) -> bool:
    """Whether A is int8 codes already, which a block atom can take as they are."""
    codes = problem.a.codes
    if not codes or codes.turned or codes.storage.encoding.element is not INT8:
        return False
    return codes.storage.encoding.has_scale_alone and codes.storage.encoding.block[1] % 16 == 0


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockAtom(Atom):
    """An instruction that multiplies 8-bit rows of A by B's integer codes; see `quantized/cpu_blocks.hpp`."""

    longest_round: int
    """The most of K that the instruction may sum before its sums are scaled."""
    takes_bytes: bool
    """Whether it takes an 8-bit code at once, and not as two digits."""

    def staged(self, problem: Problem) -> Types | None:
        encoding = problem.b.codes and problem.b.codes.storage.encoding
        if not (encoding and has_code_panels(problem) and encoding.element.is_integer and encoding.block[1] % 16 == 0):
            return None
        return Types(I8, U8, F32) if problem.precision == "int8" or keeps_codes_of_a(problem) else None

    def refuses(self, problem: Problem, features: Collection[str]) -> str | None:
        if self.staged(problem) is None:
            return f'the {self.name} atom needs a B of integer codes in blocks of 16 or more, and precision="int8"'
        return super().refuses(problem, features)

    def round_of(self, problem: Problem) -> int:
        """How much of K is summed in integers. A is rounded in blocks of this length."""
        sides = (problem.a, problem.b) if keeps_codes_of_a(problem) else (problem.b,)
        return math.gcd(self.longest_round, *(each.codes.storage.encoding.block[1] for each in sides if each.codes))

    def block_cycles(self, problem: Problem, block: tuple[int, int], lanes: int) -> float:
        """The cycles of a block for each value of K."""
        assert problem.b.codes is not None and self.rate is not None
        bits, vectors = problem.b.codes.storage.encoding.element.bits, ceil_div(block[1], lanes)
        digits = 1 if bits == 4 or self.takes_bytes else 2
        scaling = (1.5 * block[0] + 2) / self.round_of(problem)
        return digits * vectors * (block[0] * lanes / self.rate + 0.12 + scaling)


def _block_atom(feature: str, instruction: str, rate: int) -> BlockAtom:
    takes_bytes = "Quads" in instruction
    return BlockAtom(
        f"{feature}_blocks",
        f"universal::BlockAtom<Config, {instruction}>",
        header=f"atoms/{instruction.partition('::')[0]}.hpp",
        types=[(I8, U8, F32)],
        packing=4,
        features=[feature],
        rate=rate,
        proves_itself=True,
        takes_codes=True,
        longest_round=128 if takes_bytes else 32,
        takes_bytes=takes_bytes,
    )


BLOCK_ATOMS = (
    _block_atom("avx2", "x86::Nibbles", rate=56),
    _block_atom("avx512bw", "x86::Nibbles", rate=64),
    _block_atom("avx_vnni", "x86::Quads<i8, u8>", rate=64),
    _block_atom("avx512_vnni", "x86::Quads<i8, u8>", rate=128),
    _block_atom("asimddp", "arm::Quads<i8, i8>", rate=32),
)


def expanding_cycles(problem: Problem) -> float:
    """The cycles to turn one vector of B's codes into weights."""
    assert problem.b.codes is not None
    encoding = problem.b.codes.storage.encoding
    value = 0.8 if encoding.element.is_integer else 1.8 if encoding.element.bits == 4 else 3.5
    return value + 0.25 * (1 + bool(encoding.zero)) + 4 / encoding.block[1]
