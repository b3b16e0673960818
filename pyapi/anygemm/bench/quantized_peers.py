"""Other libraries' products with 4-bit weights. Each gets the same codes, which have 8 added, and the same scales."""

import ctypes
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from anygemm import get_num_threads
from anygemm.conformance.accuracy import Array

from .contest import Run, installed

_GGML_F32, _GGML_Q4_0 = 0, 2


def pytorch(torch: Any, x: Any, codes: Array, scales: Array) -> Run:
    """`x` is a bf16 tensor. With any other type, its kernel for the CPU is many times slower."""
    block = codes.shape[1] // scales.shape[1]
    factors = torch.from_numpy(np.stack([scales.T, np.zeros_like(scales.T)], -1)).to(x).contiguous()
    if x.is_cuda:
        pairs = torch.from_numpy(codes[:, 0::2] << 4 | codes[:, 1::2]).to(x.device)
        return partial(torch._weight_int4pack_mm, x, torch._convert_weight_to_int4pack(pairs, 8), block, factors)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes).int(), 1)
    return partial(torch._weight_int4pack_mm_for_cpu, x, packed, block, factors)


def on_host(x: Array, codes: Array, scales: Array, rounds_x: bool) -> Iterator[tuple[str, Run]]:
    """Those that are installed. With `rounds_x` they may round `x` to 8 bits."""
    if torch := installed("torch"):
        yield "PyTorch", pytorch(torch, torch.from_numpy(x).bfloat16(), codes, scales)
    if (onnx := installed("onnx")) and (runtime := installed("onnxruntime")):
        yield "ONNX Runtime", _onnx_runtime(onnx, runtime, x, codes, scales, rounds_x)
    if rounds_x and codes.shape[1] == 32 * scales.shape[1] and (path := os.environ.get("ANYGEMM_GGML")):
        yield "ggml", _ggml(ctypes.CDLL(path), x, codes, scales)


def _onnx_runtime(onnx: Any, runtime: Any, x: Array, codes: Array, scales: Array, rounds_x: bool) -> Run:
    (n, k), blocks, helper = codes.shape, scales.shape[1], onnx.helper
    settings = {"K": k, "N": n, "bits": 4, "block_size": k // blocks, "accuracy_level": 4 if rounds_x else 0}
    node = helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **settings)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(n, blocks, -1)
    weights = [onnx.numpy_helper.from_array(*each) for each in ((packed, "codes"), (scales, "scales"))]
    inputs, outputs = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    domains = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", inputs, outputs, weights)
    model, options = helper.make_model(graph, opset_imports=domains, ir_version=10), runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    return partial(runtime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x})


class _GgmlSettings(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def _ggml(library: ctypes.CDLL, x: Array, codes: Array, scales: Array) -> Run:
    """Its plain Q4_0 product."""

    def call(name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def tensor(kind: int, rows: int, contents: Array) -> ctypes.c_void_p:
        made = call("new_tensor_2d", context, kind, ctypes.c_int64(x.shape[1]), ctypes.c_int64(rows))
        ctypes.memmove(call("get_data", made), contents.tobytes(), contents.nbytes)
        return made

    halves = codes.reshape(-1, 2, 16)
    blocks = np.hstack([scales.astype(np.float16).reshape(-1, 1).view(np.uint8), halves[:, 0] | halves[:, 1] << 4])
    memory = np.empty(blocks.nbytes + 4 * len(x) * len(codes) + 2 * x.nbytes + 2**22, np.uint8)
    context = call("init", _GgmlSettings(memory.nbytes, memory.ctypes.data, False))
    graph = call("new_graph", context)
    product = call("mul_mat", context, tensor(_GGML_Q4_0, len(codes), blocks), tensor(_GGML_F32, len(x), x))
    call("build_forward_expand", graph, product)
    scratch = np.empty(x.nbytes + 2**20, np.uint8)

    def run(keep: Array = memory) -> None:
        for_call = call("init", _GgmlSettings(scratch.nbytes, scratch.ctypes.data, False))
        call("graph_compute_with_ctx", for_call, graph, get_num_threads())
        call("free", for_call)

    return run
