"""The HIP back end against HIP's real headers and compiler, and on a model of its runtime."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import anygemm as ag

ROOT = Path(__file__).parent.parent.parent
SAME_ABI = """
#include <hip/hip_runtime_api.h>
#include <cstddef>
#include <type_traits>
#include "driver.hpp"
using namespace anygemm::driver;

// Both are passed alike, and if both say what they point to, that has one size too.
template <class Ours, class Theirs>
constexpr bool alike() {
  using Our = std::remove_pointer_t<Ours>;
  using Their = std::remove_pointer_t<Theirs>;
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<Our>) {
    if (sizeof(Our) != sizeof(Their) || std::is_floating_point_v<Our> != std::is_floating_point_v<Their>) return false;
  }
  return sizeof(Ours) == sizeof(Theirs) && !std::is_floating_point_v<Theirs>;
}
template <class... Ours, class... Theirs>
constexpr bool same(Function<Ours...> Api::*, hipError_t (*)(Theirs...)) { return (alike<Ours, Theirs>() && ...); }

static_assert(offsetof(DeviceProperties, memory_bytes) == offsetof(hipDeviceProp_t, totalGlobalMem));
static_assert(offsetof(DeviceProperties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));
static_assert(offsetof(PoolProperties, device) == offsetof(hipMemPoolProps, location.id));
static_assert(kOutOfMemory == hipErrorOutOfMemory && kNotReady == hipErrorNotReady);
static_assert(kCaptureUnsupported == hipErrorStreamCaptureUnsupported);
static_assert(kCaptureRelaxed == hipStreamCaptureModeRelaxed);
static_assert(kReleaseThreshold == hipMemPoolAttrReleaseThreshold && kEventDisableTiming == hipEventDisableTiming);

// C++ has overloads of this one.
constexpr hipError_t (*plainMallocFromPoolAsync)(void**, size_t, hipMemPool_t, hipStream_t) = hipMallocFromPoolAsync;
"""


def compile_with_hip(*arguments, source=None):
    hip = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", f"-I{os.environ['ANYGEMM_HIP_HEADERS']}"]
    return subprocess.run(["g++", "-std=c++17", *hip, *arguments], input=source, text=True, capture_output=True)


def test_our_declarations_agree_with_hips_headers():
    def errors(assertions):
        includes = (f"-I{ROOT / each}/native" for each in ("gpu_common", "hip_backend"))
        return compile_with_hip(*includes, "-fsyntax-only", "-xc++", "-", source=SAME_ABI + assertions).stderr

    header = (ROOT / "hip_backend/native/driver.hpp").read_text()
    functions = re.findall(r'(\w+)\{"(hip\w+)"\}', header)
    assert len(functions) == header.count("Function<")
    assertions = "".join(f"static_assert(same(&Api::{ours}, {theirs}));\n" for ours, theirs in functions)
    assert errors(assertions.replace("hipMallocFromPool", "plainMallocFromPool")) == ""
    assert "static assertion failed" in errors("static_assert(same(&Api::get_device, &::hipMalloc));")


@pytest.mark.parametrize("architecture", ["gfx9999", "", "sm90"])
def test_an_architecture_that_would_crash_hiprtc_is_refused(architecture):
    square = ag.TensorSpec((64, 64), "f32")
    plan = ag.Plan(ag.gemm, (square, square), {}, ag.Target(backend="hip", architecture=architecture))
    for compile_it in (plan.compile, lambda: plan.emit("isa")):
        with pytest.raises(ag.BackendError, match=r"cannot compile for.*gfx90a"):
            compile_it()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The environment of a ROCm whose compiler is real, and whose runtime is the model."""
    root = tmp_path_factory.mktemp("rocm")
    (root / "lib").mkdir()
    for each in Path(os.environ["ROCM_PATH"], "lib").iterdir():
        if not each.name.startswith("libamdhip64"):
            (root / "lib" / each.name).symlink_to(each)
    built = compile_with_hip(
        "-shared", "-fPIC", Path(__file__).with_name("hip_model.cpp"), "-o", root / "lib/libamdhip64.so"
    )
    assert built.stderr == ""
    return {"ROCM_PATH": str(root), "ANYGEMM_CACHE_DIR": str(root / "cache")}


def test_devices_are_described(command, model):
    first, second = (each for each in command("devices", **model)[1]["devices"] if each["backend"] == "hip")
    named = ag.CollectiveBuilder("gfx90a").target
    for field in ("architecture", "compute_units", "shared_bytes", "cache_bytes", "memory_bytes", "clock_hz"):
        assert first["target"][field] == getattr(named, field)
    assert first["target"]["bandwidth"] == pytest.approx(named.bandwidth, rel=0.05)
    assert (first["target"]["features"], second["target"]["features"]) == (["mfma", "mfma_i8_k16"], [])


def test_memory_streams_and_launches(python, model):
    script = """
import ctypes, os, numpy as np, pytest, anygemm as ag
runtime = ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so")
runtime.hipSetDevice(1)
values = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
on_device = ag.to_device(values, "hip:0")
assert (on_device.numpy() == values).all() and on_device.__dlpack_device__() == (10, 0)

class Foreign:
    __dlpack__, __dlpack_device__ = on_device.__dlpack__, on_device.__dlpack_device__

config = ag.Config(atom="scalar", tile=(32, 32, 8), block=(4, 4), split_k=1, repack=(False, False))
assert ag.gemm(Foreign(), on_device, config=config, stream=0x20000).device.backend == "hip"
with pytest.warns(ag.AtomWarning, match="mfma atom gave a wrong f32 x f32 product"):
    assert ag.plan(ag.gemm, ag.to_device(np.ones((999, 64), np.float32), "hip:0"), on_device).config.atom == "scalar"

with pytest.raises(ag.Error, match="graph"):
    ag.gemm(values, on_device, config=config, stream=0x10000)
with pytest.raises(MemoryError):
    ag.to_device(np.ones(2**25, np.float32), "hip:0")
with pytest.raises(ag.BackendError, match="cannot compile for 'gfx9999'"):
    ag.gemm(values, values, device="hip:1")
current = ctypes.c_int()
runtime.hipGetDevice(ctypes.byref(current))
assert (current.value, runtime.hipGetLastError()) == (1, 0)
"""
    product, _proof = python(script, **model).splitlines()
    device, groups, items, shared_bytes, stream = map(int, product.split()[1:])
    assert (device, groups, items, stream) == (0, 4, 64, 0x20000) and 2 * 32 * 8 * 4 <= shared_bytes < 4096


def test_the_report_goes_on_after_a_failure(command, model, tmp_path):
    status, facts = command(f"report --quick --device hip:1 --output {tmp_path}/report.md", **model)
    assert (status, [each.split()[0] for each in facts["failed"]]) == (1, ["setting", "conformance", "bench"])
    report = (tmp_path / "report.md").read_text()
    assert "- Device: A newer model (hip:1)" in report
    assert report.count("cannot compile for 'gfx9999'") == 3 and "Exit status 0" in report
