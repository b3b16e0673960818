"""Many threads and processes, sudden deaths, and running out of memory."""

import gc
import pickle
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.arrays import transfer
from anygemm.backends.protocol import Stream
from anygemm.compilation import disk_cache

MULTIPLY = """
import numpy as np, anygemm as ag
print(ag.gemm(np.ones((70, 70), np.float32), np.ones((70, 70), np.float32), device=0).sum())
"""


def ones(*shape):
    return np.ones(shape, np.float32)


def test_threads_share_a_plan(device):
    plan = ag.plan(ag.gemm, ones(70, 900), ones(900, 45), device=device, config=ag.Config(split_k=3))

    def work(number):
        a, b = ag.to_device(number * ones(70, 900), device), ones(900, 45)
        return all((plan(a, b, alpha=step).numpy() == 900 * number * step).all() for step in range(20))

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(24)))


def test_eight_processes_start_on_an_empty_cache(python, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        printed = set(pool.map(lambda _: python(MULTIPLY, ANYGEMM_CACHE_DIR=str(tmp_path)), range(8)))
    assert printed == {"343000.0\n"}
    assert not list(tmp_path.glob("partial-*"))


def test_a_process_is_killed_while_it_writes_a_cache(python, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    dying = "import os; os.replace = lambda old, new: (os.truncate(old, 99), os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", f"import anygemm; {dying}{MULTIPLY}"]).returncode == -signal.SIGKILL
    assert python(MULTIPLY) == "343000.0\n"
    disk_cache.clear()
    assert not list(tmp_path.iterdir())


def test_the_next_call_works_after_running_out_of_memory(device):
    with pytest.raises(ag.OutOfMemoryError):
        transfer.allocate(ag.TensorSpec(2**50, "uint8"), device, Stream())
    column = ag.to_device(ones(2**22, 1), device)
    with pytest.raises(MemoryError, match="in blocks"):
        ag.gemm(column, column.T)
    assert ag.gemm(column.T, column).numpy() == 2**22


def test_arrays_may_be_dropped_while_their_kernel_is_queued(cpu):
    dpnp = pytest.importorskip("dpnp")
    results = [ag.gemm(dpnp.full((500, 500), n, dtype="f4"), dpnp.ones((500, 500), dtype="f4")) for n in range(8)]
    gc.collect()
    assert [(dpnp.asnumpy(each) == 500 * n).all() for n, each in enumerate(results)] == [True] * 8


def test_exit_is_clean_with_work_in_flight(device, python):
    script = f"""
import numpy as np, anygemm as ag
a = ag.to_device(np.ones((1500, 1500), np.float32), "{device}")
results = [ag.gemm(a, a, config=ag.Config(split_k=2)) for _ in range(9)]
print("queued")
"""
    assert python(script) == "queued\n"


def test_memory_stays_flat_over_changing_shapes(cpu):
    a, config = (
        ones(300, 300),
        ag.Config(atom="vector", block=(4, 16), tile=(64, 64, 16), loaders=("pack", "pack"), swap=False),
    )

    def held_after(shapes):
        for number in shapes:
            ag.gemm(a[: 2 + number % 100, :9], a[:9, : 2 + number // 100], config=config)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    full, later = held_after(range(1200)), held_after(range(1200, 2400))
    tracemalloc.stop()
    assert later < 1.1 * full


@pytest.mark.parametrize(
    ("operation", "operands", "arrays", "options"),
    [
        (
            ag.gemm,
            (ones(5, 4), ones(3, 4).T),
            {"bias": ones(3)},
            {"alpha": 2, "epilogue": lambda acc: ep.cast(acc, "f16")},
        ),
        (ag.grouped_gemm, (ones(5, 4), ones(2, 4, 3)), {"offsets": np.array([1, 4])}, {}),
        (ag.grouped_gemm, ([ones(5, 4)], [ones(4, 3)]), {"bias": ones(3)}, {}),
        (ag.conv, (ones(1, 5, 4), ones(3, 2, 4)), {}, {"padding": 1}),
        (ag.convolve2d, (ones(5, 4), ones(1, 2)), {}, {"mode": "same"}),
        (ag.nearest, (ones(5, 4), ones(3, 4)), {}, {"metric": "cosine"}),
    ],
)
def test_plans_and_configs_pickle(device, operation, operands, arrays, options):
    plan = ag.plan(operation, *operands, **arrays, **options, device=device)
    copy, config = pickle.loads(pickle.dumps((plan, plan.config)))
    assert (copy.config, config, copy.device, copy.source) == (plan.config, plan.config, device, plan.source)
    np.testing.assert_equal(copy(*operands, **arrays), plan(*operands, **arrays))


def test_a_pickled_plan_keeps_its_tuned_config(cpu, tuning_file):
    plan = ag.plan(ag.gemm, ones(99, 99), ones(99, 99))
    candidate = ag.CollectiveBuilder(cpu.target).candidates(plan.problem)[2]
    plan._blueprint.choose(candidate, tuned=True)
    assert pickle.loads(pickle.dumps(plan)).config == candidate.config
