"""The records of the GPUs' matrix instructions. Each is named after the last of the features that it needs.

Rates are the vendors' published ones. A compute unit is a multiprocessor, a CDNA compute unit, an RDNA work-group
processor or an Xe core.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from anygemm_builder.model.dtypes import BF16, F16, F32, F64, I8, I32, U8, DType
from anygemm_builder.problem.fields import instance

from .atoms import Atom, LaneLayout, Step, doubling

SOFTWARE = "software_"
"""What the name of an atom's software form starts with."""
TF32_ERROR = 2.0**-10
"""Each operand is rounded to 11 bits."""

_HALVES = [(F16, F16), (BF16, BF16)]
_BYTES = list(product((I8, U8), (I8, U8)))


class _Forms(NamedTuple):
    hardware: Atom
    software: Atom


def _down(first: int, end: int) -> tuple[Step, ...]:
    """The steps that count rows in multiples of `first`, up to `end`."""
    return tuple((step, 0) for step in doubling(first, end))


def _along(first: int, end: int) -> tuple[Step, ...]:
    """The steps that count columns in multiples of `first`, up to `end`. In A and B, columns are values of k."""
    return tuple((0, step) for step in doubling(first, end))


def _forms(
    features: tuple[str, ...],
    pair: tuple[DType, DType],
    shape: tuple[int, int, int],
    layouts: dict[str, LaneLayout],
    instruction: str,
    manual: str,
    signed_only: bool = False,
    **more: Any,
) -> _Forms:
    """The record of an instruction, and that of its software form.

    `instruction` names a C++ template in `atoms/<vendor>.hpp`, and `manual` a type in `atoms/software.hpp`.
    """
    a, b = pair

    def cpp_type(template: str, *arguments: str) -> str:
        issued = instance(template, *arguments, *(["i8", "i8"] if signed_only else [a.cpp, b.cpp]))
        if signed_only:
            issued = instance("universal::AnySignedness", issued, a is U8, b is U8)
        return instance("universal::MatrixAtom", "Config", "Arrangement", issued)

    hardware = Atom(
        features[-1],
        cpp_type(instruction),
        header=f"atoms/{instruction.partition('::')[0]}.hpp",
        types=[(a, b, I32 if a.is_integer else F64 if a is F64 else F32)],
        shape=shape,
        lanes=2 ** len(layouts["sums"].lane_steps),
        layouts=layouts,
        features=features,
        proves_itself=True,
        **more,
    )
    software = replace(
        hardware,
        name=SOFTWARE + hardware.name,
        cpp_type=cpp_type("software::Instruction", "Config", f"software::{manual}"),
        header="atoms/software.hpp",
        features=(),
        proves_itself=False,
    )
    return _Forms(hardware, software)


def mma_layouts(m: int, k: int, packing: int) -> dict[str, LaneLayout]:
    """A, B and the sums of an `mma.sync` of m x 8 x k, from SM75 on. A register holds `packing` elements."""
    lanes = _along(packing, 4 * packing) + _down(1, 8)
    in_a_register, later_k = _along(1, packing), _along(4 * packing, k)
    return {
        "a": LaneLayout(lanes, in_a_register + _down(8, m) + later_k),
        "b": LaneLayout(lanes, in_a_register + later_k),
        "sums": LaneLayout(_along(2, 8) + _down(1, 8), _along(1, 2) + _down(8, m)),
    }


def _mma(feature: str, instruction: str, pair: tuple[DType, DType], m: int, words: int, **more: Any) -> _Forms:
    packing = max(1, 4 // pair[0].size)
    k = words * packing
    return _forms(
        (feature,), pair, (m, 8, k), mma_layouts(m, k, packing), instruction, f"Mma<{m}, {k}, {packing}>", **more
    )


def _nvidia() -> Iterator[_Forms]:
    """NVIDIA's instructions. The rates are an A100's, a T4's and a V100's."""
    for pair in (*_HALVES, *_BYTES):
        yield _mma("mma", "nvidia::Mma", pair, m=16, words=8, rate=2048 / pair[0].size)
    yield _mma("mma", "nvidia::Mma", (F64, F64), m=16, words=8, rate=64)
    yield _mma("mma", "nvidia::Mma", (F32, F32), m=16, words=8, rate=512, precisions=("tf32",), error=TF32_ERROR)

    yield _mma("mma_sm75", "nvidia::TuringMma", (F16, F16), m=16, words=4, rate=512)
    for pair in _BYTES:
        yield _mma("mma_sm75", "nvidia::TuringMma", pair, m=8, words=4, rate=1024)

    # Bits 2 and 3 of a lane's number choose one of four 8 x 8 products. Here they are the quarters of 16 x 16.
    volta = {
        "a": LaneLayout(((1, 0), (2, 0), (8, 0), (0, 0), (4, 0)), _along(1, 4)),
        "b": LaneLayout(((1, 0), (2, 0), (0, 0), (8, 0), (4, 0)), _along(1, 4)),
        "sums": LaneLayout(((1, 0), (0, 2), (8, 0), (0, 8), (4, 0)), ((0, 1), (2, 0), (0, 4))),
    }
    yield _forms(("mma_sm70",), (F16, F16), (16, 16, 4), volta, "nvidia::VoltaMma", "VoltaMma", rate=512)


def _mfma(features: tuple[str, ...], pair: tuple[DType, DType], k: int, rate: int) -> _Forms:
    doubles = pair[0] is F64
    operand = LaneLayout(_down(1, 16) + _along(k // 4, k), _along(1, k // 4))
    by_lane, by_element = (_down(1, 4), _down(4, 16)) if doubles else (_down(4, 16), _down(1, 4))
    layouts = {"a": operand, "b": operand, "sums": LaneLayout(_along(1, 16) + by_lane, by_element)}
    manual = instance("Mfma", k, doubles)
    if U8 not in pair:
        return _forms(features, pair, (16, 16, k), layouts, "amd::Mfma", manual, rate=rate)
    # The corrections for unsigned operands take more instructions, and registers for their sums.
    limits: dict[str, Any] = {"rate": rate / 2, "blocks": [(32, 64), (32, 32), (16, 32), (16, 16)]}
    return _forms(features, pair, (16, 16, k), layouts, "amd::Mfma", manual, signed_only=True, **limits)


def _amd() -> Iterator[_Forms]:
    """AMD's instructions. The rates are gfx90a's for MFMA (gfx942's for its own), then gfx1100's and gfx1201's."""
    for pair in _HALVES:
        yield _mfma(("mfma",), pair, k=16, rate=512)
    for dtype in (F32, F64):
        yield _mfma(("mfma",), (dtype, dtype), k=4, rate=128)
    for pair in _BYTES:
        yield _mfma(("mfma", "mfma_i8_k16"), pair, k=16, rate=512)
        yield _mfma(("mfma", "mfma_i8_k32"), pair, k=32, rate=2048)

    for pair in (*_HALVES, *_BYTES):
        operand = LaneLayout((*_down(1, 16), (0, 0)), _along(1, 16))
        layouts = {"a": operand, "b": operand, "sums": LaneLayout((*_along(1, 16), (1, 0)), _down(2, 16))}
        yield _forms(("wmma", "wmma_gfx11"), pair, (16, 16, 16), layouts, "amd::Wmma", "Gfx11Wmma", rate=512)

        run = 8 // pair[0].size
        operand = LaneLayout((*_down(1, 16), (0, run)), _along(1, run) + _along(2 * run, 16))
        layouts = {"a": operand, "b": operand, "sums": LaneLayout((*_along(1, 16), (8, 0)), _down(1, 8))}
        manual, rate = f"Gfx12Wmma<{run}>", 2048 / pair[0].size
        yield _forms(("wmma", "wmma_gfx12"), pair, (16, 16, 16), layouts, "amd::Wmma", manual, rate=rate)


def _intel() -> Iterator[_Forms]:
    """Intel's instructions. The rates are Xe-HPG's and Xe-HPC's."""
    for lanes, pair in product((8, 16), (*_HALVES, *_BYTES)):
        k = 32 // pair[0].size
        layouts = {
            "a": LaneLayout(_along(k // lanes, k), _along(1, k // lanes) + _down(1, 8)),
            "b": LaneLayout(_down(1, lanes), _along(1, k)),
            "sums": LaneLayout(_along(1, lanes), _down(1, 8)),
        }
        manual, rate = f"Dpas<{lanes}, {k}>", 256 * lanes / pair[0].size
        yield _forms(("dpas", f"dpas{lanes}"), pair, (8, lanes, k), layouts, "intel::Dpas", manual, rate=rate)


FORMS = (*_nvidia(), *_amd(), *_intel())


def matrix_atoms(features: Collection[str]) -> tuple[Atom, ...]:
    """The records that need only these features. Of two that take the same types, the newer comes first."""
    return tuple(each.hardware for each in FORMS if set(each.hardware.features) <= set(features))


def instruction_of(atom: Atom) -> str:
    """The C++ type that issues the instruction of one of these records."""
    return atom.cpp_type.removeprefix("universal::MatrixAtom<Config, Arrangement, ").removesuffix(">")
