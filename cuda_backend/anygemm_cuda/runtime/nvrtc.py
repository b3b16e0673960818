"""Compiles CUDA source. NVRTC needs no GPU."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

from anygemm import BackendError
from anygemm.plugin import include_directory

from .driver import INSTALL, INSTALL_12, bindings, checked

OLDEST = (12, 3)
"""Older versions lack `__builtin_bit_cast`."""


@dataclass(frozen=True)
class Compiled:
    ptx: bytes
    cubin: bytes
    """Empty for a GPU that is newer than NVRTC; its driver compiles the PTX."""
    log: str
    """Includes the assembler's report of registers and spills."""


@cache
def version() -> tuple[int, int]:
    try:
        major, minor = checked(bindings("nvrtc").nvrtcVersion())
    except BackendError:
        raise
    except Exception as error:  # the class depends on the version of cuda-pathfinder
        raise BackendError(f"NVRTC could not be loaded; {INSTALL}") from error
    if (major, minor) < OLDEST:
        raise BackendError(
            f"NVRTC {major}.{minor} is too old, and {OLDEST[0]}.{OLDEST[1]} or later is needed; {INSTALL}. "
            "If PyTorch brought this version, upgrade PyTorch too"
        )
    return major, minor


@cache
def options(capability: int) -> tuple[str, ...]:
    release = version()
    supported = checked(bindings("nvrtc").nvrtcGetSupportedArchs())
    if capability < min(supported):
        raise BackendError(f"NVRTC {release[0]} cannot compile for sm{capability}; {INSTALL_12}")
    if capability in supported:
        architecture = f"sm_{capability}{'a' if capability == 90 else ''}"  # wgmma exists only in sm_90a
    else:
        architecture = f"compute_{max(each for each in supported if each < capability)}"
    return (
        f"--gpu-architecture={architecture}",
        "--std=c++20",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
        # The driver's cache would hold a second copy of each kernel, and a hit in it has no log.
        *(["--no-cache"] if release >= (12, 9) else []),
    )


def compile_source(source: str, capability: int) -> Compiled:
    _start(capability)
    return _compile(source, capability)


@cache
def _start(capability: int) -> None:
    """While NVRTC parses its first source, Ctrl-C ends the process. An empty one keeps that to a moment."""
    _compile("", capability)


def _compile(source: str, capability: int) -> Compiled:
    includes = (f"-I{include_directory(package)}" for package in ("anygemm_builder", "anygemm_cuda"))
    flags = [os.fsencode(flag) for flag in (*options(capability), *includes)]
    nvrtc = bindings("nvrtc")
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise BackendError(f"NVRTC failed. Its log:\n{log}")
        return Compiled(_output(nvrtc, program, "PTX").rstrip(b"\0"), _output(nvrtc, program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(nvrtc: Any, program: Any, name: str) -> bytes:
    buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{name}Size")(program)))
    if len(buffer) > 1:
        checked(getattr(nvrtc, f"nvrtcGet{name}")(program, buffer))
    return bytes(buffer)
