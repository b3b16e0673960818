"""Refuses work that cannot fit in memory, before anything is compiled or allocated for it."""

from anygemm.arrays import transfer
from anygemm.backends import room
from anygemm_builder.model.tensors import ArrayArgument
from anygemm_builder.operations.grouped.lists import ListArgument

from .blueprint import Blueprint


def check_call(blueprint: Blueprint) -> None:
    """Checks what a call allocates: its results, its workspace, and the copies of host arrays on a device."""
    assert blueprint.device is not None
    on_device = {"workspace": blueprint.schedule.workspace_bytes} | blueprint.new_results()
    for position in blueprint.staged:
        array = blueprint.described[position]
        if isinstance(array, ArrayArgument) and not isinstance(array, ListArgument):  # a list is copied as it lies
            on_device[f"a copy of {blueprint.request.names[position]}"] = transfer.span_bytes(array.spec)
    room.require(on_device, blueprint.device, "compute it in blocks")


def check_tuning(blueprint: Blueprint) -> None:
    """Checks the scratch arrays that tuning puts in the place of every argument."""
    needs = {"workspace": blueprint.schedule.workspace_bytes} | blueprint.new_results()
    for name, array in zip(blueprint.request.names, blueprint.described, strict=True):
        if isinstance(array, ListArgument):
            entries = array.layouts.specs[:1] if array.layouts.shared else array.layouts.specs
            needs[f"the stand-ins for {name}"] = sum(map(transfer.span_bytes, entries))
        elif isinstance(array, ArrayArgument):
            needs[f"a stand-in for {name}"] = transfer.span_bytes(array.spec)
    room.require(needs, blueprint.device, "tune a smaller problem")
