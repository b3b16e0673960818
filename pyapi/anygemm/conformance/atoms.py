"""The checks of every atom in every type that it takes. They find both in the mainloop's records."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from anygemm import Config, conv
from anygemm.plugin import Atom, DType, dtypes
from anygemm_builder.mainloops.stencil.mainloop import Stencil
from anygemm_builder.model.dtypes import BF16, C64, E4M3, E5M2, F16, F32, F64, I8, U8, product_type, widened

from .case import Case
from .convolution import correlate
from .guarded import COLUMNS, EACH_ORDER, ROWS
from .subject import Skipped, Subject, large_product, pinned, sample

STENCIL_ATOMS = {each.name: each for each in Stencil({}).records}
_EACH_KIND = [(each, each) for each in (F32, BF16, F16, E4M3, I8, U8, F64, C64)] + [(I8, BF16)]
_PAIRS = [*_EACH_KIND, *((each, each) for each in dtypes.ALL), (U8, I8), (E5M2, E4M3), (F16, F32)]


@dataclass(frozen=True)
class Trial:
    """One atom, with one pair of operand types."""

    atom: Atom
    types: tuple[DType, DType]
    precision: str

    @property
    def is_essential(self) -> bool:
        """Whether a quick run has it: that has all the types that a record lists, or else one of each kind."""
        return self.atom.types is not None or self.types in _EACH_KIND

    @property
    def out_type(self) -> DType:
        """A narrow float would hide small errors, so such results are kept as they were summed."""
        usual = product_type(*self.types)
        return widened(usual) if usual.is_inexact else usual

    def config(self, subject: Subject) -> Config:
        """Pins a kernel that has this atom, or raises `Skipped`. Some atoms need B to be stored along K."""
        for b_along_k in (False, True):
            problem = large_product(*self.types, self.precision, b_along_k)
            if self.atom.types and subject.mainloop.atom_named(self.atom.name, problem) is not self.atom:
                raise Skipped(f"such a product, summed in {problem.accumulator}, never gets this record")
            if isinstance(found := pinned(subject.device, subject.mainloop, self.atom.name, problem), Config):
                return found
        raise Skipped(found)

    def one_tile(self, subject: Subject) -> Case:
        config: Any = self.config(subject)
        (rows, cols, slab), layouts = config.tile, (ROWS, COLUMNS, ROWS)
        case = Case(rows, cols, min(slab, 512), self.types, self.out_type, layouts)
        return replace(case, precision=self.precision, config=config)

    def __str__(self) -> str:
        types = " x ".join(dict.fromkeys(map(str, self.types)))
        return f"{self.atom.name} in {types}" + ("" if self.precision == "ieee" else f" as {self.precision}")


def trials(subject: Subject) -> Iterator[Trial]:
    """An atom that lists no types is tried in all, since a plug-in may give it other C++ for any one of them."""
    for name in subject.atoms:
        records = [each for each in subject.mainloop.records if each.name == name]
        for atom in records or [STENCIL_ATOMS.get(name, Atom(name, ""))]:
            if atom.takes_codes:  # the stage "quantized" has its checks
                continue
            if atom.types is None:
                pairs = _PAIRS
            else:  # those that it lists, and those that are converted for it
                pairs = [(each.a, each.b) for each in atom.types]
                pairs += [x for x in _PAIRS if subject.mainloop.atom_named(name, large_product(*x)) is atom]
            yield from (Trial(atom, pair, atom.precisions[0]) for pair in dict.fromkeys(pairs))
            if atom.types is None and name not in STENCIL_ATOMS:
                yield from (Trial(atom, (F32, F32), precision) for precision in atom.precisions[1:])


def one_tile(subject: Subject, trial: Trial) -> None:
    """Multiplies one slab of one tile, which takes the atom and as little else as possible."""
    if trial.atom in STENCIL_ATOMS.values():
        return _depthwise(subject, trial, (4, 16))
    for exact in (True, False):
        replace(trial.one_tile(subject), exact=exact).check(subject)


def partial_tiles(subject: Subject, trial: Trial) -> None:
    """Runs the kernel of `one_tile` on odd extents, which end inside a tile, a slab and a packed word."""
    if trial.atom in STENCIL_ATOMS.values():
        return _depthwise(subject, trial, (13, 37))
    cases = [replace(trial.one_tile(subject), m=133, n=141)]
    # Layout and type are independent only where `universal` widens its operands. Other atoms get every layout.
    if subject.mainloop.name != "universal" or trial.atom.types is not None:
        cases += [replace(cases[0], layouts=each, out_type=None) for each in EACH_ORDER if each != cases[0].layouts]
    if trial.atom.dot_type:
        in_place = Config(mainloop=subject.mainloop.name, atom=trial.atom.name, loaders=("in_place", "in_place"))
        cases.append(replace(cases[0], m=5, config=replace(in_place, block=(3, 3), split_k=1, swap=False)))
    config: Any = cases[0].config
    past_a_slab = max(771, min(config.tile[2], 2048) + 3)
    for case, (k, exact) in product(cases, [(301, True), (301, False), (past_a_slab, True), (2, True)]):
        replace(case, k=k, exact=exact).check(subject)


def _depthwise(subject: Subject, trial: Trial, image: tuple[int, int]) -> None:
    """Filters each channel by itself, which every atom of `stencil` can do."""
    (x_type, w_type), generator = trial.types, np.random.default_rng(0)
    if large_product(x_type, w_type).needs_f64 and not subject.device.target.f64:
        raise Skipped(f"{subject.device.target.name} has no f64")
    x, w = sample(generator, (2, *image, 16), x_type), sample(generator, (16, 2, 2, 1), w_type)
    expected = correlate(x, w, [1, 1], [(0, 0), (0, 0)], [1, 1], groups=16)
    operands, out = (subject.put(x, x_type), subject.put(w, w_type)), subject.room(expected.shape, trial.out_type)
    config = Config(mainloop=Stencil.name, atom=trial.atom.name)
    subject.expect(f"a depthwise filter on {x.shape}", expected, *operands, out, conv, groups=16, config=config)
