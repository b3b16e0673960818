"""Arrays in SYCL's unified shared memory: dpnp's, and any with `__sycl_usm_array_interface__`."""

from types import SimpleNamespace
from typing import Any

from anygemm import ArgumentTypeError, PlacementError, TensorSpec
from anygemm.plugin import OWN_ARRAYS, Device, Library, Stream, View, as_dtype, dense_strides, dtypes

ONEAPI = 14
"""DLPack's device type."""


def as_stream(queue: Any) -> Stream:
    return Stream(queue.addressof_ref(), queue)


def _queue_of(array: Any) -> Any:
    import dpctl

    queue = getattr(array, "sycl_queue", None) or array.__sycl_usm_array_interface__["syclobj"]
    if isinstance(queue, dpctl.SyclQueue):
        return queue
    return dpctl.memory.as_usm_memory(
        SimpleNamespace(__sycl_usm_array_interface__=array.__sycl_usm_array_interface__)
    ).sycl_queue


def _order_manager(queue: Any) -> Any:
    """dpctl's queues are out of order. Libraries keep their own order by telling this of every event."""
    from dpctl.utils import SequentialOrderManager

    return SequentialOrderManager[queue]


class UsmArrays(Library):
    def owns(self, array: object) -> bool:
        return hasattr(array, "__sycl_usm_array_interface__")

    def view(self, array: Any) -> View:
        interface = array.__sycl_usm_array_interface__
        dtype, shape = as_dtype(interface["typestr"], "it"), interface["shape"]
        address, read_only = interface["data"]
        strides = [stride * dtype.size for stride in interface.get("strides") or dense_strides(shape, 1)]
        device = _queue_of(array).sycl_device
        if device.parent_device is not None:
            raise PlacementError("it is on a sub-device; allocate it on a whole SYCL device")
        # dpnp fills the interface's flag with the opposite meaning, so an array's own flags come first.
        writable = array.flags.writable if hasattr(getattr(array, "flags", None), "writable") else not read_only
        address += interface.get("offset", 0) * dtype.size
        return View(
            address, dtype.code, shape, strides, (ONEAPI, device.get_device_id()), writable=writable, owner=array
        )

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
        if stream.source is None:
            _order_manager(own).wait()
        elif stream.source.sycl_context != own.sycl_context:
            raise PlacementError(
                "the arrays and the queue are in different SYCL contexts; create them all on one queue"
            )
        elif pending := _order_manager(own).submitted_events:
            stream.source.submit_barrier(pending)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if stream.source is None:
            device.native.wait(stream.handle)
        else:
            done = stream.source.submit_barrier()
            _order_manager(_queue_of(array)).add_event_pair(done, done)
