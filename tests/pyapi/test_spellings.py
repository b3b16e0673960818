"""Names may be typed in any case and in their usual spellings, and a wrong guess gets the right name."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm.planning.request import Request
from anygemm_builder.model.dtypes import as_dtype

ONES = np.ones((8, 8), np.float32)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bf16", "BF16 BFloat16 torch.bfloat16 bfloat_16"),
        ("f16", "fp16 FP16 F16 Half np.float16 torch.half e"),
        ("f32", "fp32 Float32 SINGLE <f4 f"),
        ("f64", "FP64 Double float FLOAT f8 d"),
        ("e4m3fn", "FP8 E4M3 fp8_e4m3 float8_e4m3fn"),
        ("int8", "INT8 s8 b"),
        ("uint8", "UInt8 B"),
        ("complex64", "C64 F"),
    ],
)
def test_types(name, spellings):
    assert {as_dtype(each).name for each in spellings.split()} == {name}


@pytest.mark.parametrize("text", ["", ",", "(,", "I8", "F8", "TF32", "torch.float", "float8_e4m3", "other.f32"])
def test_a_type_that_is_unknown_or_could_be_two_is_refused(text):
    with pytest.raises(ag.ArgumentTypeError):
        ag.TensorSpec(1, text)


@pytest.mark.parametrize(
    ("name", "spellings"), [("sm90", "SM90 sm_90 sm_90a 9.0 H100 Hopper"), ("avx512", "AVX-512"), ("xe-hpc", "Xe_HPC")]
)
def test_targets(name, spellings):
    assert {ag.CollectiveBuilder(each).target for each in spellings.split()} == {ag.CollectiveBuilder(name).target}


def test_devices_and_back_ends(device):
    held, name = ag.to_device(ONES, str(device).upper()), device.backend.upper()
    assert held.device is device and device in ag.devices(name)
    assert ag.plan(ag.gemm, held, held, backend=name, device=device.kind.upper()).device is device
    assert ag.Plan(ag.gemm, (ONES, ONES), {"backend": name}, device.target).target == device.target


@pytest.mark.parametrize(
    ("operation", "shape", "typed", "plain"),
    [
        (
            ag.gemm,
            (8, 8),
            {"precision": "TF32", "epilogue": "GELU-tanh"},
            {"precision": "tf32", "epilogue": "gelu_tanh"},
        ),
        (ag.gemm, (8, 8), {"precision": "3xTF32", "out_dtype": "FP16"}, {"precision": "tf32x3", "out_dtype": "f16"}),
        (ag.nearest, (8, 8), {"metric": "Inner Product"}, {"metric": "inner_product"}),
        (ag.nearest, (8, 8), {"metric": "L2"}, {"metric": "euclidean"}),
        (ag.conv, (8, 8, 8), {"padding": "SAME"}, {"padding": "same"}),
        (ag.convolve2d, (8, 8), {"mode": "Valid"}, {"mode": "valid"}),
    ],
)
def test_options(operation, shape, typed, plain):
    operands = (ag.TensorSpec(shape, "f32"),) * 2
    found, expected = (ag.Plan(operation, operands, keywords, "sm90") for keywords in (typed, plain))
    assert found.problem == expected.problem
    assert found.__getstate__() == expected.__getstate__()


def test_a_repeated_call_does_not_read_its_names_again(monkeypatch):
    typed = {"device": "CPU", "backend": "Auto", "precision": "IEEE", "out_dtype": "FP32"}
    ag.gemm(ONES, ONES, **typed)
    monkeypatch.delattr(Request, "respelled")
    assert (ag.gemm(ONES, ONES, **typed) == 8).all()


@pytest.mark.parametrize(
    ("guess", "name"),
    [("matmul", "gemm"), ("bmm", "gemm"), ("Linear", "gemm"), ("conv2d", "conv"), ("cdist", "nearest")],
)
def test_a_guess_is_told_the_real_name(guess, name):
    assert pickle.loads(b"canygemm.matmul\ngemm\n.") is ag.gemm  # as an old pickle names it
    assert not hasattr(ag, guess)
    with pytest.raises(ag.Error, match=rf"use anygemm\.{name}\("):
        getattr(ag, guess)


def test_an_imported_guess_is_told_too():
    from anygemm import matmul

    with pytest.raises(AttributeError, match=r"use anygemm\.gemm"):
        matmul(ONES, ONES)


def test_a_missing_epilogue_function_lists_the_others():
    with pytest.raises(AttributeError, match=r"no attribute 'softplus'; it has .*sigmoid"):
        _ = ag.epilogue.softplus
