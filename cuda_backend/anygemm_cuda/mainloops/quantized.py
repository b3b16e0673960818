"""How the `sm80` and `sm90` mainloops stage quantised operands; see `cuda/code_stage.hpp` and `sm90/quantized.hpp`."""

import math
from dataclasses import dataclass
from typing import Any

from anygemm.plugin import Atom, Matrix, Operand, Problem, Types, dtypes

CODES = "codes"
"""The loader that stages codes and factors as they are, for each lane to expand in its registers."""
SCALED_SLAB = 128
_HEADER_BYTES = 80


def encoding_of(operand: Operand) -> Any:
    assert operand.codes is not None
    return operand.codes.storage.encoding


def has_runs_of_codes(operand: Operand) -> bool:
    """Whether it is quantised along K, in the GPU's layout, with whole steps of 16 in each block."""
    codes = operand.codes
    if not codes or codes.turned or codes.reordered or codes.storage.in_panels:
        return False
    return codes.storage.encoding.block[1] % 16 == 0


def unit_of(operand: Operand, slab: int) -> int:
    """How much of a slab is sure to share its factors."""
    return math.gcd(encoding_of(operand).block[1], slab)


def code_stage_bytes(operand: Operand, rows: int, slab: int) -> int:
    encoding, units = encoding_of(operand), slab // unit_of(operand, slab)
    factors = sum(rows * units * each.size if each else 16 for each in encoding.planes)
    return int(rows * slab * encoding.element.bits // 8 + _HEADER_BYTES + factors)


def expanding_instructions(operand: Operand) -> int:
    """About how many instructions a lane takes to expand a pair of weights."""
    encoding = encoding_of(operand)
    in_pairs = encoding.element.bits == 4 and encoding.element.is_integer and not encoding.offset
    return 5 if in_pairs else 9


@dataclass(frozen=True, eq=False)
class ScalingAtom(Atom):
    """An atom that multiplies two operands' 8-bit codes, and scales the sums of each slab."""

    def staged(self, problem: Problem) -> Types | None:
        for operand in (problem.a, problem.b):
            if not has_runs_of_codes(operand):
                return None
            encoding = encoding_of(operand)
            if not encoding.has_scale_alone or encoding.block[1] % SCALED_SLAB or encoding.scale.size == 1:
                return None
        types = Types(encoding_of(problem.a).element.dtype, encoding_of(problem.b).element.dtype, dtypes.F32)
        return types if types in (self.types or ()) else None


@dataclass(frozen=True, eq=False)
class ExpandingAtom(Atom):
    """An atom that takes only an A whose stage holds codes."""

    def staged(self, problem: Problem) -> Types | None:
        return super().staged(problem) if has_runs_of_codes(problem.a) else None


def plain_codes(operand: Operand) -> Matrix:
    """8-bit codes as a plain matrix, which TMA can load."""
    assert operand.codes is not None
    storage = operand.codes.storage
    return operand.codes.plain(storage.sections.codes, encoding_of(operand).element.dtype, storage.padded_cols)
