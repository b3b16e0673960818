"""Runs each compile on a thread of its own, which its callers wait for.

Ctrl-C therefore ends the wait at once. The compile goes on, for the other threads that want it and for the next call.
"""

import atexit
import os
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

_STACK_BYTES = 16 * 2**20
"""Compilers recurse deeply, and the program may have asked for threads with small stacks."""
_BACKGROUND = "background"
_NICENESS = 10
"""What a background compile adds to its own. A greater one could hold up an exit for long on a busy machine."""

_running: dict[object, Future[Any]] = {}
_starting = threading.Lock()
_exiting = threading.Event()
_finishing = threading.Event()
"""Set while the exit waits for compiles. A later exit handler may still start one."""
_background = threading.Lock()
"""Held while a background compile runs, and by a fork, whose child must not inherit a compiler's locks."""
_fork = threading.local()


def run(key: object, work: Callable[[], T]) -> T:
    """Runs `work` on a new thread and returns its result, or that of work with this key that is under way."""
    return start(key, work).result()


def start(key: object, work: Callable[[], T]) -> Future[T]:
    """As `run`, but without waiting."""
    outcome: Future[T] = Future()
    if not _started(_work, key, work, outcome, threading.current_thread().daemon):
        outcome.set_result(work())
    return outcome


def start_in_background(work: Callable[[], T]) -> Future[T] | None:
    """Starts work that nobody waits for, at a low priority. While anything else is compiling, it declines with None."""
    if _running or _exiting.is_set() or not _background.acquire(blocking=False):
        return None
    outcome: Future[T] = Future()
    if _started(_work_in_background, work, outcome):
        return outcome
    _background.release()
    return None


def give_up_if_abandoned() -> None:
    """Ends a compile that has not yet begun, if the process is exiting and nobody needs its result."""
    if _finishing.is_set():
        raise SystemExit


def _started(target: Callable[..., None], *arguments: object) -> bool:
    """Starts a thread with a large stack. Returns False if no thread can be started."""
    thread = threading.Thread(target=target, args=arguments, name="anygemm-compile", daemon=True)
    try:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual)
    except RuntimeError:  # Python starts no thread while it shuts down, or past the system's limit
        return False
    return True


def _work(key: object, work: Callable[[], T], outcome: Future[T], for_daemon: bool) -> None:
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


def _work_in_background(work: Callable[[], T], outcome: Future[T]) -> None:
    def politely() -> T:
        os.nice(_NICENESS)  # on Linux this is the thread's alone, and what it starts inherits it
        return work()

    try:
        _work(_BACKGROUND, politely, outcome, for_daemon=True)
    finally:
        _background.release()


def _finish() -> None:
    """Waits at exit for the compiles that are running. A compiler whose library is torn down under it crashes."""
    _exiting.set()
    _finishing.set()
    wait(list(_running.values()))
    _finishing.clear()


def _before_fork() -> None:
    _background.acquire()
    _fork.holds_lock = True  # not reached if Ctrl-C ends the wait, and then the fork goes on all the same


def _after_fork() -> None:
    if vars(_fork).pop("holds_lock", False):
        _background.release()


def _forget_other_threads() -> None:
    global _starting, _background
    _starting, _background = threading.Lock(), threading.Lock()
    _running.clear()
    vars(_fork).clear()


# The first `weakref.finalize` of a process registers the exit handler that deletes every `TemporaryDirectory`. Handlers
# run in reverse order, so that one must be registered before ours, or a running compile would lose its folder.
weakref.finalize(_finish, lambda: None).detach()
atexit.register(_finish)
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forget_other_threads)
