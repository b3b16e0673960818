import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def plan(device):
    specs = ag.TensorSpec((40, 30), "f32"), ag.TensorSpec((30, 50), "f32")
    return ag.plan(ag.gemm, *specs, alpha=2, bias=ag.TensorSpec(50, "f32"), device=device)


def test_contents_and_numbers_may_change(plan):
    a, b, out = ones(40, 30), ones(30, 50), ones(40, 50)
    assert (plan(a, b, bias=ones(50)) == 61).all()
    assert plan(2 * a, b, bias=ones(50), alpha=0.5, out=out) is out
    assert (out == 31).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": ones(41, 30)}, r"a is f32 of shape \(41, 30\).*plan was made for f32 of shape \(40, 30\)"),
        ({"a": ones(30, 40).T}, r"byte strides \(4, 160\)"),
        ({"b": np.ones((30, 50))}, "b is f64"),
        ({"bias": None}, "with an array for bias"),
        ({"c": ones(40, 50)}, "without an array for c"),
        ({"c": 5}, "without an array for c"),
        ({"b": None}, "called with a and b"),
        ({"epilogue_inputs": 3}, "dict"),
        ({"out": np.ones((40, 50))}, "plan's out is f32"),
        ({"epilogue_inputs": {"x": 1}}, "inputs"),
        ({"epilogue": "relu"}, "epilogue"),
    ],
)
def test_arrays_must_still_fit(plan, changes, message):
    with pytest.raises(ag.Error, match=message):
        plan(**{"a": ones(40, 30), "b": ones(30, 50), "bias": ones(50)} | changes)


def test_bind_keeps_its_arrays_and_a_plan_does_not(plan, device):
    a, b = ones(40, 30), ones(30, 50)
    run, alive = plan.bind(a, b, bias=ones(50)), weakref.ref(b)
    from_arrays = ag.plan(ag.gemm, a, b, bias=ones(50), device=device)
    del b
    gc.collect()
    a[:] = 3
    assert (run() == 181).all()
    del run
    gc.collect()
    assert alive() is None
    assert from_arrays.config == plan.config


def test_a_plan_fixes_what_its_epilogue_captured(device):
    scale, a = 2, ones(4, 4)
    plan = ag.plan(
        ag.gemm, a, a, epilogue=lambda acc, shift: acc * scale + shift, epilogue_inputs={"shift": 1}, device=device
    )
    scale = 5
    assert (plan(a, a) == 9).all()
    assert (plan(a, a, epilogue_inputs={"shift": 2}) == 10).all()


def test_threads_share_a_plan(plan):
    def call(value):
        return all((plan(value * ones(40, 30), ones(30, 50), bias=ones(50)) == 60 * value + 1).all() for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(16)))


def test_explain_and_source(plan):
    text = plan.explain()
    assert "40x50x30" in text
    assert repr(plan.config) in text
    assert "using Kernel = GemmKernel<" in plan.source
    assert len(plan.source.splitlines()) < 100


def test_a_small_target_with_no_f64(device):
    target = ag.Target("small", max_work_items=64, shared_bytes=16 * 1024, f64=False)
    a, b = ones(3, 2048), ones(2048, 1000)
    plan = ag.plan(ag.gemm, a, b, alpha=0.5, target=target, device=device)
    assert (plan(a, b) == 1024).all()
    assert all(
        launch["work_items"] <= 64 and launch["shared_bytes"] <= 16384 for launch in plan.explain().facts["launches"]
    )
    with pytest.raises(TypeError, match="small has no f64"):
        ag.plan(ag.gemm, a.astype(np.float64), b, target=target)


def test_a_plan_for_an_absent_device_compiles_but_does_not_run(cpu):
    a = np.ones((64, 64), np.float16)
    plan = ag.plan(ag.gemm, a, a, target="sm90", config=ag.Config(mainloop="sm90"))
    assert plan.device is None
    assert b"wgmma" in plan.emit("ptx")
    with pytest.raises(ag.Error):
        plan(ag.to_device(a, cpu), a)
