"""The whole library on 64-bit Arm, under qemu. That checks results, and says nothing of speed."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import anygemm as ag
from anygemm import conformance
from anygemm_builder.codegen.emitter import include_directory

COMPILER = "aarch64-linux-gnu-g++"
NEON = ag.Target("neon", kind="cpu", compute_units=2, vector_bytes=16, features=("asimddp", "i8mm", "bf16"))

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def on_arm(private_build):
    """Builds anygemm for Arm. Returns a function that runs one of its commands on an emulated processor."""
    python = Path(os.environ["ANYGEMM_ARM_PYTHON"])
    site = private_build(COMPILER, [python / "include/python3.11", python / "packages/pybind11/include"])

    def run(processor, arguments, program=("-m", "anygemm"), **environment):
        line = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, python / "bin/python3.11"]
        environment |= {"CXX": COMPILER, "PYTHONPATH": f"{site}:{python / 'packages'}", "OPENBLAS_CORETYPE": "armv8"}
        command = [*line, "-W", "error::UserWarning", *program, *arguments.split(), "--json"]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return json.loads(done.stdout)

    return run


def atoms_tested(facts):
    assert facts["failed"] is None
    return {each["check"].split()[0] for each in facts["tested"] if " in " in each["check"]}


def test_plain_neon(on_arm, quick_compiles):
    """Every atom runs as it is compiled for users. The stage "types" runs every kernel that "atom" would."""
    two_types = [Path(__file__).with_name("two_types.py")]
    assert on_arm("cortex-a53", "host", two_types) == ["channels", "dot", "planes", "vector"]
    stages = "".join(f" --stage {stage}" for stage in conformance.STAGES if stage not in ("atom", "repeatable"))
    facts = on_arm("cortex-a53", f"conformance --quick --atom vector{stages}", **quick_compiles)
    assert atoms_tested(facts) == {"vector"}


def test_every_extension(on_arm):
    """Each instruction runs in every type. They share the code for edges and layouts, so one takes those."""
    for atom, stages in (("asimddp", "atom --stage quantized"), ("i8mm", "atom"), ("bf16", "types")):
        assert atoms_tested(on_arm("max,sve=off", f"conformance --quick --atom {atom} --stage {stages}")) == {atom}
    for highest, atom in (("", "i8mm"), ("dotprod", "asimddp"), ("neon", "vector")):
        assert on_arm("max", "explain 512 --dtype int8", ANYGEMM_MAX_ISA=highest)["config"]["atom"] == atom


@pytest.mark.parametrize(
    ("atom", "a", "b", "instruction"),
    [
        ("vector", "f32", "f32", "fmla"),
        ("vector", "f64", "f64", "fmla"),
        ("vector", "complex64", "complex64", "fmla"),
        ("asimddp", "int8", "int8", "sdot"),
        ("asimddp", "uint8", "uint8", "udot"),
        ("i8mm", "int8", "int8", "smmla"),
        ("i8mm", "uint8", "uint8", "ummla"),
        ("i8mm", "uint8", "int8", "usmmla"),
        ("bf16", "bf16", "bf16", "bfmmla"),
    ],
)
def test_the_innermost_loop_has_the_instruction_and_does_not_spill(tmp_path, atom, a, b, instruction):
    specs = ag.TensorSpec((2048, 2048), a), ag.TensorSpec((2048, 2048), b)
    source = ag.Plan(ag.gemm, specs, {"config": ag.Config(atom=atom)}, NEON).source
    flags = "-x c++ -std=c++20 -O2 -march=armv8.2-a+dotprod+i8mm+bf16 -ffp-contract=fast -fno-strict-aliasing -c -w"
    folders = [f"-I{include_directory(package)}" for package in ("anygemm_cpu", "anygemm_builder")]
    subprocess.run([COMPILER, *flags.split(), *folders, "-o", tmp_path / "k.o", "-"], input=source.encode(), check=True)
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "k.o"], text=True)

    between_branches = re.split(r"\t(?:b|b\.\w+|[ct]bn?z)\t", listing)
    innermost = max(between_branches, key=lambda block: block.count(f"\t{instruction}\t"))
    assert innermost.count(f"\t{instruction}\t") >= 16
    assert not re.search(r"\t(?:str|stp|stur)\tq.*\[sp", innermost)
