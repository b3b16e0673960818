"""Questions for the HIP runtime. They go through the native half, which holds all of our declarations of it."""

import ctypes
import os
from pathlib import Path
from typing import Any

from anygemm import BackendError, Target
from anygemm_hip.targets import hip_target

from . import libraries

_NO_GPU = "check rocminfo and HIP_VISIBLE_DEVICES, and that this user may open /dev/kfd"


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("architecture", ctypes.c_char * 256),
        ("memory_bytes", ctypes.c_uint64),
        *((name, ctypes.c_int) for name in ("units", "shared", "cache", "clock_khz", "memory_khz", "bus_bits")),
    )


class Driver:
    def __init__(self, native_half: Path) -> None:
        runtime, self._native = libraries.load("amdhip64"), ctypes.CDLL(str(native_half))
        self._process = os.getpid()
        try:
            self._count = self._ask("start", ctypes.c_void_p(runtime._handle), ctypes.c_int()).value
        except BackendError as error:
            raise BackendError(f"ROCm sees no GPU ({error}); {_NO_GPU}") from None

    def _ask(self, question: str, argument: object, answer: Any) -> Any:
        function = getattr(self._native, f"anygemm_hip_{question}")
        function.restype = ctypes.c_char_p
        if (failure := function(argument, ctypes.byref(answer))) is not None:
            raise BackendError(failure.decode(errors="replace"))
        return answer

    def targets(self) -> list[Target]:
        if not self._count:
            raise BackendError(f"ROCm sees no GPU; {_NO_GPU}")
        return [_target(self._ask("describe", ordinal, _Description())) for ordinal in range(self._count)]

    def is_capturing(self, stream_handle: int) -> bool:
        if self._has_forked():
            return False
        return bool(self._ask("is_capturing", ctypes.c_void_p(stream_handle), ctypes.c_int()).value)

    def synchronize(self, ordinal: int) -> bool:
        return self._has_forked() or bool(self._ask("synchronize", ordinal, ctypes.c_int()).value)

    def _has_forked(self) -> bool:
        """The runtime does not survive a fork, and nothing runs in the child."""
        return os.getpid() != self._process


def _target(found: _Description) -> Target:
    architecture = found.architecture.decode().partition(":")[0]
    # HBM moves two words in each cycle of the clock that is reported, and a Radeon's GDDR6 sixteen.
    words_a_cycle = 16 if found.bus_bits <= 384 and found.memory_khz < 2e6 else 2
    return hip_target(
        found.name.decode(errors="replace") or architecture,
        architecture,
        found.units,
        found.shared,
        found.cache or 1 << 20,
        found.memory_bytes,
        clock_hz=found.clock_khz * 1e3 or 2e9,
        bandwidth=found.memory_khz * 1e3 * words_a_cycle * found.bus_bits / 8 or 2e11,
    )
