import re
from pathlib import Path

from anygemm import conformance, plugin

ROOT = Path(__file__).parent.parent.parent


def failure(command, plug_in, backend, options="", name="faulty", **environment):
    environment |= plug_in(**{name: f"faulty:{backend}"})
    status, facts = command(f"conformance --backend {name} {options}", **environment)
    assert (status, facts["ok"]) == (1, False)
    return facts["failed"] | {"before": [each["stage"] for each in facts["passed"]]}


def test_a_barrier_that_does_nothing(command, plug_in):
    failed = failure(command, plug_in, "NoBarrier", name="no_barrier", ANYGEMM_HOST_WORK_ITEMS="64")
    assert (failed["before"], failed["stage"]) == (["launch"], "barrier")


def test_a_wrong_atom(command, plug_in):
    failed = failure(command, plug_in, "WrongAtom")
    assert [*failed["before"], failed["stage"]] == list(conformance.STAGES)[:4]
    assert (failed["stage"], failed["smallest_case"]) == ("atom", "3x6x1")
    assert (failed["rows_in_tile"], failed["cols_in_tile"]) == ([2], [5])


def test_an_override_that_is_wrong_only_in_bf16(command, plug_in):
    failed = failure(command, plug_in, "WrongInBf16", "--stage atom --quick")
    assert (failed["stage"], failed["passed"]) == ("atom", ["vector in f32"])
    assert failed["failure"].startswith("vector in bf16: ")


def test_a_wrong_record_of_a_bf16_atom(command, plug_in):
    failed = failure(command, plug_in, "WrongRecord", "--stage atom --quick")
    assert failed["stage"] == "atom"
    assert failed["failure"].startswith("half in bf16: ")
    assert failed["smallest_case"].startswith("1x1x2")


def test_an_overrun(command, plug_in):
    failed = failure(command, plug_in, "Overrun", "--stage edges")
    assert (failed["stage"], failed["smallest_case"]) == ("edges", "1x1x1")
    assert "outside the result were written" in failed["failure"]


def test_a_part_that_breaks_its_contract_gets_a_short_message(command, plug_in):
    message = failure(command, plug_in, "WithoutDrain", "--stage atom")["failure"]
    assert "the atom breaks contract::Atom" in message
    assert "atom.drain(tile, sink)" in message
    assert len(message) < 300


def test_plug_ins_that_fail_to_load_harm_no_other(command, plug_in, python, cpu):
    environment = plug_in(
        absent="absent:Backend", outdated="faulty:Outdated", no_library="faulty:NoLibrary", odd="os:getcwd"
    )
    status, facts = command("devices", **environment)
    assert status == 0
    assert {"host", cpu.backend} <= {each["backend"] for each in facts["devices"]}
    reasons = {"absent": "No module named", "outdated": "interface 0", "no_library": "ELF", "odd": "Backend subclass"}
    assert [name for name, text in reasons.items() if text not in facts["unavailable"][name]] == []
    script = (
        "import anygemm as ag; plan = ag.plan(ag.gemm, [[2.0]], [[3.0]]); print(plan.device, plan([[2.0]], [[4.0]]))"
    )
    assert python(script, **environment) == f"{cpu} [[8.]]\n"


def test_the_guide_shows_the_code_that_is_tested():
    guide, package = (ROOT / "docs/bring-up.md").read_text(), ROOT / "examples/custom_atom/anygemm_pairs"
    header = (package / "include/anygemm/pairs/atom.hpp").read_text()
    _, after_docstring = (package / "mainloops.py").read_text().split("\n\n", 1)
    assert f"```cpp\n{header}```" in guide
    assert f"```python\n{after_docstring}```" in guide
    (entry_point,) = re.findall(r"```toml\n(.*?)```", guide, re.S)
    assert entry_point in (package.parent / "pyproject.toml").read_text()

    (table,) = re.findall(r"\| In `anygemm.plugin` .*?\n(.*?)\n\n", guide, re.S)
    assert set(re.findall(r"`(\w+)`", table)) - set(plugin.__all__) == {"universal", "__all__"}


def test_an_atom_that_fails_its_proof_is_named_and_passed_over(python, plug_in, tmp_path):
    script = """
import warnings, ml_dtypes, numpy as np, anygemm as ag
from anygemm.planning import proofs

run, runs = proofs._Proof._run, []
proofs._Proof._run = lambda proof: runs.append(1) or run(proof)
a, b = np.ones((2, 200, 200), ml_dtypes.bfloat16)
early = ag.Plan(ag.gemm, (a, b), {"backend": "faulty"}, None)
assert early.config.atom == "half"
with warnings.catch_warnings(record=True) as caught:
    assert (ag.gemm(a, b, backend="faulty") == 200).all() and (early(a, b) == 200).all()
assert [(each.category, "half atom gave a wrong" in str(each.message)) for each in caught] == [(ag.AtomWarning, True)]
assert ag.Plan(ag.gemm, (a, b), {"backend": "faulty"}, None).config.atom == "vector"
print(len(runs))
"""
    environment = plug_in(faulty="faulty:Unproven") | {"ANYGEMM_CACHE_DIR": str(tmp_path / "cache")}
    assert [python(script, **environment) for _ in range(2)] == ["1\n", "0\n"]
