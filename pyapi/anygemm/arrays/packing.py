"""`pack`, and the other ways to make a `Packed`."""

from typing import Any

import numpy as np

from anygemm.backends import room
from anygemm.backends.protocol import HOST, Device, Stream
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.tensors import TensorSpec

from . import transfer
from .libraries import NUMPY, library_of, view_of
from .memory import to_host
from .packed import Packed, values_in
from .placement import DeviceLike, device_named, device_of
from .quantized import QuantizedArray
from .quantized_bytes import from_bytes, to_bytes
from .untraced import untraced


@untraced
def pack(w: object, device: DeviceLike = None) -> Any:
    """Takes a snapshot of a constant operand, so that calls need not rearrange it again and again.

    Pass the result as `b`, `w` or `y`. The first call of each kind rearranges it for its kernel, and later calls reuse
    that. Later writes to the source are not seen.

    Args:
        w: An array of any supported library, or a `Quantized`.
        device: Where the snapshot is kept. The default is the device that holds `w`, or the CPU for a host array.

    Returns:
        A `Packed`. For a `Quantized`, another `Quantized`, in the layout that suits `device`.

    Example:
        >>> weight = np.float32([[1, 0], [1, -1]])
        >>> packed = ag.pack(weight)  # a layer is then ag.gemm(x, packed.T)
        >>> weight[:] = 0
        >>> packed.numpy()
        array([[ 1.,  0.],
               [ 1., -1.]], dtype=float32)
    """
    if isinstance(w, QuantizedArray):
        return _moved(w, w.device if device is None else device_named(device))
    if isinstance(w, Packed) and (device is None or device_named(device) is w.device):
        return w
    if np.isscalar(w) or isinstance(w, TensorSpec):
        raise ArgumentTypeError(f"w must be an array, not {w!r}")
    if getattr(w, "requires_grad", False):  # a snapshot is never part of a graph
        w = w.detach()  # type: ignore[attr-defined]
    view = view_of(w, "w")
    if not view.shape:
        raise ShapeError("w has no axes, but an operand needs at least one")
    destination = device_of(view, "w") if device is None else device_named(device)
    spec = transfer.dense_spec(view)
    room.require({"the snapshot": transfer.span_bytes(spec)}, destination, "pack it in blocks")
    source = NUMPY.view(to_host(w))
    if destination.reads_host_memory:
        return Packed(NUMPY.view(transfer.dense_copy(source)), destination)
    return Packed(transfer.upload(source, destination, Stream()), destination)


@untraced
def borrow(w: object) -> Packed:
    """As `pack`, but with no snapshot. The caller promises that `w` will not change while the result is in use."""
    view = view_of(w, "w")
    if not view.native:
        raise ArgumentError("w is not aligned to its element size; pass a copy")
    device = device_of(view, "w")
    if view.memory != HOST:
        device.native.wait(library_of(w).current_stream(w, device).handle)
    return Packed(view, device)


def unpickle_packed(state: dict[str, Any]) -> Any:
    """A pickle names no device, so the operand comes back on the default one."""
    return pack(values_in(state))


unpickle_packed.__module__ = "anygemm"  # the name that pickles use


def _moved(array: QuantizedArray, device: Device) -> QuantizedArray:
    """Packs a quantised array. It is a snapshot already, so it is rearranged only for another kind of device."""
    storage = array._storage.for_target(device.target)
    if storage != array._storage:
        memory = pack(to_bytes(from_bytes(to_host(array._memory), array._storage), storage), device)
    else:
        memory = borrow(array._memory) if device is array.device else pack(array._memory, device)
    return array._over(memory, memory._view, storage, array._turned, device)
