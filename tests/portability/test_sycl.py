"""SYCL beyond Intel's CPU runtime: PoCL, and the standard alone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anygemm as ag
from anygemm_builder.codegen.emitter import include_directory


@pytest.fixture
def pocl(command):
    """PoCL's device, and the environment in which a process sees it."""
    root = Path(os.environ["ANYGEMM_POCL"])
    environment = {"OCL_ICD_FILENAMES": str(root / "lib/libpocl.so.2"), "PATH": f"{os.environ['PATH']}:{root / 'bin'}"}
    devices = command("devices", **environment)[1]["devices"]
    (device,) = (each["device"] for each in devices if each["name"].startswith("cpu-"))
    return device, environment


@pytest.mark.parametrize("stages", ["launch barrier copies gemm edges", "atom epilogue grouped nearest convolution"])
def test_pocl(command, pocl, stages):
    device, environment = pocl
    options = "".join(f" --stage {stage}" for stage in stages.split())
    if "launch" not in stages:
        options += " --atom vector"
    status, facts = command(f"conformance --device {device} --quick{options}", **environment)
    assert (status, facts["failed"]) == (0, None)
    assert {each["stage"] for each in facts["passed"]} == set(stages.split())


def test_every_atom_on_pocl(pocl):
    device, environment = pocl
    script = [sys.executable, Path(__file__).with_name("two_types.py"), device]
    printed = subprocess.check_output(script, env=os.environ | environment)
    assert {"vector", "dot", "scalar", "planes", "channels"} <= set(json.loads(printed))


def test_only_the_entry_point_and_intels_atom_use_extensions(cpu):
    headers = [*include_directory().rglob("*.hpp"), *include_directory("anygemm_sycl").rglob("*.hpp")]
    assert "kernel.hpp" in [each.name for each in headers]
    foreign = re.compile(r"sycl::ext|ext_oneapi|__spirv|SYCL_EXT|intel|<sycl/(?!sycl\.hpp)")
    assert [each.name for each in headers if foreign.search(each.read_text())] == ["intel.hpp", "entry.hpp"]


def test_the_headers_compile_with_a_standard_entry_point(cpu):
    operands, out = (ag.TensorSpec((64, 64), "f32"), ag.TensorSpec((2, 64, 64), "f32")), ag.TensorSpec((64, 64), "f32")
    keywords = {"offsets": [1, 2], "accumulate": True, "out": out, "epilogue": ag.epilogue.sqrt}
    source = ag.Plan(ag.grouped_gemm, operands, keywords, "xe-hpg").source
    source, includes = re.subn("#include <anygemm/entry.hpp>", "", source)
    standard = """
void submit(sycl::queue queue, Params params) {
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<Packet<u32, 4>, 1> memory(Config::kSharedBytes / 16, handler);
    handler.parallel_for(sycl::nd_range<1>(Config::kItems, Config::kItems), [=](sycl::nd_item<1> item) {
      Kernel::run(params, Group(item, Config::kItems, &memory[0]));
    });
  });
}"""
    # This compiler hands back only kernels of its own kind, so an empty one stands beside the standard one.
    kind = "SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<1>))"
    own = f'extern "C" SYCL_EXTERNAL {kind}'
    source, entry_points = re.subn(r"AG_ENTRY_POINT.*", f"{standard}\n{own} void anygemm_kernel(Params) {{}}", source)
    assert (includes, entry_points) == (1, 1)
    assert cpu.plugin.compile(source, cpu.target, cpu)


def test_a_system_opencl_loader_that_is_loaded_first_leaves_a_cpu_device(python):
    """PoCL's folder has ocl-icd, which does not read the variable that names Intel's runtime."""
    loader = Path(os.environ["ANYGEMM_POCL"], "lib/libOpenCL.so.1")
    script = f"""
import ctypes
ctypes.CDLL({str(loader)!r}, ctypes.RTLD_GLOBAL)
import anygemm as ag
print(ag.gemm([[2.0]], [[3.0]], device="cpu"))
"""
    assert python(script, OCL_ICD_VENDORS=os.devnull) == "[[6.]]\n"
