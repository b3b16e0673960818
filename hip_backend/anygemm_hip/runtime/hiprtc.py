"""Compiles HIP source to a code object. hipRTC needs no GPU."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from anygemm import BackendError

from . import code_objects, libraries


def identity() -> tuple[object, ...]:
    """What tells one compiler from another. hipRTC's own version is the same in every release."""
    files = (libraries.path(name).resolve() for name in ("hiprtc", "amd_comgr"))
    return tuple((each.name, each.stat().st_size) for each in files)


def options(architecture: str) -> tuple[str, ...]:
    # hipRTC ends the process if it is given a name that it does not know.
    if architecture not in (known := code_objects.architectures()):
        recent = ", ".join(each for each in known if each.startswith(("gfx9", "gfx1")) and "-" not in each)
        raise BackendError(
            f"the ROCm in {libraries.folder()} cannot compile for {architecture!r}; "
            f"install a newer one, or choose one of {recent}"
        )
    # By default HIP fuses a product with any sum that takes it, which would make the bits depend on the kernel.
    return f"--offload-arch={architecture}", "-std=c++20", "-O3", "-ffp-contract=off"


def compile_source(source: str, architecture: str, include_directories: Sequence[Path]) -> bytes:
    flags = [os.fsencode(flag) for flag in (*options(architecture), *(f"-I{each}" for each in include_directories))]
    hiprtc, program = libraries.load("hiprtc"), ctypes.c_void_p()
    _check(hiprtc.hiprtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.hip", 0, None, None))
    try:
        if hiprtc.hiprtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BackendError(f"hipRTC failed. Its log:\n{log}")
        return _output(program, "Code")
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))


def _check(status: int) -> None:
    if status:
        raise BackendError(f"hipRTC reported error {status}")


def _output(program: ctypes.c_void_p, name: str) -> bytes:
    hiprtc, size = libraries.load("hiprtc"), ctypes.c_size_t()
    _check(getattr(hiprtc, f"hiprtcGet{name}Size")(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _check(getattr(hiprtc, f"hiprtcGet{name}")(program, buffer))
    return buffer.raw
