"""Multiply, check, and use the rest of the BLAS form."""

import numpy as np

import anygemm as ag

generator = np.random.default_rng(0)
a = generator.standard_normal((1000, 600), dtype=np.float32)
b = generator.standard_normal((600, 800), dtype=np.float32)

d = ag.gemm(a, b)  # the first call compiles a kernel; later ones, in any process, find it cached
exact = a.astype(np.float64) @ b
error = np.linalg.norm(d - exact) / np.linalg.norm(exact)
print(f"{a.shape} @ {b.shape} -> {d.shape}, {d.dtype}; relative error {error:.1e}")
assert error < 1e-6

ag.gemm(a, b, alpha=2, c=d, beta=-1, out=d)  # d = 2 * a @ b - d, in place
np.testing.assert_allclose(d, exact, atol=1e-3)
