"""The atoms of x86 that the processor would not choose, or does not have."""

import json
import subprocess
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.plugin import processor_features
from anygemm_builder.codegen.emitter import include_directory

pytestmark = pytest.mark.timeout(1800)

WITH_MODELLED_AMX = """
import sys
from anygemm.backends import instruction_sets
from anygemm.cli import main

if "amx_tile" not in (listed := instruction_sets._listed()):
    instruction_sets._listed = lambda: listed | {"amx_bf16", "amx_int8"}
sys.exit(main(%r.split()))
"""


def checks(facts, stage):
    assert facts["failed"] is None
    return {each["check"] for each in facts["tested"] if each["stage"] == stage}


@pytest.mark.parametrize(
    ("backend", "atom", "stages"),
    [
        ("sycl", "amx_int8", "atom"),
        ("host", "amx_int8", "types"),
        ("sycl", "amx_bf16", "types quantized nearest convolution"),
    ],
)
def test_amx_on_a_model_of_its_instructions(python, tmp_path, backend, atom, stages):
    model = Path(__file__).with_name("amx_model.cpp")
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", model, "-o", tmp_path / "model.so"], check=True)
    line = f"conformance --backend {backend} --atom {atom} --quick --json"
    line += "".join(f" --stage {stage}" for stage in stages.split())
    facts = json.loads(
        python(WITH_MODELLED_AMX % line, LD_PRELOAD=str(tmp_path / "model.so"), PYTHONWARNINGS="error::UserWarning")
    )
    types = ["bf16"] if atom == "amx_bf16" else ["int8", "uint8", "int8 x uint8", "uint8 x int8"]
    assert checks(facts, stages.split()[0]) >= {f"{atom} in {each}" for each in types}
    assert [each["stage"] for each in facts["passed"]] == stages.split()


@pytest.mark.parametrize(("backend", "atom"), [("sycl", "avx2"), ("sycl", "avx_vnni"), ("host", "avx_vnni")])
def test_with_a_cap_on_the_instruction_set(command, backend, atom):
    if atom not in processor_features():
        pytest.skip(f"the processor lacks {atom}")
    environment = {"ANYGEMM_MAX_ISA": atom, "PYTHONWARNINGS": "error::UserWarning"}
    facts = command(f"conformance --backend {backend} --atom {atom} --quick --stage atom", **environment)[1]
    assert f"{atom} in int8" in checks(facts, "atom")
    assert command(f"explain 512 --dtype int8 --backend {backend}", **environment)[1]["config"]["atom"] == atom


@pytest.mark.parametrize(
    ("atom", "a", "b", "instruction"),
    [
        ("vector", "f32", "f32", "prefetcht1"),
        ("avx2", "int8", "int8", "vpmaddwd"),
        ("avx512bw", "int16", "int16", "vpmaddwd"),
        ("avx_vnni", "int8", "int8", "{vex} vpdpbusd"),
        ("avx512_vnni", "uint8", "int8", "vpdpbusd"),
        ("avx512_bf16", "bf16", "bf16", "vdpbf16ps"),
        ("amx_bf16", "bf16", "bf16", "tdpbf16ps"),
        ("amx_int8", "int8", "int8", "tdpbssd"),
        ("amx_int8", "int8", "uint8", "tdpbsud"),
        ("amx_int8", "uint8", "int8", "tdpbusd"),
        ("amx_int8", "uint8", "uint8", "tdpbuud"),
    ],
)
def test_the_instruction_is_in_the_machine_code(tmp_path, python, atom, a, b, instruction):
    """Both compilers are asked for a processor that has them all, so this holds on any machine."""
    width = 32 if atom in ("avx2", "avx_vnni") else 64
    target = ag.Target(kind="cpu", vector_bytes=width, features=[atom])
    specs = ag.TensorSpec((512, 512), a), ag.TensorSpec((512, 512), b)
    (tmp_path / "kernel.cpp").write_text(ag.Plan(ag.gemm, specs, {"config": ag.Config(atom=atom)}, target).source)

    folders = [f"-I{include_directory(package)}" for package in ("anygemm_cpu", "anygemm_builder")]
    march = "-march=alderlake" if width == 32 else "-march=sapphirerapids"
    subprocess.run(["g++", "-std=c++20", "-O1", march, "-c", *folders, "kernel.cpp"], cwd=tmp_path, check=True)
    script = f"""
import anygemm as ag
device = ag.devices("sycl")[0]
image = device.plugin.compile(open("{tmp_path}/kernel.cpp").read(), device.target, device)
binary = image[8 + int.from_bytes(image[:8], "little") :]  # an ELF file that holds an object file
open("{tmp_path}/sycl.o", "wb").write(binary[binary.index(b"\\x7fELF", 1) :])
"""
    python(script, CL_CONFIG_CPU_TARGET_ARCH="core-avx2" if width == 32 else "sapphirerapids")
    for name in ("kernel.o", "sycl.o"):
        assert f"\t{instruction} " in subprocess.check_output(["objdump", "-d", tmp_path / name], text=True), name
