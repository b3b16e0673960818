"""Chooses the device for a call: compute follows the data."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence

from anygemm import _core
from anygemm.backends import registry
from anygemm.backends.protocol import HOST, Device, Memory, Stream
from anygemm_builder.model.errors import ArgumentTypeError, PlacementError

from .foreign import is_instance

DeviceLike = Device | int | str | None


def _best(candidates: Sequence[Device]) -> Device:
    return max(candidates, key=lambda device: device.target.compute_units * device.target.clock_hz)


def _of_kind(kind: str, backend: str) -> Iterator[Device]:
    """The devices of a kind, by falling priority. A back end is woken only when its turn comes."""
    for each in sorted(registry.backends(), key=lambda each: -each.priority):
        if kind in each.kinds and each.name in registry.names(backend):
            yield from (device for device in registry.devices(each.name) if device.kind == kind)


def default_device(backend: str = "auto") -> Device:
    """The device for host arrays: a CPU device that reads them in place, or else the best other device."""
    in_place = (device for device in _of_kind("cpu", backend) if device.reads_host_memory)
    if cpu := next(in_place, None) or next(_of_kind("cpu", backend), None):
        return cpu
    if others := registry.devices(backend):
        return _best(others)
    raise registry.unavailable("device to run on", registry.names(backend))


def device_named(given: DeviceLike, backend: str = "auto") -> Device:
    """The device that a `device=` argument names. It must belong to `backend`."""
    if isinstance(given, Device):
        found = given
    elif isinstance(given, numbers.Integral) and not isinstance(given, bool):
        found = registry.device_numbered(int(given), backend)
    elif given is None:
        found = default_device(backend)
    else:
        found = _described(given, backend)
    if found.backend not in registry.names(backend):
        raise PlacementError(f"device {found!r} does not belong to backend={backend!r}; leave one of the two out")
    return found


def _described(given: object, backend: str) -> Device:
    """The device that a string names, or a device object of PyTorch or dpctl."""
    # PyTorch's and dpctl's device objects are taken by their names.
    text = getattr(given, "filter_string", str(given) if type(given).__name__ == "device" else given)
    if not isinstance(text, str):
        raise ArgumentTypeError(f"device must be one of anygemm.devices(), an index or a string, not {given!r}")
    if is_instance(given, "torch", "device") and sys.modules["torch"].version.hip:
        text = text.replace("cuda", "hip")  # PyTorch keeps CUDA's name on ROCm
    text = registry.spelled(text)
    if text in ("cpu", "gpu"):
        if not any(_of_kind(text, backend)):
            raise registry.unavailable(f"{text} device", registry.names(backend))
        return _best(list(_of_kind(text, backend))) if text == "gpu" else default_device(backend)
    if text.isdecimal() and len(text) < 10:
        return registry.device_numbered(int(text), backend)
    name, _, index = text.partition(":")
    if name in registry.names() and ((index.isdecimal() and len(index) < 10) or text == name):
        return registry.device_numbered(int(index or 0), name)
    for each in registry.backends():
        if found := each.select(text) or each.select(text.lower()):
            return found
    raise PlacementError(f"there is no device {text!r}; the devices are {registry.devices()}")


def device_holding(memory: Memory, name: str) -> Device:
    """The device that owns a memory. An error calls the array in that memory by `name`."""
    owners = [backend.name for backend in registry.backends() if backend.memory_type == memory[0]]
    for device in (device for owner in owners for device in registry.devices(owner)):
        if device.memory == memory:
            return device
    if owners:
        raise registry.unavailable(f"device for {name}, which is on DLPack device {memory}", owners)
    raise PlacementError(f"{name} is on DLPack device {memory}, which no back end reaches; move it to the host")


def device_of(view: _core.View, name: str) -> Device:
    """The device that holds an array, or for a host array the default one."""
    return default_device() if view.memory == HOST else device_holding(view.memory, name)


def chosen_stream(device: Device) -> Stream | None:
    """The `stream=` of the call that this thread is making, for copies that are made while its arrays are read."""
    given = _core.chosen_stream()
    return None if given is None else device.plugin.stream(given, device)


def place(memories: Mapping[str, Memory], backend: str, device: DeviceLike) -> Device:
    """The device that a call runs on. `memories` says where each of its arrays is, by name."""
    holders = {name: device_holding(memory, name) for name, memory in memories.items() if memory != HOST}
    if not holders:
        return device_named(device, backend)
    name, holder = next(iter(holders.items()))
    for other_name, other in holders.items():
        if other is not holder:
            raise PlacementError(
                f"{name} is on {holder!r}, but {other_name} is on {other!r}; move one with anygemm.to_device"
            )
    # A kind or a back end names no device in particular, so the arrays may settle which.
    loose = device is None or (isinstance(device, str) and device in (holder.kind, holder.backend))
    if holder.backend not in registry.names(backend) or not (loose or device_named(device, backend) is holder):
        asked = f"backend={backend!r}" if loose else f"device={device!r}"
        raise PlacementError(f"{name} is on {holder!r}, but {asked} was asked for; move it with anygemm.to_device")
    return holder
