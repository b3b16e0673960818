"""Finds ROCm's libraries. They all come from one folder, as a process cannot mix two versions."""

import ctypes
import os
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from anygemm import BackendError

INSTALL = "with an AMD GPU, install ROCm 6 or later and set ROCM_PATH to its folder, or install PyTorch's ROCm build"


def _folders() -> Iterator[Path]:
    """PyTorch's come first, since its streams and memory mean nothing to another copy of the runtime."""
    for package in ("torch", "_rocm_sdk_core"):  # the second holds the libraries of its newer wheels
        if (spec := PathFinder.find_spec(package)) and spec.submodule_search_locations:
            yield Path(next(iter(spec.submodule_search_locations)), "lib")
    yield Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib").expanduser()


def _file(folder: Path, name: str) -> Path | None:
    """A wheel may have only the name with a version, such as libhiprtc.so.7."""
    return min(folder.glob(f"lib{name}.so*"), default=None)


@cache
def folder() -> Path:
    searched = list(_folders())
    for each in searched:
        if _file(each, "hiprtc"):
            return each
    raise BackendError(f"ROCm was not found (no libhiprtc.so in {searched[-1]}); {INSTALL}")


def path(name: str) -> Path:
    if (found := _file(folder(), name)) is None:
        raise BackendError(f"{folder()} has no lib{name}.so; {INSTALL}")
    return found


@cache
def load(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path(name)))
    except OSError as error:
        raise BackendError(f"ROCm could not be loaded ({error}); {INSTALL}") from None
