"""The record of an atom that multiplies pairs of bf16, and the `universal` mainloop with that atom added."""

from dataclasses import replace

from anygemm.plugin import Atom, UniversalCpu, UniversalGpu

PAIRS = Atom(
    "pairs",
    "universal::VectorAtom<Config, DotPairs>",
    header="pairs/atom.hpp",
    types=[("bf16", "bf16", "f32")],
    packing=2,
    shape=(1, 1, 2),
)


class PairsCpu(UniversalCpu):
    atoms = (PAIRS, *UniversalCpu.plain_atoms)


class PairsGpu(UniversalGpu):
    atoms = (replace(PAIRS, cpp_type="universal::ScalarAtom<Config, DotPairs>"), *UniversalGpu.plain_atoms)
