"""Compiled kernels on disk. Nothing here can fail a call: without the cache, kernels are compiled again.

An entry is the SHA-256 of an image followed by the image, because loading a damaged one can crash a driver.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

MAX_BYTES = 512 * 2**20
_SUFFIX = ".kernel"


def expanded(text: str) -> Path:
    """A path with `~` and variables replaced, which a shell has not done if they were in quotes or in a file."""
    return Path(os.path.expanduser(os.path.expandvars(text)))


def configured(text: str) -> Path:
    """A path from the environment. A relative one keeps its first meaning when the working folder changes."""
    path = expanded(text)
    if str(path).startswith("~"):  # there is no such home, so name a place that cannot be read or made
        return Path(os.devnull, path)
    try:
        return _absolute(path)
    except FileNotFoundError:  # the working folder has been deleted
        return path


@cache
def _absolute(path: Path) -> Path:
    return path.absolute()


def directory() -> Path:
    if chosen := os.environ.get("ANYGEMM_CACHE_DIR"):
        return configured(chosen)
    shared = expanded(os.environ.get("XDG_CACHE_HOME", ""))  # its specification says to ignore a relative one
    return (shared if shared.is_absolute() else configured("~/.cache")) / "anygemm"


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code that this process will run, so only its own user or root may have written it."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def has(key: str) -> bool:
    path = directory() / (key + _SUFFIX)
    try:
        return _is_trusted(path.stat()) and os.access(path, os.R_OK)
    except OSError:
        return False


def read(key: str) -> bytes | None:
    path = directory() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            status, stored = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if not _is_trusted(status) or hashlib.sha256(stored[32:]).digest() != stored[:32]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return stored[32:]


def write(key: str, image: bytes) -> None:
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(directory() / (key + _SUFFIX), hashlib.sha256(image).digest() + image, _SUFFIX)
        _evict()


def replace_file(path: Path, contents: bytes, suffix: str = "") -> None:
    """Writes a file in one step. Readers see the old file or the new one, even if this process is killed half-way."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix="partial-", suffix=suffix)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def entries() -> dict[Path, os.stat_result]:
    found = {}
    for path in directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            found[path] = path.stat()
    return found


def _evict() -> None:
    total = 0
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def clear() -> int:
    """Removes every entry, and nothing else in the folder. Returns how many there were."""
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)
