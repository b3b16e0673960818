"""Atoms on packed stages pass conformance in both shapes of `universal`, in every layout and with an odd K."""

import pytest

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize(
    ("atom", "types", "items", "stages"),
    [
        ("pairs", "bf16", "1", "atom types"),  # the bring-up guide's commands run its other stages
        ("pairs", "bf16", "64", "atom types convolution"),
        ("quads", "uint8 x int8", "1", "atom types"),
        ("quads", "uint8 x int8", "64", "atom types"),
    ],
)
def test_packed_atom(command, plug_in, atom, types, items, stages):
    environment = plug_in(pairs="anygemm_pairs.backend:PairsBackend", quads="quads:QuadsBackend")
    options = f"--backend {atom} --atom {atom} --quick" + "".join(f" --stage {stage}" for stage in stages.split())
    status, facts = command(f"conformance {options}", **environment, ANYGEMM_HOST_WORK_ITEMS=items)
    assert (status, facts["failed"]) == (0, None)
    assert [each["stage"] for each in facts["passed"]] == stages.split()
    assert [each["stage"] for each in facts["tested"] if each["check"] == f"{atom} in {types}"] == ["atom", "types"]
