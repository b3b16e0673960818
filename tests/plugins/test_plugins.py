import pytest

from anygemm import conformance


def failure(command, plug_in, name, backend, **environment):
    status, facts = command(f"conformance --backend {name}", **plug_in(**{name: f"faulty:{backend}"}), **environment)
    stages = list(conformance.STAGES)
    assert (status, facts["ok"]) == (1, False)
    assert [each["stage"] for each in facts["passed"]] == stages[: stages.index(facts["failed"]["stage"])]
    return facts["failed"]


def test_a_barrier_that_does_nothing(command, plug_in):
    assert failure(command, plug_in, "no_barrier", "NoBarrier", ANYGEMM_HOST_WORK_ITEMS="64")["stage"] == "barrier"


def test_a_wrong_atom(command, plug_in):
    failed = failure(command, plug_in, "wrong_atom", "WrongAtom")
    assert (failed["stage"], failed["smallest_case"]) == ("atom", "3x6x1")
    assert (failed["rows_in_tile"], failed["cols_in_tile"]) == ([2], [5])


def test_an_overrun(command, plug_in):
    failed = failure(command, plug_in, "overrun", "Overrun")
    assert (failed["stage"], failed["smallest_case"]) == ("edges", "1x1x1")
    assert "outside the result were written" in failed["failure"]


def test_plug_ins_that_fail_to_load_harm_no_other(command, plug_in, python, cpu):
    environment = plug_in(
        absent="absent:Backend", outdated="faulty:Outdated", no_library="faulty:NoLibrary", odd="os:getcwd"
    )
    status, facts = command("devices", **environment)
    assert status == 0
    assert {"host", "sycl"} <= {each["backend"] for each in facts["devices"]}
    reasons = {"absent": "No module named", "outdated": "interface 0", "no_library": "ELF", "odd": "Backend subclass"}
    assert [name for name, text in reasons.items() if text not in facts["unavailable"][name]] == []
    script = (
        "import anygemm as ag; plan = ag.plan(ag.gemm, [[2.0]], [[3.0]]); print(plan.device, plan([[2.0]], [[4.0]]))"
    )
    assert python(script, **environment) == f"{cpu} [[8.]]\n"


@pytest.mark.parametrize("items", ["1", "64"])
def test_the_host_back_end_in_both_shapes(command, plug_in, items):
    stages = "--stage launch --stage barrier --stage atom"
    status, facts = command(f"conformance --backend host {stages}", **plug_in(), ANYGEMM_HOST_WORK_ITEMS=items)
    assert (status, len(facts["passed"])) == (0, 3)
