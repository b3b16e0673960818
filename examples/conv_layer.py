"""A convolutional layer with its bias and ReLU, in one kernel."""

import numpy as np

import anygemm as ag

generator = np.random.default_rng(0)
x = generator.standard_normal((4, 28, 28, 32), np.float32)  # 4 images, 28 high, 28 wide, 32 channels
w = generator.standard_normal((64, 3, 3, 32), np.float32)  # 64 output channels, each a 3x3 filter over those 32
bias = generator.standard_normal(64, np.float32)

y = ag.conv(x, w, padding="same", bias=bias, epilogue="relu")

windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
np.testing.assert_allclose(
    y, np.maximum(np.einsum("nhwcij,kijc->nhwk", windows, w, optimize=True) + bias, 0), atol=1e-3
)
print(y.shape, ag.plan(ag.conv, x, w, padding="same", bias=bias, epilogue="relu").config)
