"""Devices through the HIP runtime; compiling through hipRTC."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from anygemm import Target
from anygemm.plugin import Device, Mainloop, UniversalGpu, UniversalMatrix
from anygemm_gpu.backend import GpuBackend
from anygemm_gpu.cupy_arrays import ROCM, Cupy

from .runtime import code_objects, hiprtc
from .runtime.driver import Driver
from .targets import ALIASES, NAMED, REGISTERS, architecture_of, atoms_of


class HipBackend(GpuBackend):
    interface = 1
    name = "hip"
    package = "anygemm_hip"
    memory_type = ROCM
    libraries = (Cupy(ROCM),)
    target_aliases = ALIASES

    @cached_property
    def _driver(self) -> Driver:
        return Driver(self.native_library())

    def find_targets(self) -> Sequence[Target]:
        return self._driver.targets()

    def targets(self) -> Mapping[str, Target]:
        return NAMED

    def mainloops(self, target: Target) -> Sequence[Mainloop]:
        architecture = architecture_of(target)
        # On CDNA, larger blocks or deeper slabs of the scalar atom spill.
        scalar = (
            UniversalGpu(registers=target.registers, slab_bytes=32)
            if architecture.startswith("gfx9")
            else UniversalGpu()
        )
        atoms = atoms_of(architecture)
        return (UniversalMatrix(atoms, REGISTERS), scalar) if atoms else (scalar,)

    def compiler_identity(self, target: Target, device: Device | None) -> str:
        return repr((hiprtc.identity(), hiprtc.options(architecture_of(device.target if device else target))))

    def compile(self, source: str, target: Target, device: Device | None) -> bytes:
        architecture = architecture_of(device.target if device else target)
        return hiprtc.compile_source(source, architecture, self.include_directories())

    def intermediate(self, form: str, source: str, target: Target) -> bytes:
        if form != "isa":
            return super().intermediate(form, source, target)
        return code_objects.listing(self.compile(source, target, None), architecture_of(target)).encode()

    def is_capturing(self, handle: int) -> bool:
        return self._driver.is_capturing(handle)

    def synchronize(self, ordinal: int) -> bool:
        return self._driver.synchronize(ordinal)
