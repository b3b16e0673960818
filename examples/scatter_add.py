"""A thousand products of different sizes, each added into some rows of one matrix, in one call."""

import numpy as np

import anygemm as ag

generator = np.random.default_rng(0)
sizes = generator.integers(10, 129, (1000, 3))
a = [generator.standard_normal((m, k), np.float32) for m, _, k in sizes]
b = [generator.standard_normal((k, n), np.float32) for _, n, k in sizes]
rows = [generator.integers(0, 4096, m) for m, _, _ in sizes]  # they may repeat, within a group and between groups

total = np.zeros((4096, 128), np.float32)
ag.grouped_gemm(a, b, scatter=rows, out=total, accumulate=True)

expected = np.zeros((4096, 128))
for x, y, where in zip(a, b, rows, strict=True):
    np.add.at(expected[:, : y.shape[1]], where, x @ y)
np.testing.assert_allclose(total, expected, atol=1e-3)

# To do it again and again, bind the arrays: each run is then just the launch.
plan = ag.plan(ag.grouped_gemm, a, b, scatter=rows, out=total, accumulate=True)
run = plan.bind(a, b, scatter=rows, out=total)
run()
np.testing.assert_allclose(total, 2 * expected, atol=1e-3)
print(plan.problem)
