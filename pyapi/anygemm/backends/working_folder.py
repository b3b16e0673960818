"""Lets runtimes and compilers start in a process whose working folder has been deleted.

Intel's runtime finds no device there and then hangs at exit, and its compiler cannot find its own source.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHELTER = "/proc"
"""No file can be made here, so another thread's write to a relative path fails, as it would in the deleted folder."""

_lock = threading.Lock()
_users = 0
_deleted: int | None = None
"""A handle on the folder that the process has left."""


@contextmanager
def existing_working_folder() -> Iterator[None]:
    """If the working folder has been deleted, moves the process elsewhere until the last such block has ended."""
    global _users, _deleted
    with _lock:
        try:
            os.getcwd()
        except FileNotFoundError:
            _deleted = os.open(".", os.O_PATH)
            os.chdir(_SHELTER)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and _deleted is not None:
                if os.path.samefile(".", _SHELTER):  # or else the program has moved on by itself
                    os.fchdir(_deleted)
                os.close(_deleted)
                _deleted = None
