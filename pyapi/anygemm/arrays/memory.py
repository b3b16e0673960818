"""`to_device` and `from_pointer`."""

import numbers
from collections.abc import Iterable

from anygemm import _core
from anygemm.backends.protocol import HOST, Stream
from anygemm_builder.model.errors import ArgumentError
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .array import Array
from .libraries import NUMPY, library_of, view_of
from .placement import DeviceLike, chosen_stream, device_holding, device_named
from .untraced import untraced


def _on_host(array: object, name: str = "array") -> _core.View:
    view = view_of(array, name)
    if view.memory == HOST:
        return view
    library, source = library_of(array), device_holding(view.memory, name)
    chosen = chosen_stream(source)
    stream = chosen or library.current_stream(array, source)
    library.acquire(array, source, stream, chosen is not None)
    return NUMPY.view(transfer.to_numpy(view, source, stream))


def to_host(array: object, name: str = "array") -> transfer.NumpyArray:
    """Any array as a NumPy array. It is copied only if it is on a device. An error calls it by `name`."""
    return transfer.host_array(_on_host(array, name))


@untraced
def to_device(array: object, device: DeviceLike) -> Array:
    """Copies an array to a device, and returns when the copy is complete.

    Args:
        array: An array of any supported library, on any device. The copy keeps the order of its axes in memory.
        device: "cpu", "gpu", a name such as "cuda:0", or one of `devices()`.

    Returns:
        An `Array`. Operations on it run on its device, and leave their results there.

    Example:
        >>> ag.to_device(np.ones((2, 3), np.float32), "cpu")
        <anygemm.Array of f32, shape (2, 3), on ...>
    """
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
    """Wraps memory that a device can reach as an `Array`. Nothing is copied.

    Args:
        address: The address of the first element, as an integer. It must be a multiple of the element's size.
        shape: The extent of each axis.
        dtype: The type of the elements, such as "f32" or `np.float32`.
        byte_strides: The distance in bytes between neighbours along each axis. The default is row-major.
        device: The device that can read the memory, named as for `to_device`.
        owner: An object that keeps the memory valid. It is kept alive for as long as the array is.

    Example:
        >>> whole = ag.to_device(np.float32([1, 2, 3, 4]), "cpu")
        >>> ag.from_pointer(whole.address, (2, 2), "f32", device=whole.device, owner=whole).numpy()
        array([[1., 2.],
               [3., 4.]], dtype=float32)
    """
    spec, holder = TensorSpec(shape, dtype, byte_strides=byte_strides), device_named(device)
    lowest = 1 if spec.nbytes else 0  # only an empty array may have a null pointer
    if not isinstance(address, numbers.Integral) or not lowest <= address < 2**64:
        raise ArgumentError(f"address must be a non-null pointer, given as an integer, not {address!r}")
    if address % spec.dtype.size:
        raise ArgumentError(f"address {address:#x} must be a multiple of {spec.dtype}'s {spec.dtype.size} bytes")
    return Array(
        _core.View(int(address), spec.dtype.code, spec.shape, spec.byte_strides, holder.memory, owner=owner), holder
    )
