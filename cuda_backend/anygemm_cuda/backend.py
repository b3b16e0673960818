"""Devices through the driver; compiling through NVRTC."""

from collections.abc import Mapping, Sequence

from anygemm import BackendError, Target
from anygemm.plugin import Device, Mainloop, Registers, UniversalGpu, UniversalMatrix, matrix_atoms
from anygemm_gpu.backend import GpuBackend
from anygemm_gpu.cupy_arrays import CUDA, Cupy

from .mainloops.sm80 import Sm80
from .mainloops.sm90 import Sm90
from .mainloops.sm90_floats import Sm90Split, Sm90Wide
from .runtime import driver, nvrtc
from .runtime.arrays import CudaArrayInterface
from .targets import ALIASES, NAMED, capability_of, features_of


class CudaBackend(GpuBackend):
    interface = 1
    name = "cuda"
    package = "anygemm_cuda"
    compiles_in_parallel = True
    memory_type = CUDA
    libraries = (Cupy(CUDA), CudaArrayInterface())
    target_aliases = ALIASES

    def find_targets(self) -> Sequence[Target]:
        supported, needed = driver.driver_version() // 1000, nvrtc.version()[0]
        if supported < needed:
            raise BackendError(
                f"the NVIDIA driver supports CUDA {supported}, but NVRTC is version {needed}; install driver 580 or "
                f"later, or {driver.INSTALL_12}"
            )
        if not (targets := driver.find_targets()):
            raise BackendError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        return targets

    def targets(self) -> Mapping[str, Target]:
        return NAMED

    def mainloops(self, target: Target) -> Sequence[Mainloop]:
        capability = capability_of(target)
        atoms, registers = matrix_atoms(features_of(capability)), Registers(spare=14 if capability == 90 else 40)
        return (
            Sm90(),
            Sm90Split(),
            Sm90Wide(),
            Sm80(capability),
            *([UniversalMatrix(atoms, registers, on_request=capability >= 80)] if atoms else []),
            # The largest tile fits in 128 registers on SM90, but spills on other generations.
            UniversalGpu(spare_registers=0 if capability == 90 else 32),
        )

    def compiler_identity(self, target: Target, device: Device | None) -> str:
        return repr((nvrtc.version(), nvrtc.options(capability_of(device.target if device else target))))

    def compile(self, source: str, target: Target, device: Device | None) -> bytes:
        compiled = nvrtc.compile_source(source, capability_of(device.target if device else target))
        return compiled.cubin or compiled.ptx + b"\0"

    def intermediate(self, form: str, source: str, target: Target) -> bytes:
        if form not in ("ptx", "cubin"):
            return super().intermediate(form, source, target)
        compiled = nvrtc.compile_source(source, capability_of(target))
        return compiled.ptx if form == "ptx" else compiled.cubin

    def is_capturing(self, handle: int) -> bool:
        return driver.is_capturing(handle)

    def synchronize(self, ordinal: int) -> bool:
        return driver.synchronize(ordinal)
