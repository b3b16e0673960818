"""Device arrays for tuning to run on, so that it touches none of the caller's."""

from functools import lru_cache
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.arrays.lists import ArrayList, table_of
from anygemm.arrays.quantized_bytes import typical_bytes
from anygemm.backends.protocol import Device, Stream
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.quantized import QuantizedArgument
from anygemm_builder.model.tensors import ArrayArgument, TensorSpec
from anygemm_builder.operations.grouped.lists import Layouts, ListArgument

from .blueprint import Blueprint
from .request import Objects


@lru_cache(maxsize=4)
def _random_block(dtype: DType, seed: int) -> transfer.NumpyArray:
    values = np.random.default_rng(seed).standard_normal(2**20, np.float32)
    return (values if dtype.is_inexact else 20 * abs(values)).astype(dtype.numpy)


def arguments_like(blueprint: Blueprint, numbers: Objects, device: Device) -> _core.Arguments:
    """Arguments for the blueprint's kernels: the planned numbers, and new arrays of the planned layouts."""
    posed, objects = blueprint.posed, list(numbers)
    arrays = {each.position: each for each in blueprint.described if isinstance(each, ArrayArgument)}
    for at, result in zip(blueprint.output_positions, posed.results, strict=True):
        arrays.setdefault(at, ListArgument.of(at, result) if isinstance(result, Layouts) else ArrayArgument(at, result))
    contents = blueprint.request.operation.typical_contents(posed)
    for position, array in arrays.items():
        if isinstance(array, ListArgument):
            codes = list(map(typical_bytes, array.layouts.storages))
            objects[position] = _list_like(position, array.layouts, device, codes or contents.get(position))
        elif isinstance(array, QuantizedArgument):
            objects[position] = _array_like(array, device, typical_bytes(array.storage))
        else:
            objects[position] = _array_like(array, device, contents.get(position))
    first = table_of(posed.table, objects, device, Stream()) if posed.table else objects[0]
    return _core.Arguments(blueprint.request.name_of, (first, *objects[1:]), 0, 0)


def random_memory(size: int, dtype: DType, device: Device) -> _core.View:
    return _array_like(ArrayArgument(1, TensorSpec(size // dtype.size, dtype)), device, None)


def _list_like(position: int, layouts: Layouts, device: Device, contents: list[Any] | None) -> ArrayList:
    entries = []
    for group in range(1 if layouts.shared else len(layouts.rows)):
        entry = ArrayArgument(position, layouts.spec(group), layouts.alignment)
        entries.append(_array_like(entry, device, contents[group] if contents else None))
    return ArrayList(layouts.name, entries, len(layouts.rows))


def _array_like(array: ArrayArgument, device: Device, contents: transfer.NumpyArray | None) -> _core.View:
    """An array of the same layout and alignment. Without `contents` it is random, as zeros run too fast."""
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
