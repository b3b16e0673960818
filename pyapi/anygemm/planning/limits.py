"""Refuses work that cannot fit in memory, before anything is compiled or allocated for it."""

from collections.abc import Mapping

from anygemm.arrays import transfer
from anygemm.backends import host_memory
from anygemm.backends.protocol import Device
from anygemm_builder.model.errors import OutOfMemoryError
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.operations.grouped.lists import ListArgument

from .blueprint import Blueprint

Needs = Mapping[str, float]
"""Sizes in bytes, by what they are for."""

_SMALL_BYTES = 16 * 2**20
"""Less than this is left to the allocator, which may well have it at hand."""


def require(needs: Needs, device: Device | None, way_out: str) -> None:
    """Raises unless all of `needs` fit at once in the device's memory, or with None in the host's."""
    if (total := sum(needs.values())) < _SMALL_BYTES:
        return
    if device is None or device.kind == "cpu":
        limit = host_memory.tightest()
    else:
        limit = host_memory.Limit(f"the memory of {device.name}", device.target.memory_bytes)
    if total > limit.free:
        parts = (f"{host_memory.size_text(size)} for {what}" for what, size in needs.items() if size > total / 100)
        raise OutOfMemoryError(f"this needs {' and '.join(parts)}, but {limit}; {way_out}")


def check_call(blueprint: Blueprint) -> None:
    """Checks what a call allocates: its results, its workspace, and the copies of host arrays on a device."""
    assert blueprint.device is not None
    results = _results(blueprint)
    on_device = {"workspace": blueprint.schedule.workspace_bytes} | results
    for position in blueprint.staged:
        array = blueprint.described[position]
        if isinstance(array, ArrayArgument) and not isinstance(array, ListArgument):  # a list is copied as it lies
            on_device[f"a copy of {blueprint.request.names[position]}"] = transfer.span_bytes(array.spec)
    require(on_device, blueprint.device, "compute it in blocks")
    if not blueprint.on_device:
        require(results, None, "compute it in blocks")


def check_tuning(blueprint: Blueprint) -> None:
    """Checks the scratch arrays that tuning puts in the place of every argument."""
    needs = {"workspace": blueprint.schedule.workspace_bytes} | _results(blueprint)
    for name, array in zip(blueprint.request.names, blueprint.described, strict=True):
        if isinstance(array, ListArgument):
            entries = array.layouts.specs[:1] if array.layouts.shared else array.layouts.specs
            needs[f"the stand-ins for {name}"] = sum(map(transfer.span_bytes, entries))
        elif isinstance(array, ArrayArgument):
            needs[f"a stand-in for {name}"] = transfer.span_bytes(array.spec)
    require(needs, blueprint.device, "tune a smaller problem")


def _results(blueprint: Blueprint) -> dict[str, float]:
    """The size of the results that the caller has left for the call to allocate."""
    results = zip(blueprint.output_positions, blueprint.posed.results, strict=True)
    fresh = [result for position, result in results if blueprint.described[position] is None]
    shape = getattr(fresh[0], "shape", None) if len(fresh) == 1 else None
    what = "the results" if shape is None else f"the result, of shape {shape} and type {fresh[0].dtype}"
    return {what: sum(result.nbytes for result in fresh)}
