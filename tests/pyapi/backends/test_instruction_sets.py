import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.backends.instruction_sets import capped

X86 = {"sse4_2", "avx", "avx2", "fma", "avx_vnni", "avx512f", "avx512bw", "avx512_vnni", "avx512_bf16", "amx_int8"}


@pytest.mark.parametrize(
    ("highest", "left"),
    [
        ("sse4", {"sse4_2"}),
        ("AVX2", {"sse4_2", "avx", "avx2", "fma"}),
        ("AVX-512", X86 - {"avx512_vnni", "avx512_bf16", "amx_int8"}),
        ("avx512_bf16", X86 - {"amx_int8"}),
        ("amx", X86),
    ],
)
def test_a_cap_leaves_the_features_up_to_it(highest, left):
    assert capped(X86, highest, is_arm=False) == left


def test_an_unknown_cap_is_refused_with_the_names():
    with pytest.raises(ag.ArgumentError, match=r"ANYGEMM_MAX_ISA 'avx2'.*'dotprod'"):
        capped({"asimd"}, "avx2", is_arm=True)


@pytest.mark.parametrize(
    ("width", "features", "dtype", "atom"),
    [
        (32, ["avx2"], "int8", "avx2"),
        (32, ["avx2", "avx_vnni", "avx512_vnni"], "uint8", "avx_vnni"),
        (64, ["avx2", "avx512bw"], "int16", "avx512bw"),
        (64, ["avx512bw", "avx512_vnni", "amx_int8"], "int8", "amx_int8"),
        (64, ["avx512bw", "avx512_bf16"], "bf16", "avx512_bf16"),
        (64, ["avx512bw", "avx512_bf16"], "f16", "vector"),
        (16, ["asimddp", "i8mm"], "int8", "i8mm"),
        (16, ["asimddp"], "bf16", "vector"),
    ],
)
def test_a_large_product_gets_the_fastest_instruction(width, features, dtype, atom):
    spec, target = ag.TensorSpec((2048, 2048), dtype), ag.Target(kind="cpu", vector_bytes=width, features=features)
    assert ag.Plan(ag.gemm, (spec, spec), {}, target).config.atom == atom


def test_a_plan_for_another_processor_runs_without_its_instructions(cpu):
    a, b = np.ones((2, 200, 200), ml_dtypes.bfloat16)
    plan = ag.Plan(ag.gemm, (a, b), {}, ag.Target(kind="cpu", vector_bytes=16, features=["bf16"]))
    assert plan.config.atom == "bf16"
    assert (plan(a, b) == 200).all()
