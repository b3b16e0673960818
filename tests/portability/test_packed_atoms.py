"""Atoms on packed stages pass conformance in both shapes of `universal`, in every layout and with an odd K."""

import pytest

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def environment(plug_in):
    return plug_in(pairs="anygemm_pairs.backend:PairsBackend", quads="quads:QuadsBackend")


@pytest.mark.parametrize(("atom", "types"), [("pairs", "bf16"), ("quads", "uint8 x int8")])
def test_in_the_shape_for_cpus(command, environment, atom, types):
    """The bring-up guide's commands and the software forms take packed stages through the other operations."""
    options = f"--backend {atom} --atom {atom} --quick --stage atom --stage types"
    status, facts = command(f"conformance {options}", **environment)
    assert (status, facts["failed"]) == (0, None)
    assert [each["stage"] for each in facts["tested"] if each["check"] == f"{atom} in {types}"] == ["atom", "types"]


@pytest.mark.parametrize(("atom", "types"), [("pairs", "bf16"), ("quads", "uint8 x int8")])
def test_in_the_shape_for_gpus(python, environment, atom, types):
    """Each work-item is a thread, and every slab ends in a barrier, so the products are smaller than conformance's."""
    script = f"""
from dataclasses import replace
import anygemm as ag
from anygemm import conformance
from anygemm.conformance import atoms
from anygemm.conformance.guarded import EACH_ORDER

(subject,) = conformance.subjects(ag.devices("{atom}")[0])
trial = next(atoms.trials(subject))
atoms.one_tile(subject, trial)
for layouts in EACH_ORDER:
    for k, exact in ((1, True), (131, True), (131, False)):
        replace(trial.one_tile(subject), m=67, n=41, k=k, exact=exact, layouts=layouts).check(subject)
print(trial)
"""
    assert python(script, **environment, ANYGEMM_HOST_WORK_ITEMS="64") == f"{atom} in {types}\n"


@pytest.mark.parametrize(("items", "other_shape"), [("1", "scalar"), ("64", "vector")])
def test_the_example_atom_in_both_shapes(python, command, environment, items, other_shape):
    environment |= {"ANYGEMM_HOST_WORK_ITEMS": items}
    script = """
import anygemm as ag
from anygemm import conformance
from anygemm.conformance.case import Case
from anygemm.conformance.guarded import COLUMNS, ROWS

(subject,) = conformance.subjects(ag.devices("pairs")[0])
for layouts in ((ROWS, COLUMNS, ROWS), (COLUMNS, ROWS, ROWS)):
    for k in (1, 401):
        Case(37, 41, k, layouts=layouts).check(subject)
print(subject.dtype, subject.config().atom)
"""
    assert python(script, **environment) == "bf16 pairs\n"

    status, facts = command("conformance --backend host --stage launch --stage barrier", **environment)
    assert (status, len(facts["passed"])) == (0, 2)
    assert [each["subject"] for each in facts["skipped"]] == [f"host:0-universal-{other_shape}"]
