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
