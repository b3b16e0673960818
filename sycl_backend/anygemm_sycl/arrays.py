"""Arrays in SYCL's unified shared memory: dpnp's, and any with `__sycl_usm_array_interface__`."""

import ctypes
from types import SimpleNamespace
from typing import Any

from anygemm import ArgumentTypeError, PlacementError, TensorSpec
from anygemm.plugin import OWN_ARRAYS, Device, Library, Stream, View, dense_strides, dtypes, interface_dtype

ONEAPI = 14
"""DLPack's device type."""

_CAPSULE_NAMES = (b"SyclQueueRef", b"SyclContextRef")  # a capsule points to its name, so these must stay alive
_CAPSULE_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_NEW_CAPSULE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def as_stream(queue: Any) -> Stream:
    return Stream(queue.addressof_ref(), queue)


def _spare_capsule(capsule: Any) -> Any:
    """Another capsule of the same queue or context. dpctl uses a capsule up, and the array may offer its own again."""
    name = _CAPSULE_NAME(capsule)
    for unused in _CAPSULE_NAMES:
        if name in (unused, b"used_" + unused):
            return _NEW_CAPSULE(_CAPSULE_POINTER(capsule, name), unused, None)
    raise ArgumentTypeError(f"its syclobj is a capsule named {name!r}; it must hold a SYCL queue or context")


def _queue_of(array: Any) -> Any:
    import dpctl

    if queue := getattr(array, "sycl_queue", None):
        return queue
    interface = array.__sycl_usm_array_interface__
    given = interface["syclobj"]
    if isinstance(given, dpctl.SyclQueue):
        return given
    is_capsule = type(given).__name__ == "PyCapsule"
    # dpctl finds the queue from the address, so one byte will do.
    first_byte = {"version": 1, "data": interface["data"], "shape": (1,), "typestr": "|u1"}
    first_byte["syclobj"] = _spare_capsule(given) if is_capsule else given
    try:
        return dpctl.memory.as_usm_memory(SimpleNamespace(__sycl_usm_array_interface__=first_byte)).sycl_queue
    except (ValueError, dpctl.SyclQueueCreationError) as error:
        raise ArgumentTypeError(f"its memory is not in the SYCL context of its syclobj: {error}") from None


def _keeps_own_order(array: Any) -> bool:
    """Whether the array's library uses the order manager, as dpnp does. With any other, only waiting is safe."""
    return hasattr(array, "sycl_queue")


def _order_manager(queue: Any) -> Any:
    """dpctl's queues are out of order. Libraries keep their own order by telling this of every event."""
    from dpctl.utils import SequentialOrderManager

    return SequentialOrderManager[queue]


class UsmArrays(Library):
    def owns(self, array: object) -> bool:
        return hasattr(array, "__sycl_usm_array_interface__")

    def view(self, array: Any) -> View:
        interface = array.__sycl_usm_array_interface__
        dtype, shape = interface_dtype(interface), interface["shape"]
        address, read_only = interface["data"]
        strides = [stride * dtype.size for stride in interface.get("strides") or dense_strides(shape, 1)]
        device = _queue_of(array).sycl_device
        if device.parent_device is not None:
            raise PlacementError("it is on a sub-device; allocate it on a whole SYCL device")
        # dpnp fills the interface's flag with the opposite meaning, so an array's own flags come first.
        writable = array.flags.writable if hasattr(getattr(array, "flags", None), "writable") else not read_only
        address += interface.get("offset", 0) * dtype.size
        memory, aligned = (ONEAPI, device.get_device_id()), address % dtype.size == 0
        return View(address, dtype.code, shape, strides, memory, writable=writable, native=aligned, owner=array)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        if not hasattr(like, "__array_namespace__"):
            return OWN_ARRAYS.empty(spec, like, device, Stream())
        if spec.dtype in (dtypes.BF16, *dtypes.FP8):
            raise ArgumentTypeError(f"{type(like).__name__} has no {spec.dtype}; choose another out_dtype")
        namespace = like.__array_namespace__()
        return namespace.empty(spec.shape, dtype=spec.dtype.numpy, usm_type=like.usm_type, sycl_queue=like.sycl_queue)

    def current_stream(self, array: Any, device: Device) -> Stream:
        return as_stream(_queue_of(array))

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        own = _queue_of(array)
        if not _keeps_own_order(array):
            own.wait()
        if stream.source is None:
            _order_manager(own).wait()
        elif stream.source.sycl_context != own.sycl_context:
            raise PlacementError(
                "the arrays and the queue are in different SYCL contexts; create them all on one queue"
            )
        elif pending := _order_manager(own).submitted_events:
            stream.source.submit_barrier(pending)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if stream.source is None or not _keeps_own_order(array):
            device.native.wait(stream.handle)
        else:
            done = stream.source.submit_barrier()
            _order_manager(_queue_of(array)).add_event_pair(done, done)
