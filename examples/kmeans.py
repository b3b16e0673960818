"""k-means on handwritten digits, with `nearest` as its assignment step. Give it a file name to draw the centres.

The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak, from scikit-learn.
"""

import io
import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import anygemm as ag

digits = load_digits().data
start = digits[:10] + np.random.default_rng(0).uniform(-0.5, 0.5, (10, 64))  # the noise leaves no exact ties

centres, labels = start, None
while True:
    found, distances = ag.nearest(digits, centres, metric="sqeuclidean")
    if np.array_equal(found, labels):
        break
    labels, members = found, found == np.arange(10)[:, None]
    centres = ag.gemm(members, digits) / members.sum(1, keepdims=True)

reference = KMeans(10, init=start, n_init=1, tol=0).fit(digits)
np.testing.assert_array_equal(labels, reference.labels_)
print(f"the same labels as scikit-learn; inertia {distances.sum():.1f} against its {reference.inertia_:.1f}")

figure = Figure(figsize=(8, 1), layout="constrained")
for axes, centre in zip(figure.subplots(1, 10), centres, strict=True):
    axes.imshow(centre.reshape(8, 8), cmap="gray_r")
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else io.BytesIO())
