"""Schedulers own the cut of K, so it works alike for every operation and on every mainloop."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.plugin import Problem, Tiling


def small(generator, *shape, dtype=np.float16):
    return generator.integers(-2, 3, shape).astype(dtype)


@pytest.fixture(params=["universal", "sm80", "sm90"])
def mainloop(request, device):
    half = ag.TensorSpec((256, 256), "f16")
    try:
        ag.Plan(ag.gemm, (half, half), {"config": ag.Config(mainloop=request.param), "device": device}, None)
    except ag.ConfigError:
        pytest.skip(f"{device} has no {request.param}")
    return request.param


def marked(acc, scale):
    return ep.relu(acc * scale) + ep.group


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_stack_is_split_and_its_epilogue_runs_once(device, mainloop, deterministic):
    generator, ends = np.random.default_rng(0), np.array([70, 70, 75, 200])
    a, b, scale = small(generator, 90, 2504), small(generator, 4, 2504, 45), small(generator, 210, 1)
    picks, rows = generator.integers(-1, 90, 210), generator.integers(0, 30, 210)
    out, expected = np.ones((30, 45), np.float32), np.ones((30, 45))
    for row in np.flatnonzero(picks[:200] >= 0):
        group = np.searchsorted(ends, row, side="right")
        expected[rows[row]] += np.maximum(a[picks[row]].astype(float) @ b[group] * scale[row], 0) + group
    keywords = {"offsets": ends, "gather": picks, "scatter": rows, "out": out, "epilogue_inputs": {"scale": scale}}
    options = {"accumulate": True, "deterministic": deterministic, "epilogue": marked, "device": device}
    plan = ag.plan(ag.grouped_gemm, a, b, **keywords, **options, config=ag.Config(mainloop=mainloop, split_k=3))
    assert "add 3 slices of K" in plan.explain()
    np.testing.assert_array_equal(plan(a, b, **keywords), expected)


def test_a_split_stack_leaves_zeros_after_its_last_group(device, mainloop):
    generator = np.random.default_rng(1)
    a, b = small(generator, 300, 2504), small(generator, 2, 2504, 64)
    keywords = {"offsets": [130, 170], "bias": 1.0, "out_dtype": "f32", "device": device}
    found = ag.grouped_gemm(a, b, **keywords, config=ag.Config(mainloop=mainloop, split_k=4))
    a = a.astype(float)
    np.testing.assert_array_equal(
        found, np.concatenate([a[:130] @ b[0] + 1, a[130:170] @ b[1] + 1, np.zeros((130, 64))])
    )


@pytest.mark.parametrize("accumulate", [False, True])
def test_lists_are_split_by_their_longest_k(device, mainloop, accumulate):
    generator, sizes = np.random.default_rng(2), [(33, 70, 9001), (150, 9, 5), (4, 4, 0), (0, 3, 8), (20, 131, 3100)]
    a, b = [small(generator, m, k) for m, _, k in sizes], [small(generator, k, n) for _, n, k in sizes]
    out = [np.ones((m, n), np.float32) for m, n, _ in sizes]
    options = {"accumulate": accumulate, "deterministic": True, "epilogue": "relu", "device": device}
    plan = ag.plan(ag.grouped_gemm, a, b, out=out, **options, config=ag.Config(mainloop=mainloop, split_k=3))
    assert "add 3 slices of K" in plan.explain()
    for x, y, found in zip(a, b, plan(a, b, out=out), strict=True):
        np.testing.assert_array_equal(found, np.maximum(x.astype(float) @ y, 0) + accumulate)


@pytest.mark.parametrize("target", ["sm90", "sm80", "avx2"])
def test_a_long_k_is_split_unasked(target):
    a, b = ag.TensorSpec((32, 2**20), "f32"), ag.TensorSpec((2**20, 32), "f32")
    stack = ag.Plan(ag.grouped_gemm, (a, ag.TensorSpec((2, *b.shape), "f32")), {"offsets": [16, 32]}, target)
    assert min(stack.config.split_k, ag.Plan(ag.grouped_gemm, ([a], [b]), {}, target).config.split_k) >= 4


class EndsEarly(Tiling):
    ragged_k = True


@pytest.mark.parametrize(("order", "schedule"), [("C", "cooperative"), ("F", "pingpong")])
def test_a_tiles_k_may_end_where_the_operands_go_on(device, mainloop, monkeypatch, order, schedule):
    """A scheduler for a ragged K gives such tiles. What lies beyond is NaN, which even a zero would not cancel."""
    generator = np.random.default_rng(3)
    config = ag.Config(mainloop=mainloop, split_k=1, repack=(False, False), swap=False)
    if mainloop == "sm90":
        config = replace(config, loaders=("tma", "tma"), tile=(128, 128, 64), cluster=(2, 1), schedule=schedule)
    for k in (1, 100, 128):
        a, b = small(generator, 2400, 256), small(generator, 256, 2000)
        a[:, k:], b[k:] = np.nan, np.nan
        monkeypatch.setattr(Problem, "tiling", lambda self, cut, k=k: EndsEarly((self.m, self.n, k), self.batch, cut))
        a, b = np.asarray(a, order=order), np.asarray(b, order=order)
        found = ag.plan(ag.gemm, a, b, out_dtype="f32", config=config, device=device)(a, b)
        np.testing.assert_array_equal(found, a[:, :k].astype(np.float32) @ b[:k].astype(np.float32))
