"""The constructors, and the recipes in the manual, against the packages that define each format."""

import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import anygemm as ag

PAGE = Path(__file__).parents[2] / "docs/quantized.md"


@pytest.fixture(autouse=True)
def references(monkeypatch):
    folder = Path(os.environ["ANYGEMM_REFERENCES"])
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder), str(folder / "dependent")])
    torch.manual_seed(0)
    return folder


@pytest.fixture(scope="module")
def recipes():
    names = {"np": np, "ag": ag}
    exec(re.findall(r"^```python\n(def unpacked.*?)^```", PAGE.read_text(), re.M | re.S)[0], names)
    return SimpleNamespace(**names)


def assert_same(q, expected, dtype="f32"):
    found = q.dequantize(dtype)
    found = found.float().numpy() if isinstance(found, torch.Tensor) else found.astype(np.float32)
    np.testing.assert_array_equal(found, expected.float().numpy())


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("bits", "group", "act_order"), [(4, 128, False), (4, 32, True), (8, 64, True), (4, -1, False)]
)
def test_gptq(references, bits, group, act_order):
    """Only this one module of the package works without its CUDA extension."""
    layer = runpy.run_path(references / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer = layer(bits, group, 352, 64, False, weight_dtype=torch.float32)
    layer.qweight, layer.scales = words(*layer.qweight.shape), torch.rand(layer.scales.shape).half().float()
    layer.qzeros = words(*layer.qzeros.shape) & ~0x11111111  # its layers disagree on a zero of all ones
    if act_order:
        layer.g_idx = layer.g_idx[torch.randperm(352)]
    q = ag.Quantized.from_gptq(layer.qweight, layer.qzeros, layer.scales.half(), layer.g_idx, bits=bits)
    assert_same(q, layer(torch.eye(352)).T)


def test_awq(references):
    dequantize = runpy.run_path(references / "awq/utils/packing_utils.py")["dequantize_gemm"]
    arrays = words(256, 6), words(2, 6), torch.rand(2, 48).half()
    assert_same(ag.Quantized.from_awq(*arrays), dequantize(*arrays, 4, 128).T, "f16")


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, False)])
def test_compressed_tensors(recipes, bits, symmetric):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="group", group_size=32)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": torch.randn(21, 96), "weight_scale": torch.rand(21, 3) / 2 + 0.01}
    if not symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, (21, 3), dtype=torch.int8)
    stored = Compressor.compress(state, scheme)
    arrays = (stored[f"weight_{name}"] for name in ("packed", "scale", "shape"))
    q = recipes.from_compressed_tensors(*arrays, bits, 32, stored.get("weight_zero_point"))
    assert_same(q, Compressor.decompress(stored, scheme)["weight"])


def test_compressed_tensors_nvfp4(recipes):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    packed, scale = torch.randint(0, 256, (20, 32), dtype=torch.uint8), (99 * torch.rand(20, 4)).to(torch.float8_e4m3fn)
    values, divisor = unpack_fp4_from_uint8(packed, 20, 64, torch.float32), torch.tensor([2345.6])
    arguments = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    expected = dequantize(values, scale.float(), args=arguments, dtype=torch.float32, global_scale=divisor)
    assert_same(recipes.from_compressed_nvfp4(packed, scale, divisor), expected)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed")])
def test_matmul_nbits(recipes, bits, zeros):
    import onnx
    import onnxruntime

    rng, (n, k, block) = np.random.default_rng(0), (24, 72, 32)
    given = {"b": rng.integers(0, 256, (n, 3, block * bits // 8), np.uint8), "scales": rng.random((n, 3), np.float32)}
    if zeros:
        packed = rng.integers(0, 256, (n, -(-3 * bits // 8)), np.uint8)
        given["zeros"] = packed if zeros == "packed" else 15 * rng.random((n, 3), np.float32)
    helper = onnx.helper
    node = helper.make_node(
        "MatMulNBits", ["x", *given], ["y"], domain="com.microsoft", K=k, N=n, bits=bits, block_size=block
    )
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph(
        [node], "product", *ends, [onnx.numpy_helper.from_array(x, name) for name, x in given.items()]
    )
    domains = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=domains, ir_version=10).SerializeToString()
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": np.eye(k, dtype=np.float32)})
    q = recipes.from_matmul_nbits(given["b"], given["scales"], n, k, bits, block, given.get("zeros"))
    np.testing.assert_allclose(q.dequantize(), expected.T, rtol=1e-6, atol=2e-6 if zeros == "floats" else 0)


@pytest.mark.parametrize(
    ("k", "nested", "kind"), [(256, False, "nf4"), (256, True, "nf4"), (80, True, "nf4"), (64, False, "fp4")]
)
def test_bitsandbytes(recipes, k, nested, kind):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(torch.randn(300, k), blocksize=64, compress_statistics=nested, quant_type=kind)
    assert_same(recipes.from_bitsandbytes(packed, state), dequantize_4bit(packed, state))


@pytest.mark.parametrize(("element", "format"), [("e2m1", "mxfp4"), ("e4m3fn", "mxfp8"), ("e5m2", None)])
def test_mx(recipes, element, format):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    w = torch.randn(40, 96) * torch.logspace(-20, 20, 40)[:, None]
    theirs = MXTensor.to_mx(w, torch.float4_e2m1fn_x2 if element == "e2m1" else getattr(torch, f"float8_{element}"))
    assert_same(recipes.from_mx(theirs.qdata, theirs.scale, element), theirs.dequantize(torch.float32))
    if format:
        assert_same(ag.quantize(w, format), theirs.dequantize(torch.float32))


def test_nvfp4(recipes):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    w = torch.randn(40, 96) / 50
    theirs = NVFP4Tensor.to_nvfp4(w, per_tensor_scale=per_tensor_amax_to_scale(w.abs().max()))
    expected = theirs.dequantize(torch.float32)
    assert_same(recipes.from_nvfp4(theirs.qdata, theirs.scale, theirs.per_tensor_scale), expected)
    assert_same(ag.quantize(w, "nvfp4"), expected)


def test_block_fp8(recipes):
    """transformers takes only whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, scale = (99 * torch.randn(256, 384)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(2, 3)
    expected = Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32)
    assert_same(recipes.from_block_fp8(weight, scale), expected)
    assert_same(recipes.from_block_fp8(weight[:192, :300], scale), expected[:192, :300])
