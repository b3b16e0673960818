"""A Gaussian blur of a colour photograph, as two depthwise passes. Give it a file name to save the picture.

The photograph is "china.jpg" by danielbuechele (CC BY 2.0), from scikit-learn.
"""

import sys

import numpy as np
from matplotlib.image import imsave
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image

import anygemm as ag

photograph = load_sample_image("china.jpg")  # (height, width, 3) of uint8
taps = np.exp(-0.5 * (np.arange(-12, 13, dtype=np.float32) / 3) ** 2)
each_colour = np.tile(taps / taps.sum(), (3, 1))  # with groups=3, each of 3 filters sees one channel

along = ag.conv(photograph[None], each_colour[:, None, :, None], groups=3, padding="same")
blurred = ag.conv(along, each_colour[:, :, None, None], groups=3, padding="same", out_dtype="uint8")[0]

expected = gaussian_filter(photograph.astype(float), (3, 3, 0), mode="constant")
print(f"within {abs(blurred - expected).max():.2f} of SciPy's, on a scale of 255")
assert abs(blurred - expected).max() < 0.51
if len(sys.argv) > 1:
    imsave(sys.argv[1], blurred)
