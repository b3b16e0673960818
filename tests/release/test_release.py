"""What earlier releases promised still holds. Each folder here was written by `tools/pin_release.py`."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag

ROOT = Path(__file__).parent.parent.parent
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/public_names.json"))
PLANS = [path for release in RELEASES for path in sorted(release.glob("plans/*.pickle"))]
PINNING = runpy.run_path(str(ROOT / "tools/pin_release.py"))

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def takes_the_same_calls(old, new):
    """The old parameters keep their defaults and positions, and any new one may be left out."""
    positional = [each for each in old if "POSITIONAL" in each]
    added = [each for each in new if each not in old]
    optional = all(" = " in each or "VAR_" in each for each in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


@each_release
def test_public_names_and_parameters(release):
    pytest.importorskip("torch")
    pytest.importorskip("dask")
    old, new = json.loads((release / "public_names.json").read_text()), PINNING["public_names"]()
    assert sorted(old.keys() - new.keys()) == []
    changed = {
        name: (old[name], new[name]) for name in old if not takes_the_same_calls(old[name] or [], new[name] or [])
    }
    assert changed == {}


@each_release
def test_a_config_a_spec_and_a_target(release):
    text = (release / "config.json").read_text()
    config, spec, target = pickle.loads((release / "values.pickle").read_bytes())
    assert config == ag.Config.from_json(text)
    assert hash(config) == hash(ag.Config.from_json(text))
    assert json.loads(config.to_json()) == json.loads(text)
    assert (spec, target) == (ag.TensorSpec((4096, 4096), "bf16"), ag.Target("acme", f64=False))
    assert ag.Plan(ag.gemm, (spec, spec), {"config": config}, "sm90").config == config


@pytest.mark.parametrize("path", PLANS, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_pickled_plan(cpu, path):
    stored = pickle.loads(path.read_bytes())
    for plan in (stored["plan"], pickle.loads(pickle.dumps(stored["plan"]))):
        operands, arrays = pickle.loads(stored["call"])
        np.testing.assert_equal(plan(*operands, **arrays), stored["result"])
    assert stored["for_hopper"].config == ag.Config.from_json(stored["hopper_config"])


def test_a_pickle_may_be_the_first_thing_to_import_anygemm(cpu, python):
    files = [str(path) for release in RELEASES for path in (release / "values.pickle", release / "plans/conv.pickle")]
    for file in files:
        assert python(f"import pickle; print(len(pickle.load(open({file!r}, 'rb'))) > 1)") == "True\n"


@each_release
@pytest.mark.parametrize("call", PINNING["calls"]())
def test_a_tuning_store(release, call, tuning_file):
    shutil.copy(release / "tuning.json", tuning_file)
    operation, operands, arrays, options = PINNING["calls"]()[call]
    plan = ag.Plan(operation, operands, arrays | options, "avx2")
    assert (plan.explain().facts["tuned"], plan.config.tile) == (True, (24, 48, 32))
