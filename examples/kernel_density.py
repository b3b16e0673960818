"""A Gaussian kernel density estimate in one call. The matrix of all the distances never exists."""

import numpy as np
from sklearn.neighbors import KernelDensity

import anygemm as ag
from anygemm import epilogue as ep

rng = np.random.default_rng(0)
samples, points, width = rng.standard_normal((20_000, 8)), rng.standard_normal((500, 8)), 0.5


def log_sum_of_kernels(dots, of_points, of_samples, width):
    squared_distances = of_points + of_samples - 2 * dots
    return ep.logsumexp(-squared_distances / (2 * width**2), axis=-1)


inputs = {"of_points": (points**2).sum(1, keepdims=True), "of_samples": (samples**2).sum(1), "width": width}
sums = ag.gemm(points, samples.T, epilogue=log_sum_of_kernels, epilogue_inputs=inputs)
log_density = sums - np.log(len(samples)) - samples.shape[1] * np.log(width * np.sqrt(2 * np.pi))

expected = KernelDensity(bandwidth=width).fit(samples).score_samples(points)
print(f"the largest difference from scikit-learn is {abs(log_density - expected).max():.1e}")
assert np.allclose(log_density, expected)
