"""Finds ROCm's libraries. They all come from one folder, as a process cannot mix two versions."""

import ctypes
import os
import re
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from anygemm import BackendError

INSTALL = "with an AMD GPU, install ROCm 6 or later and set ROCM_PATH to its folder, or install PyTorch's ROCm build"


def _folders() -> Iterator[Path]:
    """The folders to look in, in order.

    The array library's come first, since its streams and memory mean nothing to another copy of the runtime.
    """
    if loaded := re.search(rb" (/.*)/libamdhip64\.so", Path("/proc/self/maps").read_bytes()):
        yield Path(os.fsdecode(loaded[1]))
    for package in ("torch", "_rocm_sdk_core"):  # the second holds the libraries of its newer wheels
        if (spec := PathFinder.find_spec(package)) and spec.submodule_search_locations:
            yield Path(next(iter(spec.submodule_search_locations)), "lib")
    yield from (_root() / each for each in ("lib", "lib64", "lib/x86_64-linux-gnu"))


def _root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm").expanduser()


def _file(folder: Path, name: str) -> Path | None:
    """A wheel may have only the name with a version, such as libhiprtc.so.7."""
    return min(folder.glob(f"lib{name}.so*"), default=None)


@cache
def folder() -> Path:
    for each in _folders():
        if _file(each, "hiprtc"):
            return each
    raise BackendError(f"ROCm was not found (no libhiprtc.so under {_root()}); {INSTALL}")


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
