"""What a schedule derives from a packed operand. The first call that needs it makes it, and the operand keeps it."""

from anygemm import _core
from anygemm.arrays import transfer
from anygemm.arrays.packed import Packed
from anygemm.arrays.untraced import untraced
from anygemm.backends import room
from anygemm.backends.protocol import Device, Stream
from anygemm.compilation import kernels
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.model.dtypes import U8
from anygemm_builder.model.tensors import TensorSpec


class Keeper:
    """Runs a schedule's `setup` once for each packed operand, and gives the address of the memory that it filled."""

    def __init__(self, device: Device, schedule: Schedule) -> None:
        self._device, self._size = device, schedule.kept_bytes
        self._setup = kernels.program(device, Schedule(schedule.setup))
        launches = ((each.source, each.params, each.slots) for each in schedule.setup)
        self._key = repr((device, schedule.kept_bytes, *launches))  # a string keeps its hash

    def __call__(self, operand: Packed) -> int:
        memory = operand._store.derived.get(self._key) or self._derive(operand)
        return memory.address

    @untraced
    def _derive(self, operand: Packed) -> _core.View:
        room.require({"the rearranged operand": self._size}, self._device, "pass the plain array")
        memory = transfer.allocate(TensorSpec(self._size, U8), self._device, Stream())
        self._setup.run(_core.Arguments(str, (None, operand), 0, 0), 0, True, 0, memory.address)
        return operand._store.derived.setdefault(self._key, memory)  # of threads that race, all use the first one's
