"""Atoms on packed stages pass conformance in both shapes of `universal`: every layout, odd K, every operation."""

import pytest

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("items", ["1", "64"])
@pytest.mark.parametrize(
    ("atom", "types", "stages"),
    [("pairs", "bf16", "atom types grouped nearest convolution"), ("quads", "uint8 x int8", "atom types")],
)
def test_packed_atom(command, plug_in, atom, types, stages, items):
    environment = plug_in(pairs="anygemm_pairs.backend:PairsBackend", quads="quads:QuadsBackend")
    options = f"--backend {atom} --atom {atom} --quick" + "".join(f" --stage {stage}" for stage in stages.split())
    status, facts = command(f"conformance {options}", **environment, ANYGEMM_HOST_WORK_ITEMS=items)
    assert (status, facts["failed"]) == (0, None)
    assert [each["stage"] for each in facts["passed"]] == stages.split()
    assert [each["stage"] for each in facts["tested"] if each["check"] == f"{atom} in {types}"] == ["atom", "types"]
