"""Blurs a colour photograph from 8 bits to 8 bits, and sharpens it. Give it a file name to save both pictures.

The photograph is "china.jpg" by danielbuechele (CC BY 2.0), from scikit-learn.
"""

import sys

import numpy as np
from matplotlib.image import imsave
from scipy.ndimage import convolve
from sklearn.datasets import load_sample_image

import anygemm as ag

photograph = load_sample_image("china.jpg")  # (height, width, 3) of uint8
taps = np.array([1, 4, 6, 4, 1], np.float32) / 16
gaussian = np.outer(taps, taps)
keywords = {"mode": "same", "boundary": "mirror", "channel_axis": -1, "out_dtype": "uint8"}

blurred = ag.convolve2d(photograph, gaussian, **keywords)


def unsharp_mask(blur, original):
    """Adds back what the blur took away. Values past 0 or 255 saturate."""
    return original + 1.5 * (original - blur)


sharpened = ag.convolve2d(
    photograph, gaussian, epilogue=unsharp_mask, epilogue_inputs={"original": photograph}, **keywords
)

exact = convolve(photograph.astype(float), gaussian[..., None], mode="mirror")
assert (blurred == np.rint(exact)).all()
assert (sharpened == np.rint(unsharp_mask(exact, photograph)).clip(0, 255)).all()
print(f"blurred and sharpened {photograph.shape} pixels, each in one kernel")
if len(sys.argv) > 1:
    imsave(sys.argv[1], np.hstack([blurred, sharpened]))
