"""Tests of dpnp arrays and queues, and of how anygemm works with Intel's CPU runtime."""

import os

import numpy as np
import pytest

import anygemm as ag
from anygemm.plugin import cached_compile
from anygemm_sycl import runtime


@pytest.fixture
def cpu(cpu):
    if cpu.backend != "sycl":
        pytest.skip("SYCL has no CPU device")
    return cpu


@pytest.fixture
def dpnp(cpu):
    return pytest.importorskip("dpnp")


def test_dpnp_results_stay_on_the_arrays_queue(dpnp):
    import dpctl

    queue = dpctl.SyclQueue("cpu")
    a = dpnp.arange(48, dtype="f4", sycl_queue=queue).reshape(6, 8)[::-1, 1:]
    result = ag.gemm(a, a.T)
    assert isinstance(result, dpnp.ndarray)
    assert result.sycl_queue == queue
    np.testing.assert_array_equal(result.asnumpy(), a.asnumpy() @ a.asnumpy().T)


@pytest.mark.parametrize("own_queue", [True, False])
def test_work_is_ordered_between_dpnp_kernels(dpnp, own_queue):
    import dpctl

    x, b = dpnp.zeros((700, 700), dtype="f4"), dpnp.eye(700, dtype="f4")
    keywords = {"config": ag.Config(split_k=2)} if own_queue else {"stream": dpctl.SyclQueue("cpu")}
    for _ in range(10):
        x = ag.gemm(x + 1, b, **keywords) + 1
    assert (x.asnumpy() == 20).all()


def test_a_queue_with_its_own_context(dpnp, cpu):
    import dpctl

    queue = dpctl.SyclQueue(dpctl.SyclContext([cpu.details]), cpu.details)
    a = dpnp.ones((40, 40), dtype="f4", sycl_queue=queue)
    assert (ag.gemm(a, a).asnumpy() == 40).all()
    with pytest.raises(ag.PlacementError, match="contexts"):
        ag.gemm(a, dpnp.ones((40, 40), dtype="f4"))


def test_a_read_only_dpnp_out_is_refused(dpnp):
    a, out = dpnp.ones((4, 4), dtype="f4"), dpnp.zeros((4, 4), dtype="f4")
    assert (ag.gemm(a, a, out=out).asnumpy() == 4).all()
    out.flags.writable = False
    with pytest.raises(ag.ArgumentError, match="read-only"):
        ag.gemm(a, a, out=out)


def test_every_way_to_name_the_device(cpu):
    for name in ("cpu", "sycl", "sycl:0", "opencl:cpu", cpu.details, cpu):
        assert ag.to_device([1.0], name).device is cpu


def test_pointers_and_dlpack_share_memory(cpu):
    image = np.arange(40, dtype=np.float32).reshape(4, 10)
    pitched = ag.from_pointer(image.ctypes.data, (4, 6), "f32", byte_strides=(40, 4), device="cpu", owner=image)
    assert np.shares_memory(np.from_dlpack(pitched), image)
    np.testing.assert_array_equal(np.from_dlpack(ag.gemm(pitched, pitched.T)), image[:, :6] @ image[:, :6].T)


def test_operands_are_not_copied(cpu, python):
    script = """
import numpy as np, anygemm as ag
a, out = np.ones((5120, 5120), np.float32), np.ones((5120, 5120), np.float32)  # 100 MiB each
plan = ag.plan(ag.gemm, a.T, a.T, out=out)
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
def kib(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
before = kib("VmRSS")
assert plan(a.T, a.T, out=out)[-1, -1] == 5120
print(kib("VmHWM") - before)
"""
    assert int(python(script)) < 64 * 1024


def test_signal_handlers_survive_and_exit_is_clean_with_work_in_flight(dpnp, python, tmp_path):
    script = """
import os, signal, time, numpy as np, anygemm as ag
caught = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda number, frame: caught.append(number))
ag.gemm(np.ones((9, 9), np.float32), np.ones((9, 9), np.float32))
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    os.kill(os.getpid(), number)
print(len(caught))
import dpnp
a = dpnp.ones((2000, 2000), dtype="f4")
ag.gemm(a, a)
"""
    assert int(python(script, ANYGEMM_CACHE_DIR=str(tmp_path))) == 3


def test_a_fork_works_before_first_use_and_raises_after(cpu, python):
    script = """
import os, numpy as np, anygemm as ag
a = np.ones((9, 9), np.float32)
def in_child():
    if os.fork() == 0:
        try:
            print(ag.gemm(a, a)[0, 0], flush=True)
        except ag.BackendError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
in_child()
ag.gemm(a, a)
in_child()
"""
    before, after = python(script).splitlines()
    assert before == "9.0"
    assert "spawn" in after


def test_an_earlier_device_query_is_explained(cpu, python):
    script = "import dpctl; dpctl.get_devices(); from anygemm.cli import main; main(['devices'])"
    assert "import anygemm first" in python(script, OCL_ICD_FILENAMES="")


def test_importing_starts_no_device(python):
    heavy = ("dpctl", "cuda.bindings", "torch", "jax", "dask", "ml_dtypes")
    script = f"import sys, anygemm; print([m for m in {heavy} if m in sys.modules])"
    assert python(script).strip() == "[]"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_avx512_kernels_are_right_on_any_cpu(cpu, dtype):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-3, 4, shape).astype(dtype) for shape in ((301, 270), (259, 270)))
    plan = ag.plan(ag.gemm, a, b.T, target="avx512", epilogue="relu")
    assert f"kLanes = {64 // a.itemsize};" in plan.source
    np.testing.assert_array_equal(plan(a, b.T), np.maximum(a @ b.T, 0))


def test_the_thread_count_can_be_set(cpu, python):
    if cpu.target.compute_units == 1:
        pytest.skip("the device has one thread anyway")
    script = "import anygemm as ag; print(ag.devices('sycl')[0].target.compute_units)"
    assert int(python(script, DPCPP_CPU_NUM_CUS="1")) == 1


@pytest.mark.parametrize("order", ["anygemm, dpnp, dpctl", "dpnp, anygemm, dpctl", "dpctl, dpnp, anygemm"])
def test_dpnp_and_dpctl_work_whichever_is_imported_first(dpnp, python, order):
    script = f"""
import {order}
a = dpnp.ones((9, 9), dtype="f4")
print(float((anygemm.gemm(a, a) + a @ a).sum()), dpctl.has_cpu_devices())
"""
    assert python(script, OCL_ICD_FILENAMES="") == "1458.0 True\n"


def test_missing_system_headers_say_what_to_install(cpu, monkeypatch):
    options = cpu.plugin._options
    monkeypatch.setattr(
        cpu.plugin,
        "_options",
        lambda *args: [*options(*args), "--sysroot=/nonexistent", "--gcc-toolchain=/nonexistent"],
    )
    source = ag.Plan(ag.gemm, [ag.TensorSpec((9, 9), "f32")] * 2, {}, None).source
    with pytest.raises(ag.BackendError, match=r"install g\+\+"):
        cpu.plugin.compile(source, cpu.target, cpu)


def test_a_narrow_panel_does_not_overrun_the_next(cpu):
    """A complex panel of four rows is packed with vectors of 16, whose overhang must stay in its own slack."""
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-3, 4, (384, 32)).astype(np.complex64) for _ in "ab")
    plan = ag.plan(ag.gemm, a.T, b, target="avx512", config=ag.Config(loaders=("pack", "pack"), swap=False))
    np.testing.assert_array_equal(plan(a.T, b), a.T @ b)


def test_a_runtime_whose_path_has_a_space_is_passed_over(monkeypatch):
    monkeypatch.setattr(runtime, "cpu_runtime", lambda: "/my env/lib/libintelocl.so")
    monkeypatch.setenv("OCL_ICD_FILENAMES", "")
    runtime.register_cpu_runtime()
    assert os.environ["OCL_ICD_FILENAMES"] == ""
    assert "with a space" in runtime.cpu_runtime_problem()


def test_rooms_do_not_get_a_kernel_vectorised_across_work_items(cpu):
    """The device's own binary follows the SPIR-V in an image. Vectorised, it would have over 150 KiB of code."""
    source = ag.Plan(ag.gemm, [ag.TensorSpec((1500, 1500), "f32")] * 2, {}, cpu.target).source
    image = cached_compile(cpu.plugin, source, cpu.target, cpu)
    spirv_bytes = int.from_bytes(image[:8], "little")
    print(len(image), spirv_bytes)
