"""`to_device` and `from_pointer`."""

import numbers
from collections.abc import Iterable

from anygemm import _core
from anygemm.backends.protocol import HOST, Stream
from anygemm_builder.model.errors import ArgumentError, Error
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .array import Array
from .libraries import NUMPY, library_of
from .placement import DeviceLike, chosen_stream, device_holding, device_named
from .untraced import untraced


def _on_host(array: object) -> _core.View:
    try:
        library = library_of(array)
        view = library.view(array)
    except Error as error:
        raise type(error)(f"array cannot be used: {error}") from None
    if view.memory == HOST:
        return view
    source = device_holding(view.memory, "array")
    chosen = chosen_stream(source)
    stream = chosen or library.current_stream(array, source)
    library.acquire(array, source, stream, chosen is not None)
    return NUMPY.view(transfer.to_numpy(view, source, stream))


def to_host(array: object) -> transfer.NumpyArray:
    """Any array as a NumPy array. It is copied only if it is on a device."""
    return transfer.host_array(_on_host(array))


@untraced
def to_device(array: object, device: DeviceLike) -> Array:
    """Copies any supported array to a device, keeping the order of its axes in memory. Returns when that is done."""
    destination = device_named(device)
    return Array(transfer.upload(_on_host(array), destination, chosen_stream(destination) or Stream()), destination)


def from_pointer(
    address: int,
    shape: Iterable[int] | int,
    dtype: object,
    *,
    byte_strides: Iterable[int] | None = None,
    device: DeviceLike,
    owner: object = None,
) -> Array:
    """An array over memory that `device` can reach. Nothing is copied; `owner` lives as long as the array does."""
    spec, holder = TensorSpec(shape, dtype, byte_strides=byte_strides), device_named(device)
    lowest = 1 if spec.nbytes else 0  # only an empty array may have a null pointer
    if not isinstance(address, numbers.Integral) or not lowest <= address < 2**64:
        raise ArgumentError(f"address must be a non-null pointer, given as an integer, not {address!r}")
    if address % spec.dtype.size:
        raise ArgumentError(f"address {address:#x} must be a multiple of {spec.dtype}'s {spec.dtype.size} bytes")
    return Array(
        _core.View(int(address), spec.dtype.code, spec.shape, spec.byte_strides, holder.memory, owner=owner), holder
    )
