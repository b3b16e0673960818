"""The smallest convolution: a 16x10 array with padded rows, and an 8x1 kernel that runs down its columns."""

import numpy as np

import anygemm as ag

# 16 rows of 10 values. Each row starts 16 values, or 64 bytes, after the last: that distance is the pitch.
buffer = np.zeros((16, 16), np.float32)
image = buffer[:, :10]
image[...] = np.arange(160).reshape(16, 10)
taps = np.full(8, 1 / 8, np.float32)

from_numpy = ag.convolve2d(
    image,  # (height, width). The pitch is in its strides, and no alignment is needed
    taps[:, None],  # 8 high and 1 wide; taps[None, :] would run along the rows
    "same",  # the result has the image's shape; "full" gives 23x10, and "valid" 9x10
)
np.testing.assert_allclose(from_numpy[:, 0], np.convolve(image[:, 0], taps, "same"))

# The same, when all you have is what cudaMallocPitch and cudaStreamCreate gave you.
device = (ag.devices("cuda") or ag.devices())[0]
memory = ag.to_device(buffer, device)  # stands in for your allocation
pointer, pitch_in_bytes = memory.address, 64
stream = 0 if device.backend == "cuda" else None  # a cudaStream_t as an integer; 0 is the default stream

wrapped = ag.from_pointer(
    pointer,  # the address of the first value
    (16, 10),  # rows, and values in each: the padding does not count
    "f32",
    byte_strides=(pitch_in_bytes, 4),  # from one row to the next, and from one value to the next
    device=device,  # where the memory is
    owner=memory,  # optional: kept alive for as long as the array
)
on_device = ag.convolve2d(wrapped, ag.to_device(taps[:, None], device), "same", stream=stream)
np.testing.assert_allclose(on_device.numpy(), from_numpy)
print(from_numpy[:, 0])
