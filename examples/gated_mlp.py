"""The gated MLP of a language model, in two kernels. Neither the gate nor the up projection is ever stored."""

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep

rng = np.random.default_rng(0)
x = rng.standard_normal((100, 256), np.float32)
gate, up, down = (rng.standard_normal(shape, np.float32) / 16 for shape in ((704, 256), (704, 256), (256, 704)))


def swiglu(g, u):
    return ep.silu(g) * u


hidden = ag.gemm(x, ag.Pair(gate.T, up.T), epilogue=swiglu)
y = ag.gemm(hidden, down.T, c=x)  # with the residual

expected = x + swiglu(x @ gate.T, x @ up.T) @ down.T
print(f"the largest difference from NumPy is {abs(y - expected).max():.1e}")
assert np.allclose(y, expected, atol=1e-4)
