"""Every CUDA mainloop compiles, uses the instructions that it should, and does not spill. No GPU is needed."""

import re
from dataclasses import replace

import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.bench import suite
from anygemm.bench.convolution import Layer
from anygemm.bench.grouped import Experts, Ragged
from anygemm.bench.products import Product
from anygemm_builder.model.dtypes import BF16, as_dtype
from anygemm_builder.model.quantized import FORMATS, QuantizedSpec
from anygemm_cuda.runtime import nvrtc
from anygemm_cuda.targets import NAMED

SM80 = ag.Config(mainloop="sm80")
TMA_LOAD, TMA_STORE = "cp.async.bulk.tensor.3d.shared", "cp.async.bulk.tensor.3d.global"


def planned(target, dtype, layout="nt", shape=(4096, 4096, 4096), **keywords):
    (m, n, k), size = shape, as_dtype(dtype).size
    a = ag.TensorSpec((m, k), dtype, byte_strides=(size, m * size) if layout[0] == "t" else None)
    b = ag.TensorSpec((k, n), dtype, byte_strides=(size, k * size) if layout[1] == "t" else None)
    return ag.Plan(ag.gemm, (a, b), keywords, target)


def assert_compiles_to(plan, *instructions):
    compiled = nvrtc.compile_source(plan.source, int(plan.target.name[2:]))
    ptx = compiled.ptx.decode()
    assert [each for each in instructions if not re.search(each, ptx)] == []
    assert " 0 bytes stack frame, 0 bytes spill stores" in compiled.log
    assert "Performance Loss" not in compiled.log  # the assembler had to serialise the matrix instructions
    assert "warning" not in compiled.log
    return ptx


@pytest.mark.parametrize(("dtype", "layout"), [("bf16", "nt"), ("bf16", "nn"), ("f16", "tn"), ("f16", "tt")])
def test_sm90_in_each_layout(dtype, layout):
    transposes = f"{int(layout[0] == 't')}, {int(layout[1] == 'n')};"
    wgmma = rf"wgmma\.mma_async\S+k16\.f32\.{dtype}\.{dtype}.*{transposes}"
    assert_compiles_to(planned("sm90", dtype, layout), wgmma, TMA_LOAD, TMA_STORE, "setmaxnreg")


@pytest.mark.parametrize(
    ("dtype", "keywords", "instruction"),
    [
        ("f32", {"precision": "tf32"}, r"wgmma\S+k8\.f32\.tf32\.tf32"),
        ("int8", {}, r"wgmma\S+k32\.s32\.s8\.s8"),
        ("e4m3fn", {}, r"wgmma\S+k32\.f32\.e4m3\.e4m3"),
        ("f64", {}, r"mma\.sync\.aligned\.m16n8k8\S+f64"),
        ("f32", {}, r"mma\.sync\.aligned\.m16n8k8\S+f64"),
        ("complex128", {}, r"mma\.sync\.aligned\.m16n8k8\S+f64"),
        ("f32", {"precision": "tf32x3"}, r"wgmma\S+tf32.*\}, \{%r"),
        ("bf16", {"config": ag.Config(schedule="stream_k", tile=(128, 256, 64))}, r"ld\.acquire\.gpu"),
        ("bf16", {"config": ag.Config(mainloop="sm90", loaders=("cp_async", "registers"))}, r"cp\.async\.mbarrier"),
        ("bf16", {"config": ag.Config(cluster=(2, 1), schedule="pingpong")}, "multicast"),
        ("bf16", {"bias": ag.TensorSpec(4096, "bf16"), "epilogue": "gelu_tanh"}, r"ex2\.approx"),
        ("bf16", {"epilogue": lambda acc: ep.regions(acc, [3072], ["sigmoid", "tanh"])}, r"rcp\.approx"),
    ],
)
def test_other_kernels_for_hopper(dtype, keywords, instruction):
    assert_compiles_to(planned("sm90", dtype, **keywords), instruction)


@pytest.mark.parametrize(
    ("target", "dtype", "layout", "keywords", "instruction"),
    [
        ("sm80", "bf16", "nt", {}, r"m16n8k16\S+bf16"),
        ("sm86", "f16", "tn", {}, r"ldmatrix\S+trans"),
        ("sm89", "int8", "nt", {}, r"m16n8k32\S+s8"),
        ("sm80", "f64", "nn", {}, r"m8n8k4\S+f64"),
        ("sm100", "f32", "tt", {"precision": "tf32"}, r"m16n8k8\S+tf32"),
        ("sm120", "bf16", "nn", {}, r"m16n8k16\S+bf16"),
        ("sm90", "bf16", "nt", {"config": SM80}, r"m16n8k16\S+bf16"),
    ],
)
def test_sm80(target, dtype, layout, keywords, instruction):
    assert_compiles_to(planned(target, dtype, layout, **keywords), r"mma\.sync", instruction, r"cp\.async\.cg")


@pytest.mark.parametrize(("target", "dtype"), [("sm90", "f32"), ("sm75", "bf16"), ("sm80", "complex64")])
def test_universal(target, dtype):
    ptx = assert_compiles_to(planned(target, dtype, "nn", config=ag.Config(mainloop="universal")), r"fma\.rn\.f32")
    assert not re.search(r"\bmma\.|wgmma|\.f64", ptx)


@pytest.mark.parametrize(
    ("target", "dtype", "layout", "atom", "instruction"),
    [
        ("sm90", "bf16", "nn", "mma", r"m16n8k16\S+bf16"),
        ("sm75", "f16", "nt", "mma_sm75", r"m16n8k8\S+f16"),
        ("sm75", "uint8", "tn", "mma_sm75", r"m8n8k16\S+u8\.u8"),
        ("sm75", "f16", "nn", "mma_sm70", r"m8n8k4\S+f16"),
    ],
)
def test_universal_with_the_matrix_atom(target, dtype, layout, atom, instruction):
    plan = planned(target, dtype, layout, config=ag.Config(mainloop="universal", atom=atom))
    assert_compiles_to(plan, instruction, r"ld\.shared\.v4")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4097, 4095, 4093), (2048, 50257, 768), (256, 256, 65536)])
def test_awkward_shapes_still_reach_the_matrix_units(shape):
    plan = planned("sm90", "bf16", "nn", shape)
    plan.compile()
    assert_compiles_to(plan, "wgmma")


@pytest.mark.parametrize("target", NAMED)
def test_each_generation_gets_its_mainloop_within_its_limits(target):
    facts = planned(target, "f16").explain().facts
    assert facts["config"]["mainloop"] == {"sm70": "universal", "sm75": "universal", "sm90": "sm90"}.get(target, "sm80")
    assert facts["launches"][0]["shared_bytes"] <= NAMED[target].shared_bytes


def test_sm70_says_which_nvrtc_it_needs():
    with pytest.raises(ag.BackendError, match=r"\[cuda12\]"):
        planned("sm70", "f16").compile()


@pytest.mark.parametrize(
    ("workload", "instructions"),
    [
        (Ragged(1000, 1024, BF16), ["wgmma", r"ld\.global\.v4\.u32"]),
        (Ragged(1000, 1024, BF16, scatter_add=True), ["wgmma", r"red\.global\.add\.noftz\.v4\.bf16x2"]),
        (Experts(16, 1024, 2048, 4096, BF16), ["wgmma", TMA_LOAD]),
    ],
    ids=str,
)
def test_grouped(workload, instructions):
    assert_compiles_to(workload.plan(None, "sm90"), *instructions)


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_gather_and_scatter_add(target):
    rows, out = ag.TensorSpec(16384, "int64"), ag.TensorSpec((4096, 2048), "f32")
    operands = ag.TensorSpec((4096, 4096), "bf16"), ag.TensorSpec((16, 4096, 2048), "bf16")
    keywords = {"offsets": ag.TensorSpec(16, "int32"), "gather": rows, "scatter": rows, "accumulate": True, "out": out}
    assert_compiles_to(ag.Plan(ag.grouped_gemm, operands, keywords, target), "mma", r"cp\.async\.cg", r"red\.global")


def test_ordered_sums_into_several_arrays():
    a, b, out = ([ag.TensorSpec(shape, "f32")] * 2 for shape in ((30, 16), (16, 70), (30, 70)))
    plan = ag.Plan(ag.grouped_gemm, (a, b), {"out": out, "accumulate": True, "deterministic": True}, "sm90")
    plan.compile()
    assert "add the products in order" in plan.explain()


def test_a_pair_gets_a_tile_that_holds_both_halves():
    a, b = ag.TensorSpec((300, 40), "f32"), ag.TensorSpec((40, 200), "f32")
    plan = ag.Plan(ag.gemm, (a, ag.Pair(b, b)), {"epilogue": gated, "config": ag.Config(mainloop="sm90")}, "sm90")
    assert plan.config.tile[1] == 128


@pytest.mark.slow
@pytest.mark.parametrize("workload", [*suite("nearest", "gpu")[:3], *suite("conv", "gpu")], ids=str)
def test_nearest_and_convolution(workload):
    plan = workload.plan(None, "sm90")
    plan.compile()
    assert_compiles_to(plan, "wgmma" if plan.config.atom == "wgmma" else r"mma|fma\.rn")


def test_a_gram_matrix_is_mirrored():
    plan = Product(4096, 4096, 4096, BF16, "nt", gram=True).plan(None, "sm90")
    assert plan.config.schedule == "triangle"
    assert_compiles_to(plan, "wgmma")


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_1x1_layer_is_a_plain_product_and_others_use_im2col(channels_first):
    layer = Layer(64, 28, 128, 128, 3, BF16, channels_first=channels_first)
    assert "Im2colLoader" in layer.plan(None, "sm90").source
    plan = replace(layer, taps=1).plan(None, "sm90")
    assert "Window" not in plan.source
    assert len(plan.explain().facts["launches"]) == 1


def gated(first, second):
    return ag.epilogue.silu(first) * second


def reduced(acc):
    return acc, ag.epilogue.logsumexp(acc), ag.epilogue.argmax(acc, -2)


SQUARE = ag.TensorSpec((4096, 4096), "bf16")


@pytest.mark.parametrize(("target", "instruction"), [("sm90", "wgmma"), ("sm80", r"mma\.sync")])
@pytest.mark.parametrize(
    ("operation", "b", "keywords"),
    [
        (ag.gemm, ag.Pair(SQUARE, SQUARE), {"epilogue": gated}),
        (ag.gemm, SQUARE, {"epilogue": reduced}),
        (ag.nearest, SQUARE, {"k": 10}),
    ],
)
def test_pairs_reductions_and_shortlists(target, instruction, operation, b, keywords):
    assert_compiles_to(ag.Plan(operation, (SQUARE, b), keywords, target), instruction)


def quantized(format, rows, block=None, turned=True):
    return QuantizedSpec(replace(FORMATS[format], block=block or FORMATS[format].block), (rows, 4096), turned)


@pytest.mark.parametrize(
    ("target", "a", "b", "instruction"),
    [
        ("sm90", ag.TensorSpec((1, 4096), "bf16"), quantized("int4", 4096), r"mma\.sync"),
        ("sm90", ag.TensorSpec((4096, 4096), "f16"), quantized("nvfp4", 4096), r"wgmma.*\}, \{%r"),
        ("sm90", quantized("e4m3fn", 4096, (1, 128), False), quantized("e4m3fn", 4096, (128, 128)), r"wgmma\S+e4m3"),
        ("sm80", ag.TensorSpec((512, 4096), "bf16"), quantized("int4", 4096), r"cp\.async\.cg"),
        ("sm89", quantized("int8", 4096, turned=False), quantized("int8", 4096), r"m16n8k32\S+s8"),
        ("sm75", ag.TensorSpec((512, 4096), "f16"), quantized("mxfp8", 4096), r"mma\.sync"),
    ],
)
def test_quantized_operands(target, a, b, instruction):
    assert_compiles_to(ag.Plan(ag.gemm, (a, b), {}, target), instruction)


def test_codes_are_loaded_only_by_a_power_of_two_of_warps():
    config = ag.Config(mainloop="sm80", tile=(96, 64, 128), block=(32, 64), loaders=("cp_async", "codes"), swap=False)
    with pytest.raises(ag.ConfigError, match="power of two"):
        ag.plan(ag.gemm, ag.TensorSpec((256, 4096), "bf16"), quantized("int8", 4096), target="sm90", config=config)


def test_a_grouped_product_stores_whole_vectors():
    a, b, ends = ag.TensorSpec((4096, 512), "bf16"), ag.TensorSpec((8, 512, 512), "bf16"), ag.TensorSpec(8, "int32")
    keywords = {"offsets": ends, "epilogue": lambda acc: (ep.gelu(acc), acc), "config": ag.Config(tile=(128, 256, 64))}
    ptx = assert_compiles_to(ag.Plan(ag.grouped_gemm, (a, b), keywords, "sm90"))
    assert ptx.count("st.global.v4") == ptx.count("ld.shared.v4") > 0
    assert "div.rn" not in ptx
