"""Devices through dpctl; compiling through the SYCL runtime's own compiler."""

import ctypes
import os
import platform
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from importlib import metadata
from typing import Any

from anygemm import BackendError, PlacementError, Target
from anygemm.plugin import (
    Backend,
    Device,
    Mainloop,
    Stream,
    UniversalGpu,
    UniversalMatrix,
    backend_status,
    processor_features,
)

from . import targets
from .arrays import ONEAPI, UsmArrays, as_stream
from .runtime import cpu_runtime_problem

_RECEIVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_WHEELS = "dpctl intel-sycl-rt intel-opencl-rt"


def _dpctl() -> Any:
    try:
        import dpctl
    except ImportError as error:
        if platform.machine() != "x86_64":
            raise BackendError(f"Intel's SYCL wheels exist only for x86-64, and this is {platform.machine()}") from None
        raise BackendError(f"{error}; run `pip install {_WHEELS}`, then install anygemm again") from None
    return dpctl


@cache
def _runtime_version() -> str:
    try:
        return metadata.version("intel-sycl-rt")
    except metadata.PackageNotFoundError:
        return str(_dpctl().__version__)


class SyclBackend(Backend):
    interface = 1
    name = "sycl"
    priority = 1
    stoppable = True
    compiles_in_parallel = True
    package = "anygemm_sycl"
    memory_type = ONEAPI
    libraries = (UsmArrays(),)
    target_aliases = targets.ALIASES

    def find_devices(self) -> Sequence[Device]:
        if architecture := targets.capped_architecture():
            os.environ.setdefault(targets.ARCHITECTURE, architecture)
        dpctl = _dpctl()
        self.native_library()
        found = [device for device in dpctl.get_devices() if device.has_aspect_usm_device_allocations]
        if not found and (problem := cpu_runtime_problem()):
            raise BackendError(f"SYCL found no device; {problem}")
        if not found:
            raise BackendError(
                "SYCL found no device. If dpctl or dpnp queried devices before anygemm was imported, the CPU stays "
                "hidden from this process: import anygemm first. Otherwise, check ONEAPI_DEVICE_SELECTOR"
            )
        return [
            Device(
                self,
                index,
                device.name.strip(),
                self._target_of(device),
                memory=(ONEAPI, device.get_device_id()),
                token=device.addressof_ref(),
                reads_host_memory=device.is_cpu and device.has_aspect_usm_system_allocations,
                details=device,
            )
            for index, device in enumerate(found)
        ]

    def _target_of(self, device: Any) -> Target:
        if not device.is_gpu:
            return targets.target_of(device)
        native, address = ctypes.CDLL(str(self.native_library())), ctypes.c_void_p(device.addressof_ref())
        has_matrix_units = bool(native.anygemm_sycl_has_matrix_units(address))
        return targets.target_of(device, has_matrix_units, native.anygemm_sycl_generation(address))

    def targets(self) -> Mapping[str, Target]:
        return targets.NAMED

    def mainloops(self, target: Target) -> Sequence[Mainloop]:
        if target.kind == "cpu":
            return super().mainloops(target)
        # Larger blocks or deeper slabs spill on every Intel GPU.
        scalar, atoms = UniversalGpu(registers=targets.SCALAR_REGISTERS, slab_bytes=32), targets.atoms_of(target)
        return [UniversalMatrix(atoms, targets.MATRIX_REGISTERS), scalar] if atoms else [scalar]

    def select(self, text: str) -> Device | None:
        devices = backend_status(self.name).devices
        try:
            named = _dpctl().SyclDevice(text) if devices else None
        except (ValueError, _dpctl().SyclDeviceCreationError):
            return None
        return next((device for device in devices if device.details == named), None)

    def stream(self, given: Any, device: Device) -> Stream:
        if not isinstance(given, _dpctl().SyclQueue):
            raise PlacementError(f"the work is on {device!r}, so stream must be a dpctl.SyclQueue, not {given!r}")
        if given.sycl_device != device.details:
            raise PlacementError(
                f"the work is on {device!r}, but the queue is for {given.sycl_device.name}; pass device= too"
            )
        return as_stream(given)

    def _compiler_device(self, device: Device | None) -> Device:
        """The device to run the compiler on. It must be present, and for a target that is not, any device will do."""
        status = backend_status(self.name)
        if not status.devices:
            raise BackendError(f"compiling SYCL needs some SYCL device: {status.problem}")
        return device or status.devices[0]

    @staticmethod
    def _options(device: Device, target: Target) -> list[str]:
        return [
            "-std=c++20",
            "-fno-sycl-dead-args-optimization",  # arguments are set by position
            "-fno-builtin-memset",  # Intel's CPU compiler takes seconds over a long memset, and none over its loop
            f"-DAG_NATIVE_F16={int(device.details.has_aspect_fp16)}",
            f"-DAG_ON_CPU={int(target.kind == 'cpu')}",
            f"-DAG_INTEL_RUNTIME={int('Intel' in device.details.sycl_platform.vendor)}",
            f"-DAG_REGISTER_BYTES={device.target.vector_bytes if device.target.features else 0}",
            f"-DAG_SUB_GROUP_SIZE={targets.SUB_GROUP_SIZES.get(target.architecture, 0)}",
        ]

    def compiler_identity(self, target: Target, device: Device | None) -> str:
        device = self._compiler_device(device)
        about = device.details
        # Machines that share a home folder may have processors of one name, but with different features.
        hardware = (
            about.name,
            processor_features(),
            os.environ.get(targets.ARCHITECTURE),
            about.backend,
            about.driver_version,
        )
        return repr((_runtime_version(), hardware, self._options(device, target)))

    @cached_property
    def _compile(self) -> Any:
        function = ctypes.CDLL(str(self.native_library())).anygemm_sycl_compile
        function.argtypes = [
            ctypes.c_size_t,
            ctypes.c_char_p,
            ctypes.POINTER(ctypes.c_char_p),
            ctypes.c_size_t,
            ctypes.c_bool,
            _RECEIVER,
        ]
        function.restype = ctypes.c_char_p
        return function

    def compile(self, source: str, target: Target, device: Device | None) -> bytes:
        for_device = device is not None or "dpas" not in target.features
        device = self._compiler_device(device)
        device.native.require_usable()
        options = [*self._options(device, target), *(f"-I{each}" for each in self.include_directories())]
        encoded = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        images: list[bytes] = []
        receive = _RECEIVER(lambda image, size: images.append(ctypes.string_at(image, size)))
        failure = self._compile(device.token, source.encode(), encoded, len(options), for_device, receive)
        if failure:
            log = failure.decode(errors="replace")
            hint = "It reads the system's C++ headers: install g++. " if "file not found" in log else ""
            raise BackendError(f"the SYCL compiler failed. {hint}Its log:\n{log}")
        return images[0]

    def intermediate(self, form: str, source: str, target: Target) -> bytes:
        if form != "spirv":
            return super().intermediate(form, source, target)
        image = self.compile(source, target, None)
        return image[8 : 8 + int.from_bytes(image[:8], "little")]
