"""The default kernels for AMD's and Intel's GPUs compile, have the matrix instruction, and do not spill."""

import re
import subprocess

import pytest

import anygemm as ag
from anygemm import TensorSpec as Spec
from anygemm.conformance.quantized import KINDS


def call(operation, dtype):
    if operation == "gemm":
        return ag.gemm, (Spec((4096, 4096), dtype),) * 2, {}
    if operation == "grouped_gemm":
        rows, out = Spec(16384, "int64"), Spec((4096, 2048), "f32")
        keywords = {"offsets": Spec(16, "int32"), "gather": rows, "scatter": rows, "accumulate": True, "out": out}
        return ag.grouped_gemm, (Spec((4096, 4096), dtype), Spec((16, 4096, 2048), dtype)), keywords
    square = Spec((4096, 4096), dtype)
    if operation == "pair":
        return ag.gemm, (square, ag.Pair(square, square)), {"epilogue": lambda g, u: ag.epilogue.silu(g) * u}
    if operation == "reductions":
        return ag.gemm, (square, square), {"epilogue": lambda x: (ag.epilogue.logsumexp(x), ag.epilogue.argmax(x, -2))}
    if operation == "k nearest":
        return ag.nearest, (square, square), {"k": 10}
    shapes = {
        "nearest": ((100_000, 128), (1024, 128)),
        "conv": ((8, 56, 56, 64), (64, 3, 3, 64)),
        "convolve2d": ((4096, 4096), (5, 5)),
    }
    return getattr(ag, operation), tuple(Spec(shape, dtype) for shape in shapes[operation]), {}


OPERATIONS = ["gemm", "grouped_gemm", "nearest", "conv", "convolve2d"]
CALLS = [(each, dtype) for each in OPERATIONS for dtype in ("f16", "f32")]
CALLS += [("gemm", dtype) for dtype in ("bf16", "int8", "uint8")]
CALLS += [(each, "f16") for each in ("pair", "reductions", "k nearest")]


@pytest.mark.parametrize(("operation", "dtype"), [*CALLS, ("gemm", "f64")])
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_amd(target, operation, dtype):
    listing = ag.Plan(*call(operation, dtype), target).emit("isa").decode()
    notes = {name: int(value) for name, value in re.findall(r"; (\w+): (\d+)$", listing, re.MULTILINE)}
    assert notes["vgpr_spill_count"] == 0 and notes["vgpr_count"] <= 256
    is_cdna = target.startswith("gfx9")
    if operation != "convolve2d" and (is_cdna or dtype not in ("f32", "f64")):
        stored = {"int8": "i8|iu8", "uint8": "i8|iu8"}.get(dtype, dtype)
        assert len(re.findall(rf"v_{'mfma' if is_cdna else 'wmma'}_\w+\d_?({stored})", listing)) >= 4


def test_amd_fuses_the_products_terms_and_nothing_else():
    def count(pattern, dtype, **keywords):
        square = Spec((4096, 4096), dtype)
        listing = ag.Plan(ag.gemm, (square, square), keywords, "gfx942").emit("isa").decode()
        return len(re.findall(rf"v_(?:pk_)?(?:{pattern})_f32", listing))

    assert count("fma|fmac", "complex64") > 8 * count("mul", "complex64")  # those few are by alpha
    assert count("fma|fmac", "f16", epilogue=lambda acc: acc * acc + 1) == 0


def intel_listing(folder, plan, chip):
    """The compiler's messages, and the assembly."""
    (folder / "kernel.spv").write_bytes(plan.emit("spirv"))
    compiling = f"ocloc compile -spirv_input -file kernel.spv -device {chip} -output kernel -output_no_suffix"
    messages = subprocess.check_output(compiling.split(), cwd=folder, text=True)
    subprocess.check_output(f"ocloc disasm -file kernel -device {chip} -dump dump".split(), cwd=folder)
    (assembly,) = (folder / "dump").glob("*anygemm_kernel*.asm")
    return messages, assembly.read_text()


@pytest.mark.parametrize(("operation", "dtype"), CALLS)
@pytest.mark.parametrize(("target", "chip"), [("xe-lp", "tgllp"), ("xe-hpg", "acm-g10"), ("xe-hpc", "pvc")])
def test_intel(tmp_path, target, chip, operation, dtype):
    """The compiler leaves out an instruction that it does not recognise, so each one is counted."""
    plan = ag.Plan(*call(operation, dtype), target)
    messages, assembly = intel_listing(tmp_path, plan, chip)
    assert "spill" not in messages
    expected = 0
    if target != "xe-lp" and operation != "convolve2d" and dtype != "f32":
        (rows, cols), lanes = plan.config.block, 8 if target == "xe-hpg" else 16
        expected = rows // 8 * (cols // lanes) * plan.config.tile[2] // (32 if "int" in dtype else 16)
    assert assembly.count("dpas") == expected


def test_intels_compiler_does_report_spills(tmp_path):
    config = ag.Config(tile=(128, 128, 16), block=(8, 8))
    plan = ag.Plan(ag.gemm, (Spec((4096, 4096), "f32"),) * 2, {"config": config}, ag.Target())
    assert "spill" in intel_listing(tmp_path, plan, "acm-g10")[0]


def test_xe2_compiles_to_spirv_with_the_instruction():
    """This version of ocloc does not know Xe2, whose instruction is that of Xe-HPC."""
    assert b"intel_sub_group_f16_f16_matrix_mad_k16" in ag.Plan(*call("gemm", "f16"), "xe2").emit("spirv")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.element}-{kind.block[1]}")
@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "xe-hpg", "xe-hpc"])
def test_quantized_weights(tmp_path, cpu, target, kind):
    weights, _ = kind.draw(cpu, (1024, 1024))
    plan = ag.Plan(ag.gemm, (Spec((2048, 1024), "f16"), weights.T), {}, target)
    if target.startswith("gfx"):
        listing = plan.emit("isa").decode()
        assert re.search("v_mfma|v_wmma", listing) and "; vgpr_spill_count: 0" in listing
    else:
        messages, assembly = intel_listing(tmp_path, plan, {"xe-hpg": "acm-g10", "xe-hpc": "pvc"}[target])
        assert "dpas" in assembly and "spill" not in messages
