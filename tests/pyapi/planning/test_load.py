"""Many threads, work in flight, running out of memory, and pickles."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.arrays import transfer
from anygemm.backends.protocol import Stream


def ones(*shape):
    return np.ones(shape, np.float32)


def test_threads_share_a_plan(device):
    plan = ag.plan(ag.gemm, ones(70, 900), ones(900, 45), device=device, config=ag.Config(split_k=3))

    def work(number):
        a, b = ag.to_device(number * ones(70, 900), device), ones(900, 45)
        return all((plan(a, b, alpha=step).numpy() == 900 * number * step).all() for step in range(20))

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(24)))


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
