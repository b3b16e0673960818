"""Every matrix instruction's record passes conformance on the CPU, with the instruction itself in software."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm import conformance
from anygemm.arrays.placement import default_device
from anygemm.conformance import atoms, convolution, grouped, quantized
from anygemm.conformance.accuracy import wide
from anygemm.conformance.guarded import COLUMNS, ROWS
from anygemm.conformance.subject import sample
from anygemm_builder.mainloops.gpu_atoms import FORMS

SUBJECTS = conformance.subjects(default_device(), in_software=True)
BY_ATOM = {atom: subject for subject in SUBJECTS for atom in subject.mainloop.records}


@pytest.mark.parametrize(
    "atom", [each.software for each in FORMS], ids=lambda x: f"{x.name}-{x.types[0].a}-{x.types[0].b}"
)
def test_record(atom):
    """Each operand is read along K. One record of each kind is also tried with both across it."""
    subject, (a, b, _) = BY_ATOM[atom], atom.types[0]
    trial = atoms.Trial(atom, (a, b), atom.precisions[0])
    atoms.one_tile(subject, trial)
    at_edges = replace(trial.one_tile(subject), m=133, n=141, k=301)
    replace(at_edges, exact=False).check(subject)
    if a is b and a.name not in ("bf16", "uint8"):
        replace(at_edges, layouts=(COLUMNS, ROWS, ROWS)).check(subject)


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.atom)
def test_each_layout_of_sums_reaches_the_sink_that_reduces_rows(subject):
    """Scores are exact and tie often, so the lowest index must win."""
    generator = np.random.default_rng(0)
    x, y = (sample(generator, (rows, 8), subject.dtype) for rows in (150, 700))
    found = ag.nearest(subject.put(x), subject.put(y), metric="inner_product", config=subject.config())
    np.testing.assert_array_equal(found.indices.numpy(), (wide(x) @ wide(y).T).argmax(1))


@pytest.mark.parametrize(
    "check",
    [grouped.stacked, convolution.implicit, quantized.formats, quantized.positions],
    ids=lambda check: check.__name__,
)
def test_operands_that_are_looked_up_or_expanded(check):
    (subject,) = (each for each in SUBJECTS if each.atom == "software_wmma_gfx11")
    check(subject)
