"""A quantised linear layer: int8 operands, exact int32 sums, and the scales, bias and ReLU in the epilogue."""

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep


def quantise(values):
    """One scale for each row."""
    scale = abs(values).max(axis=1) / 127
    return np.rint(values / scale[:, None]).astype(np.int8), scale


def dequantise(acc, x_scale, w_scale, bias, out_scale):
    y = ep.relu(acc * x_scale * w_scale + bias)
    return y, y / out_scale  # the second is stored as int8, which rounds and saturates


generator = np.random.default_rng(0)
x, w, bias = (generator.standard_normal(shape, dtype=np.float32) for shape in ((64, 512), (256, 512), 256))
(x8, x_scale), (w8, w_scale) = quantise(x), quantise(w)

inputs = {"x_scale": x_scale[:, None], "w_scale": w_scale, "bias": bias, "out_scale": 0.5}
y, y8 = ag.gemm(x8, w8.T, epilogue=dequantise, epilogue_inputs=inputs, out_dtype=(np.float32, np.int8))

exact = np.maximum(x @ w.T + bias, 0)
error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
print(f"quantisation error {error:.2%}; {np.mean(y8 == 127):.2%} of the int8 outputs saturate")
assert error < 0.02
np.testing.assert_array_equal(y8, np.clip(np.rint(y / 0.5), -128, 127))
