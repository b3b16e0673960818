"""The limit on CPU threads, and everything that sets it."""

import numpy as np
import pytest

import anygemm as ag
from anygemm import conformance
from anygemm.backends.processor import count_in, cpu_quotas, processor_cores

COUNT = "import anygemm as ag; print(ag.get_num_threads())"
UNSET = {"OMP_NUM_THREADS": "", "DPCPP_CPU_NUM_CUS": ""}

several_cores = pytest.mark.skipif(processor_cores() == 1, reason="the process has only one core")


@pytest.fixture(autouse=True)
def restored_limit():
    before = ag.get_num_threads()
    yield
    ag.set_num_threads(before)


@several_cores
def test_the_limit_applies_to_loaded_kernels_and_changes_no_bit(each_cpu, python):
    script = f"""
import os, time, numpy as np, anygemm as ag
from concurrent.futures import ThreadPoolExecutor

def seconds_by_thread():  # Linux makes a thread's clock from its number like this
    return {{task: time.clock_gettime(~int(task) << 3 | 6) for task in os.listdir("/proc/self/task")}}

def busy_threads():
    before, result, after = seconds_by_thread(), plan(a, a), seconds_by_thread()
    spent = [after[task] - before.get(task, 0) for task in after]
    return sum(each > max(spent) / 5 for each in spent), result

a = np.random.default_rng(0).standard_normal((2304, 2304), np.float32)
plan = ag.plan(ag.gemm, a, a, device="{each_cpu}")
with ThreadPoolExecutor(1) as caller:
    first, expected = caller.submit(busy_threads).result()
    for limit in (2, 1):
        ag.set_num_threads(limit)
        count, result = caller.submit(busy_threads).result()
        assert (count, ag.get_num_threads()) == (limit, limit), count
        assert np.array_equal(result, expected)
print(first)
"""
    assert python(script, **UNSET | {"OMP_NUM_THREADS": "1"}) == "1\n"


@several_cores
def test_every_group_runs_under_a_limit(each_cpu):
    ag.set_num_threads(1)
    outcomes = list(conformance.run(conformance.subjects(each_cpu)[:1], ["launch", "barrier"], True))
    assert [(each.stage, each.failure) for each in outcomes] == [("launch", None), ("barrier", None)]


def test_what_may_be_set():
    ag.set_num_threads(np.int64(1))
    for bad in (0, -1, 1.0, "2", None, True):
        with pytest.raises(ag.Error, match="number of threads"):
            ag.set_num_threads(bad)
    assert ag.get_num_threads() == 1
    ag.set_num_threads(10**30)
    assert ag.get_num_threads() == processor_cores()


@pytest.mark.parametrize(
    ("text", "count"),
    [("3", 3), (" 3 ", 3), ("2,1", 2), ("4 , 2", 4), ("", None), (" ", None), ("0", None), ("-2", None), ("1.5", None)],
)
def test_forms_of_the_variable(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert count_in("OMP_NUM_THREADS") == count


@several_cores
def test_the_first_limit(python):
    cores = int(python(COUNT, **UNSET))
    assert cores > 1
    assert int(python(COUNT, **UNSET | {"OMP_NUM_THREADS": "many"})) == cores
    assert int(python(COUNT, **UNSET | {"OMP_NUM_THREADS": "100000"})) == cores
    assert int(python(COUNT, **UNSET | {"DPCPP_CPU_NUM_CUS": "1"})) == 1
    assert int(python(COUNT, OMP_NUM_THREADS="1", DPCPP_CPU_NUM_CUS="2")) == 2
    assert int(python(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {COUNT}", **UNSET)) == 1


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/box\n", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "5000 100000\n"}, [1]),
        ("2:cpu,cpuacct:/docker/1f\n", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [3]),
        ("2:cpu:/a\n0::/\n", {"cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, []),
        ("3:cpuset:/a\n", {"cpu/a/cpu.cfs_quota_us": "100000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, groups, files, quotas):
    assert list(cpu_quotas(tmp_path)) == []
    for name, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{x}": files[x] for x in files}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path)) == quotas


def test_a_quota_limits_the_threads_and_the_targets(python):
    script = """
import anygemm as ag, anygemm.backends.processor as processor
processor.cpu_quotas = lambda root: [1, 7]
print(ag.get_num_threads(), {device.target.compute_units for device in ag.devices() if device.kind == "cpu"})
"""
    assert python(script, **UNSET) == "1 {1}\n"


@several_cores
@pytest.mark.parametrize("order", ["anygemm, threadpoolctl", "threadpoolctl, anygemm"])
def test_threadpoolctl(python, order):
    pytest.importorskip("threadpoolctl")
    script = f"""
import {order}
def reported():
    (ours,) = (each for each in threadpoolctl.threadpool_info() if each["internal_api"] == "anygemm")
    assert (ours["version"], ours["num_threads"]) == (anygemm.__version__, anygemm.get_num_threads())
    return ours["num_threads"]
for api in (None, "blas", "openmp"):
    with threadpoolctl.threadpool_limits(1, api):
        print(reported())
print(reported())
"""
    assert python(script, **UNSET | {"OMP_NUM_THREADS": "2"}).split() == ["1", "1", "2", "2"]


def test_threadpoolctl_is_not_needed(python):
    assert (
        python(f"import sys; sys.modules['threadpoolctl'] = None; {COUNT}", **UNSET | {"OMP_NUM_THREADS": "1"}) == "1\n"
    )


@several_cores
def test_a_call_on_tensors_runs_on_the_threads_that_pytorch_has(each_cpu, python):
    pytest.importorskip("torch")
    script = f"""
import os, time, torch, anygemm as ag

def seconds_by_thread():
    return {{task: time.clock_gettime(~int(task) << 3 | 6) for task in os.listdir("/proc/self/task")}}

def busy_threads(work):
    time.sleep(0.5)  # idle threads stop spinning
    before, _, after = seconds_by_thread(), [work() for _ in range(20)], seconds_by_thread()
    spent = {{task: after[task] - before.get(task, 0) for task in after}}
    return {{task for task in spent if spent[task] > max(spent.values()) / 10}}

a = torch.ones(700, 700)
plan = ag.plan(ag.gemm, a, a, device="{each_cpu}")
for count in (2, 1):
    torch.set_num_threads(count)
    theirs, ours = busy_threads(lambda: a @ a), busy_threads(lambda: plan(a, a))
    assert ours == theirs and len(ours) == count, (ours, theirs)
    assert (plan(a, a) == 700).all()
"""
    python(script, **UNSET)


def test_a_small_product_runs_on_the_calling_thread(each_cpu, python):
    script = f"""
import time, numpy as np, anygemm as ag
a, b = np.ones((2, 32, 32), np.float32)
plan = ag.plan(ag.gemm, a, b, device="{each_cpu}")
plan(a, b)
time.sleep(0.5)  # whatever has been woken goes back to sleep
process, thread = time.process_time(), time.thread_time()
for _ in range(50_000):
    plan(a, b)
print((time.thread_time() - thread) / (time.process_time() - process) > 0.9)
"""
    assert python(script, **UNSET) == "True\n"
