import json
import pickle
import random
import struct

import numpy as np
import pytest

import anygemm as ag
from anygemm_builder.model import dtypes
from anygemm_builder.problem import tiling

TARGETS = ["avx2", "avx512", "sm75", "sm86", "sm90", ag.Target(max_work_items=32, shared_bytes=8192)]


def planned(target, a, b, dtype="bf16", **keywords):
    specs = (each if isinstance(each, ag.TensorSpec) else ag.TensorSpec(each, dtype) for each in (a, b))
    return ag.Plan(ag.gemm, tuple(specs), keywords, target)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: getattr(target, "name", target))
def test_no_valid_problem_is_refused_and_a_chosen_config_is_accepted_back(target):
    generator = np.random.default_rng(0)
    for _ in range(40):
        dtype = dtypes.ALL[generator.integers(len(dtypes.ALL))]
        m, n, k = (int(2 ** generator.uniform(0, generator.choice([8, 14, 33]))) for _ in range(3))
        strides = [(generator.choice([-1, 0, 1, 1, 2, 1027, 2**31], 2) * dtype.size).tolist() for _ in range(2)]
        n = min(n, 2**50 // m)
        a, b = (
            ag.TensorSpec((m, k), dtype, byte_strides=strides[0]),
            ag.TensorSpec((k, n), dtype, byte_strides=strides[1]),
        )
        plan = planned(target, a, b)
        assert plan.explain().facts["workspace_bytes"] <= plan.target.workspace_bytes
        assert planned(target, a, b, config=plan.config).source == plan.source


def test_candidates_are_scored_or_say_why_not():
    plan = planned("sm90", (512, 512), (512, 512), "f32")
    candidates = ag.CollectiveBuilder("sm90").candidates(plan.problem)
    scores = [each.score for each in candidates if each.score is not None]
    assert scores == sorted(scores)
    assert candidates[0].config == plan.config
    assert {each.config.mainloop for each in candidates if "tf32" in (each.refusal or "")} == {"sm80", "sm90"}


def test_the_choice_depends_on_size():
    small, large, deep = (planned("sm90", (m, k), (k, m)).config for m, k in ((256, 256), (8192, 8192), (128, 2**17)))
    assert small.tile[0] * small.tile[1] < large.tile[0] * large.tile[1]
    assert large.split_k == 1 < deep.split_k


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (4096, 4096, 4096), (100, 20000, 512), (64, 64, 2**20)])
def test_work_is_shared_between_64_cores(shape):
    (m, n, k), target = (
        shape,
        ag.Target("server", kind="cpu", compute_units=64, vector_bytes=64, bandwidth=3e11, clock_hz=3e9),
    )
    groups = planned(target, (m, k), (k, n), "f32").explain().facts["launches"][0]["groups"]
    assert groups / (-(-groups // 64) * 64) >= 0.85


def test_a_partial_config_is_completed():
    config = planned(
        "sm90", (4096, 4096), (4096, 4096), config=ag.Config(mainloop="sm80", tile=(128, 128, 32), stages=3, split_k=2)
    ).config
    assert (config.mainloop, config.tile, config.stages, config.split_k) == ("sm80", (128, 128, 32), 3, 2)
    assert [name for name, value in vars(config).items() if value is None] == ["producers", "accumulation"]


@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        (
            "sm86",
            ag.Config(mainloop="sm80", tile=(128, 256, 64), stages=4),
            "196608 bytes of shared memory; sm86 has 101376",
        ),
        ("sm80", ag.Config(mainloop="sm90"), "only on SM90"),
        ("sm90", ag.Config(mainloop="sm90", tile=(128, 100, 64)), "multiple of 64"),
        ("sm90", ag.Config(mainloop="sm90", tile=(256, 256, 64)), "registers"),
        ("sm90", ag.Config(loaders=("tma", "tma"), repack=(False, False)), "multiples of 16 bytes"),
        ("avx2", ag.Config(cluster=(2, 1)), "cluster"),
    ],
)
def test_an_impossible_config_is_refused_with_the_reason(target, config, message):
    with pytest.raises(ag.ConfigError, match=message):
        planned(target, (512, 513), (513, 512), config=config)


@pytest.mark.parametrize(
    "fields", [{"tile": (128, 128)}, {"stages": 0}, {"split_k": 1.5}, {"swap": 1}, {"mainloop": 90}]
)
def test_a_malformed_config(fields):
    with pytest.raises(ag.ConfigError, match=next(iter(fields))):
        ag.Config(**fields)


def test_configs_and_problems_travel():
    plan = planned("sm90", (512, 512), (512, 512), epilogue="relu")
    assert ag.Config.from_json(plan.config.to_json()) == pickle.loads(pickle.dumps(plan.config)) == plan.config
    assert eval(repr(plan.config), vars(ag)) == plan.config
    assert pickle.loads(pickle.dumps(plan.problem)) == plan.problem


def test_format_1_of_a_stored_config_opens_and_a_newer_one_is_reported():
    stored = {
        "format": 1,
        "mainloop": "sm90",
        "atom": "wgmma",
        "tile": [128, 256, 64],
        "block": [64, 256],
        "stages": 4,
        "split_k": 1,
        "cluster": [2, 1],
        "schedule": "cooperative",
        "loaders": ["tma", "tma"],
        "store": "tma",
        "repack": [False, False],
        "swap": False,
    }
    assert json.loads(ag.Config.from_json(json.dumps(stored)).to_json()) == stored
    with pytest.raises(ag.ConfigError, match="upgrade"):
        ag.Config.from_json(json.dumps(stored | {"format": 2}))


def test_batches_become_one_launch_and_a_shared_b_becomes_rows():
    assert planned("sm90", (7, 5, 64, 32), (32, 48)).problem.m == 7 * 5 * 64
    broadcast = planned("sm90", (7, 1, 64, 32), (5, 32, 48))
    assert broadcast.problem.batch == (7, 5)
    assert len(broadcast.explain().facts["launches"]) == 1


def test_reciprocals_divide_exactly():
    for value in (1, 2, 3, 7, 132, 65537, 2**30 + 1, 2**31 - 1):
        _, multiplier, shift = struct.unpack("=QII", tiling.divisor(value))
        numerators = [n for n in (0, value - 1, value, 2**31 - 1, (2**31 - 1) // value * value - 1) if 0 <= n < 2**31]
        assert [n * multiplier >> shift for n in numerators] == [n // value for n in numerators]


@pytest.mark.parametrize("target", ["avx2", "sm90"])
def test_any_config_is_either_completed_or_refused(target):
    generator, sides, outcomes = random.Random(0), [1, 2, 4, 8, 16, 24, 48, 64, 128, 192, 256, 1000], set()
    for _ in range(150):
        fields = {
            "mainloop": "universal" if target == "avx2" else generator.choice(["universal", "sm80", "sm90"]),
            "tile": generator.choices(sides, k=3),
            "block": generator.choices(sides, k=2),
            "stages": generator.choice([1, 2, 3, 100]),
            "split_k": generator.choice([2, 1000]),
            "cluster": generator.choices([1, 2, 200], k=2),
            "schedule": generator.choice(["tiled", "pingpong", "other"]),
            "loaders": generator.choices(["pack", "in_place", "tma", "cp_async", "registers", "other"], k=2),
            "store": generator.choice(["tma", "staged", "other"]),
        }
        config = ag.Config(**{name: value for name, value in fields.items() if generator.random() < 0.3})
        try:
            outcomes.add(
                config.given().items() <= planned(target, (130, 72), (72, 264), config=config).config.given().items()
            )
        except ag.ConfigError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_target_that_fits_no_kernel_does_not_blame_a_config():
    with pytest.raises(ag.ConfigError, match=r"^No kernel can run") as caught:
        planned(ag.Target(max_work_items=4), (64, 64), (64, 64))
    assert "Leave a field out" not in str(caught.value)
