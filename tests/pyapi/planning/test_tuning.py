import json

import numpy as np
import pytest

import anygemm as ag
from anygemm.cli import main
from anygemm.planning import tuning, tuning_store

ONES = np.ones((8, 8), np.float32)

FORMAT_1 = {
    "format": 1,
    "devices": {
        "cuda: sm90, sm90, 132 units": {
            "gemm 1x512x256x1024, a bf16 rows/16, b bf16 rows/16, out bf16 rows/16, in bf16 rows/16, gelu, ieee": {
                "config": {"mainloop": "sm80", "tile": [64, 64, 64], "split_k": 2},
                "seconds": 1e-5,
            }
        }
    },
}


def stored_plan():
    specs = ag.TensorSpec((512, 1024), "bf16"), ag.TensorSpec((1024, 256), "bf16")
    return ag.Plan(ag.gemm, specs, {"bias": ag.TensorSpec(256, "bf16"), "epilogue": "gelu"}, "sm90")


def test_tuning_does_not_touch_the_callers_arrays(device):
    d = np.ones((8, 8), np.float32)
    plan = ag.plan(ag.gemm, ONES, ONES, c=d, out=d, device=device)
    assert plan.tune(2) == plan.config
    plan(ONES, ONES, c=d, out=d)
    assert (d == 9).all()


def test_the_winner_is_kept_and_used_by_later_calls(device, monkeypatch, tuning_file):
    tuning_file.write_text(json.dumps(FORMAT_1))
    seen = []

    def second_is_fastest(self, program, calls):
        seen.extend([] if program in seen else [program])
        return 1e-3 if seen.index(program) == 1 else 2e-3

    monkeypatch.setattr(tuning.Stopwatch, "seconds", second_is_fastest)
    plan = ag.plan(ag.gemm, ONES, ONES, device=device)
    runner_up = ag.CollectiveBuilder(device.target).candidates(plan.problem)[1].config
    assert plan.tune(2) == runner_up
    later = ag.plan(ag.gemm, ONES, ONES, device=device)
    assert later.config == runner_up
    assert "tuning store" in later.explain()
    assert (ag.gemm(ONES, ONES, device=device) == 8).all()
    assert json.loads(tuning_file.read_text())["devices"].items() > FORMAT_1["devices"].items()


def test_a_store_of_format_1_from_another_machine_is_used(tuning_file):
    assert stored_plan().config.mainloop == "sm90"
    tuning_file.write_text(json.dumps(FORMAT_1))
    assert (stored_plan().config.mainloop, stored_plan().config.split_k) == ("sm80", 2)


def test_a_stored_config_that_is_no_longer_valid_is_passed_over(tuning_file):
    tuning_file.write_text(json.dumps(FORMAT_1).replace("[64, 64, 64]", "[64, 64, 1]"))
    assert stored_plan().config.mainloop == "sm90"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", [{"config": {"waves": 2}}, {"config": {"extra": {"waves": 2}}}, {"config": 3}, []])
def test_an_entry_that_is_not_understood_is_passed_over_alone_and_kept(tuning_file, entry):
    (device, problems), *_ = FORMAT_1["devices"].items()
    (key,) = problems
    tuning_file.write_text(json.dumps({"format": 1, "devices": {device: {key: entry}}}))
    plan = stored_plan()
    assert plan.config.mainloop == "sm90"

    tuning_file.write_text(json.dumps({"format": 1, "devices": {device: problems | {"another problem": entry}}}))
    assert stored_plan().config.mainloop == "sm80"
    tuning_store.save(plan.target, plan.problem, None, plan.config, 1e-5)
    assert json.loads(tuning_file.read_text())["devices"][device]["another problem"] == entry


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "upgrade"), ('{"format": 1, "dev', "damaged"), ("[]", "damaged")]
)
def test_a_damaged_or_newer_store_is_reported_and_left(device, tuning_file, text, message):
    tuning_file.write_text(text)
    with pytest.warns(ag.TuningStoreWarning, match=message):
        plan = ag.plan(ag.gemm, ONES, ONES, device=device)
    with pytest.warns(ag.TuningStoreWarning, match="not saved"):
        plan.tune(1)
    assert (plan(ONES, ONES) == 8).all()
    assert tuning_file.read_text() == text


def test_the_command(capsys, tuning_file):
    assert main(["tune", "8", "--dtype", "f32", "--candidates", "2", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    (problems,) = json.loads(tuning_file.read_text())["devices"].values()
    assert [entry["config"] for entry in problems.values()] == list(facts["configs"].values())
