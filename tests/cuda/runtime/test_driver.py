"""What is said when the driver will not do. No GPU is needed."""

import ctypes
import sys
from types import ModuleType, SimpleNamespace

import pytest

import anygemm as ag
from anygemm_cuda.backend import CudaBackend
from anygemm_cuda.runtime import driver, nvrtc


def test_a_missing_driver_says_what_to_install(monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *args, **keywords: load(name.replace("libcuda.", "absent."), *args, **keywords)
    )
    with pytest.raises(ag.BackendError, match="install driver 580"):
        CudaBackend().find_devices()


def test_an_old_driver_says_what_to_install(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: 12040)
    with pytest.raises(ag.BackendError, match=r"supports CUDA 12.*driver 580.*nvidia-cuda-nvrtc-cu12"):
        CudaBackend().find_devices()


def test_an_old_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc, "bindings", lambda module: SimpleNamespace(nvrtcVersion=lambda: (0, 12, 1)))
    with pytest.raises(ag.BackendError, match=r"NVRTC 12.1 is too old, and 12.3 or later.*cuda12"):
        nvrtc.version.__wrapped__()


def test_memory_can_be_freed_while_an_array_library_is_being_imported(monkeypatch):
    for name in ("torch", "cupy"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    monkeypatch.setattr(CudaBackend, "synchronize", staticmethod(lambda index: True))
    assert CudaBackend().drain(SimpleNamespace(index=0))
