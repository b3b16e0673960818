"""The limit on the threads that run kernels on the CPU. It is one number for the whole process, kept in `_core`."""

import contextlib
import numbers
from importlib import metadata

from anygemm import _core
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError

from .processor import count_in, processor_cores


def set_num_threads(n: int) -> None:
    """Limits the CPU threads of later calls, in the whole process.

    Results keep their bits, and nothing is compiled again.

    Args:
        n: The most threads to use, from 1. It is capped at the number of cores that the process may use.

    Example:
        >>> before = ag.get_num_threads()
        >>> ag.set_num_threads(1)
        >>> ag.get_num_threads()
        1
        >>> ag.set_num_threads(before)
    """
    if not isinstance(n, numbers.Integral) or isinstance(n, bool):
        raise ArgumentTypeError(f"the number of threads must be an integer, not {n!r}")
    if n < 1:
        raise ArgumentError(f"the number of threads must be at least 1, not {n}")
    _core.set_thread_limit(min(int(n), processor_cores()))


def get_num_threads() -> int:
    """Returns the most CPU threads that a call runs on.

    Until `set_num_threads` is called, that is `OMP_NUM_THREADS`, or else every core that the process may use.

    Example:
        >>> ag.get_num_threads() >= 1
        True
    """
    if not _core.thread_limit():
        set_num_threads(count_in("DPCPP_CPU_NUM_CUS") or count_in("OMP_NUM_THREADS") or processor_cores())
    return _core.thread_limit()


def register_with_threadpoolctl() -> None:
    """Has threadpoolctl, if it is installed, treat anygemm as one more BLAS."""
    with contextlib.suppress(ImportError):
        from threadpoolctl import LibController, register

        class AnygemmController(LibController):  # type: ignore[misc]
            user_api, internal_api = "blas", "anygemm"
            # threadpoolctl finds a loaded library by the start of its file's name, and then by a symbol.
            filename_prefixes, check_symbols = ("_core.",), ("anygemm_thread_limit",)

            def get_num_threads(self) -> int:
                return get_num_threads()

            def set_num_threads(self, num_threads: int) -> None:
                set_num_threads(num_threads if num_threads > 0 else processor_cores())  # as a BLAS takes 0 or -1

            def get_version(self) -> str:
                return metadata.version("anygemm")

        register(AnygemmController)
