"""Device arrays for tuning to run on, so that it touches none of the caller's."""

from functools import lru_cache

import numpy as np

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.backends.protocol import Device, Stream
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec


@lru_cache(maxsize=4)
def _random_block(dtype: DType, seed: int) -> transfer.NumpyArray:
    values = np.random.default_rng(seed).standard_normal(2**20, np.float32)
    return (values if dtype.is_inexact else 20 * abs(values)).astype(dtype.numpy)


def array_like(array: ArrayArgument, device: Device, contents: transfer.NumpyArray | None = None) -> _core.View:
    """Of the same layout and alignment. Without `contents` it is random, as zeros run faster than real data."""
    spec = array.spec
    size = transfer.span_bytes(spec) + 2 * 16
    memory = transfer.allocate(TensorSpec(size, "uint8"), device, Stream())
    block = _random_block(spec.dtype, array.position)
    for start in range(0, size, block.nbytes):
        device.native.copy(0, memory.address + start, block.ctypes.data, min(block.nbytes, size - start))
    below = transfer.bytes_below(spec)
    address = memory.address + below + (array.alignment - below) % 16
    if contents is not None:
        laid_out = np.zeros(transfer.span_bytes(spec), np.uint8)
        np.ndarray(spec.shape, spec.dtype.numpy, laid_out, below, spec.byte_strides)[...] = contents
        device.native.copy(0, address - below, laid_out.ctypes.data, laid_out.nbytes)
    return _core.View(address, spec.dtype.code, spec.shape, spec.byte_strides, device.memory, owner=memory)
