"""Questions for the NVIDIA driver, asked through cuda-bindings. Only `synchronize` needs a context."""

import ctypes
import importlib
from typing import Any

from anygemm import ArgumentError, BackendError, Target
from anygemm_cuda.targets import cuda_target

INSTALL = 'install anygemm with the extra for your CUDA: pip install ".[cuda13]", or ".[cuda12]"'
# If both versions of NVRTC are installed, cuda-bindings loads the newer.
INSTALL_12 = (
    'run `pip uninstall nvidia-cuda-nvrtc`, then `pip install ".[cuda12]"`, which brings nvidia-cuda-nvrtc-cu12'
)


def bindings(module: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{module}")
    except ImportError:
        raise BackendError(f"NVRTC and cuda-bindings are missing; {INSTALL}") from None


def checked(result: tuple[Any, ...]) -> Any:
    """Every binding returns a status, and then its results."""
    status, *values = result
    if status != 0:
        raise BackendError(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def driver_version() -> int:
    """As CUDA counts: 13000 for 13.0."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError(
            f"no NVIDIA driver was found (libcuda.so.1); with an NVIDIA GPU, install driver 580 or later, and {INSTALL}"
        ) from None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def find_targets() -> list[Target]:
    cuda = bindings("driver")
    (status,) = cuda.cuInit(0)
    if status != 0:
        raise BackendError(
            f"the NVIDIA driver reported {status.name}; check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "and that this process was not forked from one that had used CUDA"
        )
    return [_target(cuda, checked(cuda.cuDeviceGet(ordinal))) for ordinal in range(checked(cuda.cuDeviceGetCount()))]


def _target(cuda: Any, device: Any) -> Target:
    def attribute(name: str) -> int:
        return int(
            checked(cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        )

    return cuda_target(
        checked(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        units=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=attribute("L2_CACHE_SIZE"),
        memory_bytes=checked(cuda.cuDeviceTotalMem(device)),
        clock_hz=attribute("CLOCK_RATE") * 1e3,
        bandwidth=attribute("MEMORY_CLOCK_RATE") * 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4 or 2e11,
    )


def ordinal_holding(address: int) -> int:
    cuda = bindings("driver")
    checked(cuda.cuInit(0))
    status, ordinal = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status != 0:
        raise ArgumentError(f"its address {address:#x} is not CUDA memory")
    return int(ordinal)


def is_capturing(stream_handle: int) -> bool:
    failed, status = bindings("driver").cuStreamIsCapturing(stream_handle)
    return bool(failed == 0 and status != 0)  # a thread that has no context yet is capturing nothing


def synchronize(ordinal: int) -> bool:
    cuda = bindings("driver")
    failed, device = cuda.cuDeviceGet(ordinal)
    if failed != 0:  # the process has forked, and nothing runs in this one
        return True
    checked(cuda.cuCtxPushCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device))))
    (status,) = cuda.cuCtxSynchronize()
    cuda.cuCtxPopCurrent()
    cuda.cuDevicePrimaryCtxRelease(device)
    return bool(status != cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
