"""What every compiler needs of the process: memory, a working folder and a temporary folder."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.backends import room
from anygemm.backends.working_folder import existing_working_folder
from anygemm_builder.model.errors import BackendError, OutOfMemoryError

# The first SYCL compile takes the most of the compilers that run in the process: 70 MiB, and 200 MiB for its code.
_HEAP_BYTES = 128 * 2**20
_MAPPED_BYTES = 256 * 2**20
_TEMPORARY_BYTES = 2**20

_OUT_OF_MEMORY = re.compile(r"out of memory|memory exhausted|cannot allocate memory|bad_alloc|killed signal", re.I)
_WAY_OUT = "free some memory, raise the limit, or fill the kernel cache from a process that has more"


def check_memory() -> None:
    """Refuses a compile that may not fit, because LLVM aborts the whole process when it runs out."""
    if (limit := room.tightest(_MAPPED_BYTES)).free < _HEAP_BYTES:
        raise OutOfMemoryError(
            f"there is too little memory to compile a kernel, which takes {room.size_text(_HEAP_BYTES)} "
            f"beside {room.size_text(_MAPPED_BYTES)} of address space for the compiler: {limit}; {_WAY_OUT}"
        )


def most_at_once() -> int:
    """How many compiles the cores and the memory allow side by side."""
    by_memory = room.tightest().free // (_HEAP_BYTES + _MAPPED_BYTES)
    return max(1, min(len(os.sched_getaffinity(0)), by_memory))


@contextmanager
def provided() -> Iterator[None]:
    """Surrounds a use of a compiler. If that fails for lack of something, the error says what."""
    try:
        with existing_working_folder():
            yield
    except (BackendError, OSError, MemoryError) as error:
        if isinstance(error, OutOfMemoryError):
            raise
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(f"the compiler ran out of memory: {room.tightest()}; {_WAY_OUT}") from error
        check_memory()
        if fault := _temporary_folder_fault():
            raise BackendError(f"{fault}; set TMPDIR to a folder that can. The compiler said: {error}") from error
        raise


def _temporary_folder_fault() -> str | None:
    folder = next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")  # as clang looks
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TEMPORARY_BYTES))
    except OSError as error:
        return f"compiling needs a temporary folder, but {folder} cannot be written ({error.strerror})"
    return None
