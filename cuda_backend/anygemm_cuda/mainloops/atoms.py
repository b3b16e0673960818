"""The records of NVIDIA's matrix instructions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from anygemm.plugin import TF32_ERROR, Atom, LaneLayout, Problem, mma_layouts

from .quantized import ExpandingAtom, ScalingAtom

SUMS = mma_layouts(16, 8, 1)["sums"]
"""A warp's 16 x 8 accumulators; see `cuda/fragments.hpp`."""

_SIXTEEN_BITS = [("f16", "f16", "f32"), ("bf16", "bf16", "f32")]
_INTEGERS = [(a, b, "int32") for a in ("int8", "uint8") for b in ("int8", "uint8")]
_FP8 = [(a, b, "f32") for a in ("e4m3fn", "e5m2") for b in ("e4m3fn", "e5m2")]
_F32, _F64 = [("f32", "f32", "f32")], [("f64", "f64", "f64")]

_TF32X3_ERROR = 2.0**-19
"""The product of the two small parts, each under 2^-10 of its number, is left out."""
_FP8_ERROR = 2.0**-10
"""Within a slab, the matrix units keep about 14 bits of the sum."""


def _mma(name: str, cpp_type: str, types: Sequence[Any], packing: int, rate: float, **more: Any) -> Atom:
    """An `mma.sync` of 16 x 8 words by 8 x 8, where a word is `packing` elements; see `sm80/mma.hpp`."""
    layouts = mma_layouts(16, 8 * packing, packing)
    instruction: dict[str, Any] = {"shape": (16, 8, 8 * packing), "lanes": 32, "layouts": layouts, "packing": packing}
    return Atom(name, cpp_type, header="sm80/mma.hpp", types=types, features=("mma",), rate=rate, **instruction, **more)


@cache
def mma_atoms(capability: int) -> tuple[Atom, ...]:
    """The atoms of `sm80`. The first that takes a problem is the fastest for it."""
    bytes_a_cycle = 2048 if capability in (80, 90, 100, 103) else 1024  # data-centre GPUs have twice the units
    f64_rate = {80: 64, 90: 100, 100: 64}.get(capability, 2)
    split: dict[str, Any] = {"precisions": ("tf32", "tf32x3"), "error": _TF32X3_ERROR}
    return (
        _mma("mma", "sm80::Mma", _SIXTEEN_BITS, 2, bytes_a_cycle / 2),
        _mma("mma", "sm80::Mma", _INTEGERS, 4, bytes_a_cycle),
        _mma("mma", "sm80::Mma", _F64, 1, f64_rate),
        _mma("mma", "sm80::Mma", _F32, 1, bytes_a_cycle / 4, precisions=("tf32",), error=TF32_ERROR),
        _mma("tf32x3", "sm80::SplitTf32Mma", _F32, 1, bytes_a_cycle / 4 / 3.5, **split),
    )


def _wgmma(template: str, types: Sequence[Any], size: int, partial: str = "", **more: Any) -> Atom:
    """A `wgmma` reads both operands from their stages. Its four warps each hold 16 rows of the sums.

    An atom that takes codes names the type of its `partial` sums.
    """
    sums = LaneLayout((*SUMS.lane_steps, (16, 0), (32, 0)), SUMS.element_steps)
    instruction: dict[str, Any] = {"shape": (64, 8, 32 // size), "lanes": 128, "layouts": {"sums": sums}}
    instruction |= {"types": types, "features": ("wgmma",), "rate": 4096 / size, **more}
    if partial:
        cpp_type = f"sm90::{template}<Config, Wgmma, {partial}>"
        return ScalingAtom("wgmma", cpp_type, header="sm90/quantized.hpp", takes_codes=True, **instruction)
    return Atom("wgmma", f"sm90::{template}<Config, Wgmma>", header="sm90/wgmma.hpp", **instruction)


_PROMOTING = _wgmma("PromotingAtom", _FP8, 1, error=_FP8_ERROR)
WGMMA_ATOMS = (
    # These come first, as the 16-bit atom would also take their operands, by converting them.
    _PROMOTING,
    _wgmma("ScalingAtom", _FP8, 1, partial="f32", error=_FP8_ERROR),
    _wgmma("ScalingAtom", [("int8", "int8", "f32")], 1, partial="i32"),
    _wgmma("WgmmaAtom", _SIXTEEN_BITS, 2),
    _wgmma("WgmmaAtom", _INTEGERS, 1),
    _wgmma("WgmmaAtom", _F32, 4, precisions=("tf32",), error=TF32_ERROR),
)


WARP_MMA = ExpandingAtom(
    "warp_mma",
    "sm90::WarpAtom<Config>",
    header="sm90/quantized.hpp",
    types=_SIXTEEN_BITS,
    features=("wgmma",),
    rate=1024,
    takes_codes=True,
)
"""The atom of `sm90` for a few rows against quantised weights."""

SPLIT_TF32 = replace(
    _wgmma("SplitAtom", _F32, 4, precisions=("tf32", "tf32x3"), error=_TF32X3_ERROR, rate=1024 / 3),
    name="tf32x3",
    header="sm90/split.hpp",
)


def _wide(types: Sequence[str], rate: float) -> Atom:
    instruction: dict[str, Any] = {"shape": (16, 8, 8), "lanes": 32, "layouts": {"sums": SUMS}, "features": ("wgmma",)}
    triples = [(each, each, each) for each in types]
    return Atom("f64_mma", "sm90::WideAtom<Config>", header="sm90/wide.hpp", types=triples, rate=rate, **instruction)


WIDE_ATOMS = _wide(("f32", "f64"), 128), _wide(("complex64", "complex128"), 32)


def sum_bytes(atom: Atom, problem: Problem) -> int:
    """The size of one running sum in the registers of an atom of `sm90`."""
    if atom not in WIDE_ATOMS:
        return 4
    return 16 if problem.accumulator.kind == "complex" else 8


def rounds_to_tf32(atom: Atom) -> bool:
    return atom.error == TF32_ERROR and "ieee" not in atom.precisions


def promotes(atom: Atom) -> bool:
    """Whether it stops after each slab, to add that slab's sums to a second set of accumulators."""
    return atom in (_PROMOTING, SPLIT_TF32) or atom.takes_codes
