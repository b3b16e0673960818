"""Runs each compile on a thread of its own, which its callers wait for.

Ctrl-C therefore ends the wait at once. The compile goes on, for the other threads that want it and for the next call.
"""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

_STACK_BYTES = 16 * 2**20
"""Compilers recurse deeply, and the program may have asked for threads with small stacks."""

_running: dict[object, Future[bytes]] = {}
_starting = threading.Lock()
_exiting = threading.Event()


def run(key: object, work: Callable[[], bytes]) -> bytes:
    """The result of `work`, or of the work with this key that is already under way."""
    outcome: Future[bytes] = Future()
    for_daemon = threading.current_thread().daemon
    thread = threading.Thread(target=_work, args=(key, work, outcome, for_daemon), name="anygemm-compile", daemon=True)
    try:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)
    except RuntimeError:  # Python starts no thread while it shuts down, or past the system's limit
        return work()
    return outcome.result()


def _work(key: object, work: Callable[[], bytes], outcome: Future[bytes], for_daemon: bool) -> None:
    # A terminal sends Ctrl-C to child processes too. A compiler that is one inherits this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    first = _running.setdefault(key, outcome)
    try:
        if for_daemon and _exiting.is_set():
            raise SystemExit  # which ends the calling thread quietly
        outcome.set_result(work() if first is outcome or first.exception() else first.result())
    except BaseException as error:
        outcome.set_exception(error)
    finally:
        if first is outcome:
            del _running[key]


@atexit.register
def _finish() -> None:
    # A compiler whose library is torn down under it crashes.
    _exiting.set()
    wait(list(_running.values()))


def _forget_other_threads() -> None:
    global _starting
    _starting = threading.Lock()
    _running.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
