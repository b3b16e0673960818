"""The records of a CPU's atoms. One that needs an instruction set is named after it, as Linux spells it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from anygemm_builder.model.dtypes import BF16, F32, I8, I16, I32, U8, DType
from anygemm_builder.model.target import Target

from .atoms import Atom

DOT = "dot"
"""The plain atom whose vectors run along K."""
PLAIN = Atom("vector", "universal::VectorAtom<Config>"), Atom(DOT, "universal::DotAtom<Config>")

_EIGHT_BITS = list(product((I8, U8), repeat=2))


def _vector(
    feature: str, instruction: str, types: tuple[object, ...], packing: int, rate: int, flips: bool = False
) -> Atom:
    """An instruction that adds, in each lane, the products of the elements of two words."""
    return Atom(
        feature,
        f"universal::VectorAtom<Config, {instruction}>",
        dot_type=f"universal::DotAtom<Config, {instruction}>" if packing == 4 else "",
        header=f"atoms/{instruction.partition('::')[0]}.hpp",
        types=[types],
        packing=packing,
        shape=(1, 1, packing),
        features=[feature],
        rate=rate,
        flips_a=flips,
        proves_itself=True,
    )


def _amx(feature: str, types: tuple[DType, DType, DType], rate: int) -> Atom:
    a, b, _ = types
    return Atom(
        feature,
        f"x86::AmxAtom<Config, {a.cpp}, {b.cpp}>",
        header="atoms/amx.hpp",
        types=[types],
        packing=4 // a.size,
        shape=(16, 16, 64 // a.size),
        blocks=[(32, 32)],
        features=[feature],
        rate=rate,
        proves_itself=True,
    )


def _arm_matrix(feature: str, types: tuple[DType, DType, DType], rate: int) -> Atom:
    a, b, _ = types
    return Atom(
        feature,
        f"arm::MatrixAtom<Config, {a.cpp}, {b.cpp}>",
        header="atoms/arm.hpp",
        types=[types],
        packing=8 // a.size,
        shape=(2, 2, 8 // a.size),
        blocks=[(8, 8)],
        features=[feature],
        rate=rate,
        proves_itself=True,
    )


def _records() -> Iterator[Atom]:
    """The rates of AMX and of Arm's instructions are estimates from their vendors' figures."""
    yield _vector("avx2", "x86::Pairs", (I16, I16, I32), 2, rate=28)
    yield _vector("avx512bw", "x86::Pairs", (I16, I16, I32), 2, rate=48)
    yield _vector("avx512_bf16", "x86::Bf16Pairs", (BF16, BF16, F32), 2, rate=64)
    yield _amx("amx_bf16", (BF16, BF16, F32), rate=256)
    yield _arm_matrix("bf16", (BF16, BF16, F32), rate=24)
    for a, b in _EIGHT_BITS:
        quads = f"Quads<{a.cpp}, {b.cpp}>"
        yield _vector("avx_vnni", f"x86::{quads}", (a, b, I32), 4, rate=64, flips=a is b)
        yield _vector("avx512_vnni", f"x86::{quads}", (a, b, I32), 4, rate=128, flips=a is b)
        yield _amx("amx_int8", (a, b, I32), rate=512)
        yield _vector("asimddp", f"arm::{quads}", (a, b, I32), 4, rate=32, flips=a is not b)
        yield _arm_matrix("i8mm", (a, b, I32), rate=48)


INSTRUCTIONS = tuple(_records())

_VECTOR_BYTES = {"avx2": 32, "avx_vnni": 32, "avx512bw": 64, "avx512_bf16": 64, "avx512_vnni": 64}
_VECTOR_BYTES |= dict.fromkeys(("asimddp", "i8mm", "bf16"), 16)


@lru_cache(maxsize=32)
def features_at_width(target: Target) -> frozenset[str]:
    """The target's features, without those whose registers are not as wide as its kernels' vectors."""
    width = target.vector_bytes
    return frozenset(each for each in target.features if _VECTOR_BYTES.get(each, width) == width)
