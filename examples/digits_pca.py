"""Principal components of scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository)."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import anygemm as ag

pixels = load_digits().data
centred = pixels - pixels.mean(axis=0)

covariance = ag.gemm(centred.T, centred, alpha=1 / (len(pixels) - 1))  # the transpose is not copied
variances, axes = np.linalg.eigh(covariance)
variances, axes = variances[::-1], axes[:, ::-1]
scores = ag.gemm(centred, axes[:, :2])  # nor is this reversed, strided view

print(f"two components explain {variances[:2].sum() / variances.sum():.1%} of the variance")
reference = PCA(2, svd_solver="full").fit_transform(pixels)
np.testing.assert_allclose(abs(scores), abs(reference), atol=1e-8)  # each axis has an arbitrary sign
