"""Atoms on packed stages pass conformance in both shapes of `universal`, in every layout and with an odd K."""

import pytest

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("items", ["1", "64"])
@pytest.mark.parametrize(("atom", "types"), [("pairs", "bf16"), ("quads", "uint8 x int8")])
def test_packed_atom(command, plug_in, atom, types, items):
    """The bring-up guide's commands and the software forms take packed stages through the other operations."""
    environment = plug_in(pairs="anygemm_pairs.backend:PairsBackend", quads="quads:QuadsBackend")
    options = f"--backend {atom} --atom {atom} --quick --stage atom --stage types"
    status, facts = command(f"conformance {options}", **environment, ANYGEMM_HOST_WORK_ITEMS=items)
    assert (status, facts["failed"]) == (0, None)
    assert [each["stage"] for each in facts["tested"] if each["check"] == f"{atom} in {types}"] == ["atom", "types"]


@pytest.mark.parametrize(("items", "other_shape"), [("1", "scalar"), ("64", "vector")])
def test_the_example_atom_in_both_shapes(python, command, plug_in, items, other_shape):
    environment = plug_in(pairs="anygemm_pairs.backend:PairsBackend") | {"ANYGEMM_HOST_WORK_ITEMS": items}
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
