"""The host back end: where it stands among the others, and what it does that SYCL cannot."""

import pickle
import subprocess
from pathlib import Path

import pytest

import anygemm as ag
from anygemm_cpu.backend import HostBackend

ROOT = Path(__file__).parent.parent.parent
MULTIPLY = """
import numpy as np, anygemm as ag
a = np.ones((1500, 1500), np.float32)
plan = ag.plan(ag.gemm, a, a, device="cpu")
print(plan.device, plan(a, a)[0, 0])
"""


def test_it_is_listed_last_and_is_not_woken_beside_sycl(python):
    if not ag.devices("sycl"):
        pytest.skip("SYCL has no device")
    assert str(ag.devices()[-1]) == "host:0"
    assert pickle.loads(pickle.dumps(ag.devices()[-1])) is ag.devices()[-1]
    script = MULTIPLY + "from anygemm.backends import registry; print('host' in registry._statuses)"
    assert python(script) == "sycl:0 1500.0\nFalse\n"


@pytest.mark.parametrize(
    "trouble", ["import sys; sys.modules['dpctl'] = None", "import os; os.environ['ONEAPI_DEVICE_SELECTOR'] = '*:fpga'"]
)
def test_it_takes_over_when_sycl_is_missing_or_finds_nothing(python, trouble):
    assert python(trouble + MULTIPLY) == "host:0 1500.0\n"


def test_cached_kernels_need_no_temporary_folder_and_stay_distinct(python, tmp_path):
    script = """
import numpy as np, anygemm as ag
print([int(ag.gemm(a, a, backend="host")[0, 0]) for a in (np.ones((1500, 1500), "f4"), np.ones((3, 3), "f8"))])
"""
    assert python(script) == python(script, TMPDIR=str(tmp_path / "missing")) == "[1500, 3]\n"


def test_a_child_that_is_forked_under_a_running_kernel(python):
    script = """
import os, threading, time, numpy as np, anygemm as ag
a = np.ones((1500, 1500), np.float32)
plan = ag.plan(ag.gemm, a, a, backend="host")
def multiply():
    while True:
        plan(a, a)
threading.Thread(target=multiply, daemon=True).start()
time.sleep(0.1)
if os.fork() == 0:
    print(plan(a, a)[0, 0], ag.gemm(a, a, backend="host")[0, 0])
else:
    print(os.wait()[1])
"""
    assert python(script) == "1500.0 1500.0\n0\n"


def test_beside_the_released_example_and_a_subclass_of_it(tmp_path, plug_in, python):
    archive = subprocess.run(["git", "archive", "4b60035:examples/host_backend"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout's history does not hold the release")
    subprocess.run(["tar", "--extract", "--directory", tmp_path], input=archive.stdout, check=True)
    (tmp_path / "derived.py").write_text(
        "from anygemm_host.backend import HostBackend\nclass Derived(HostBackend):\n    name = 'zeta'\n"
    )
    script = """
import numpy as np, anygemm as ag
a = np.ones((1500, 1500), np.float32)
print([(device.backend, device.plugin.package) for device in ag.devices() if device.backend in ("host", "zeta")])
print([float(ag.gemm(a, a, backend=name)[0, 0]) for name in ("host", "zeta")])
"""
    printed = python(script, **plug_in(host="anygemm_host.backend:HostBackend", zeta="derived:Derived"))
    assert printed == "[('host', 'anygemm_cpu'), ('zeta', 'anygemm_host')]\n[1500.0, 1500.0]\n"


def test_empty_variables_count_as_unset(monkeypatch):
    monkeypatch.setenv("CXX", "")
    monkeypatch.setenv("ANYGEMM_HOST_WORK_ITEMS", "")
    (device,) = HostBackend().find_devices()
    assert (device.target.kind, device.target.max_work_items) == ("cpu", 1)


def test_work_items_that_are_no_number_get_a_clear_error(monkeypatch):
    monkeypatch.setenv("ANYGEMM_HOST_WORK_ITEMS", "many")
    with pytest.raises(ag.BackendError, match="ANYGEMM_HOST_WORK_ITEMS must be a whole number"):
        HostBackend().find_devices()
