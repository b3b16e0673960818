"""Plain calls on sizes that the process has not seen: which kernels they wait for, and that the bits stay the same."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.guarded import ROWS, Guarded
from anygemm.planning import choice, dispatch
from anygemm.planning.collective import builder_for
from anygemm_builder.selection import spare_rows
from anygemm_builder.selection.stand_ins import CLOSE, StandIns

STREAM = """
import hashlib, numpy as np, anygemm as ag
from anygemm.compilation import kernels

compile, compiled = kernels._compile, []
kernels._compile = lambda *arguments: compiled.append(1) or compile(*arguments)
generator = np.random.default_rng(0)
x, w = (generator.standard_normal(shape).astype("{dtype}") for shape in ((500, 520), (328, 520)))

def digests(lengths):
    found, waits = {{}}, 0
    for m in lengths:
        before = len(compiled)
        found[m] = hashlib.sha1(ag.gemm(x[:m], w.T, device="{device}")).hexdigest()
        waits += len(compiled) > before
    return found, waits

lengths = [*(generator.permutation(497)[:147] + 4).tolist(), 1, 2, 3]
"""


def stream(device, rest):
    return STREAM.format(device=device, dtype="float32" if device.kind == "cpu" else "float16") + rest


def test_two_calls_wait_and_the_bits_do_not_depend_on_what_is_compiled(device, python, tmp_path):
    def run(lengths, **environment):
        script = f"import pickle; print(pickle.dumps(digests({lengths})).hex())"
        printed = python(stream(device, script), ANYGEMM_CACHE_DIR=str(tmp_path / "cache"), **environment)
        return pickle.loads(bytes.fromhex(printed))

    first, waits = run("lengths")
    assert 1 <= waits <= 2
    assert run("lengths[::-1]")[0] == first
    best, _ = run("lengths[::30]", ANYGEMM_COMPILE="wait")
    assert best.items() <= first.items()


def test_a_cache_that_was_filled_for_every_m_leaves_nothing_to_compile(device, python, tmp_path):
    cache = {"ANYGEMM_CACHE_DIR": str(tmp_path / "cache")}
    python(stream(device, f"ag.plan(ag.gemm, x, w.T, device='{device}').compile(every_m=True)"), **cache)
    assert python(stream(device, "print(digests(lengths)[1])"), **cache) == "0\n"


def test_a_repeated_call_moves_to_its_best_kernel_and_keeps_its_bits(device, monkeypatch):
    """The first call is made to take the worst of its general kernels."""
    review, moved = dispatch.Variant.review, []

    def worst(search):
        return choice._fitted(search.stand_ins, search.stand_ins.candidates[-1], search.builder, search.problem, False)

    def watched_review(old, arguments):
        if (new := review(old, arguments)) is not old:
            moved.append(new)
        return new

    monkeypatch.setattr(choice._Search, "without_stalling", worst)
    monkeypatch.setattr(dispatch.Variant, "review", watched_review)
    generator = np.random.default_rng(1)
    dtype = np.float32 if device.kind == "cpu" else np.float16
    a, b = (generator.standard_normal(shape).astype(dtype) for shape in ((203, 1000), (1000, 264)))
    expected = ag.gemm(a, b, device=device)
    while not moved:  # the test's own timeout bounds this
        np.testing.assert_array_equal(ag.gemm(a, b, device=device), expected)
    np.testing.assert_array_equal(ag.gemm(a, b, device=device), expected)
    assert [each.calls_to_review for each in moved] == [0]


@pytest.mark.parametrize("leading", [(), (2,)])
def test_neighbouring_lengths_read_and_write_only_their_own_rows(device, leading):
    generator = np.random.default_rng(2)
    dtype = np.float32 if device.kind == "cpu" else np.float16
    w, bias = (generator.integers(-2, 3, shape).astype(dtype) for shape in ((72, 136), 136))
    constants = ag.to_device(w, device), ag.to_device(bias, device)
    for m in (300, 290, 289, 304, 303, 257, 40, 33, 47, 48, 49):
        a, c = (generator.integers(-2, 3, (*leading, m, width)).astype(dtype) for width in (72, 136))
        inputs = {"c": Guarded(c, ROWS, device).array, "bias": constants[1]}
        expected, out = a.astype(float) @ w + c + bias, Guarded(c, ROWS, device, poisoned=True)
        ag.gemm(Guarded(a, ROWS, device).array, constants[0], **inputs, out=out.array)
        out.require(expected, f"{m} rows")
        np.testing.assert_array_equal(ag.gemm(a, w, c=c, bias=bias, device=device), expected)


def test_m_is_not_left_open_where_results_are_written_along_it():
    """TMA writes whole pieces of 16 bytes, so a kernel for 1024 rows of one column would overrun 1017."""
    for n, is_open in ((1, False), (8, True)):
        specs = ag.TensorSpec((1024, 768), "bf16"), ag.TensorSpec((768, n), "bf16")
        assert spare_rows.suits(ag.Plan(ag.gemm, specs, {}, "sm90").problem) == is_open


def test_an_addend_with_other_rows_is_refused_after_its_neighbours_ran(cpu):
    w = np.ones((72, 136), np.float32)
    for m in (300, 301, 302):
        ag.gemm(np.ones((m, 72), np.float32), w, c=np.ones((m, 136), np.float32))
    with pytest.raises(ag.ShapeError):
        ag.gemm(np.ones((303, 72), np.float32), w, c=np.ones((302, 136), np.float32))


@pytest.mark.parametrize("ending", ["", "assert os.wait()[1] == 0 if os.fork() else compiling.done()"])
def test_exit_and_fork_during_a_background_compile(each_cpu, python, tmp_path, ending):
    script = f"""
import os, threading, numpy as np, anygemm as ag
from anygemm.compilation import kernels

compile, begun = kernels._compile, threading.Event()
kernels._compile = lambda *arguments: begun.set() or compile(*arguments)
plan = ag.Plan(ag.gemm, (np.eye(9), np.eye(9)), dict(device="{each_cpu}"), None)
compiling = kernels.compile_in_background(plan.device, plan._blueprint.schedule)
assert not compiling.done() and kernels.compile_in_background(plan.device, plan._blueprint.schedule) is None
begun.wait()
{ending}
"""
    python(script, ANYGEMM_CACHE_DIR=str(tmp_path / "cache"))
    assert list((tmp_path / "cache").glob("*.kernel"))


def test_an_unknown_mode_is_refused(cpu, monkeypatch):
    monkeypatch.setenv("ANYGEMM_COMPILE", "later")
    with pytest.raises(ag.ArgumentError, match=r"ANYGEMM_COMPILE.*background"):
        ag.gemm(np.ones((11, 13)), np.ones((13, 17)))


@pytest.mark.parametrize(("target", "dtype", "most"), [("sm90", "bf16", 16), ("sm80", "f16", 16), ("avx2", "f32", 16)])
def test_few_kernels_serve_every_m(target, dtype, most):
    specs = ag.TensorSpec((100, 4096), dtype), ag.TensorSpec((4096, 4096), dtype)
    plan = ag.Plan(ag.gemm, specs, {}, target)
    builder = builder_for(plan.target)
    sources = {each.source for one in choice.schedules_for_every_m(builder, plan.problem) for each in one.kernels}
    assert 2 <= len(sources) <= most
    general = StandIns.of(builder, plan.problem).within(CLOSE)[0]
    assert general.score <= 1.5 * builder.choose(plan.problem).score
