"""Runs seeds in other processes, so that a crash or a hang costs only its own seed."""

import faulthandler
import multiprocessing
import textwrap
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue

Attempt = Callable[[str, int, Callable[[str], None]], None]
"""Takes a device's name, a seed, and a function to describe the case to. It raises if the seed fails."""


def _serve(attempt: Attempt, device: str, parent: Connection) -> None:
    """Sends each line of a case as soon as it is drawn, so that the parent has it even after a crash."""
    faulthandler.enable()
    parent.send(("ready", None))
    while True:
        seed = parent.recv()
        try:
            attempt(device, seed, lambda line: parent.send(("case", line)))
        except Exception:
            parent.send(("verdict", traceback.format_exc()))
            return
        parent.send(("verdict", None))


class Worker:
    """One process, which lasts until a seed fails. A fault on a GPU, or a stray write, would spoil its later seeds."""

    def __init__(self, attempt: Attempt, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(attempt, device, other_end), daemon=True)
        self._process.start()
        other_end.close()
        self._has_started = False

    def run(self, seed: int, patience: float) -> tuple[list[str], str | None]:
        """Returns the lines of the seed's case, and what went wrong, if anything did."""
        case: list[str] = []
        try:
            if not self._has_started:  # the time that a process takes to start is not its first seed's
                self._has_started = bool(self._pipe.recv())
            self._pipe.send(seed)
            deadline = time.monotonic() + patience
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                kind, text = self._pipe.recv()
                if kind == "verdict":
                    return case, text
                case.append(text)
        except (EOFError, ConnectionError):
            self._process.join()
            return case, f"its process ended with status {self._process.exitcode}"
        return case, f"it had not finished after {patience:g} seconds"

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def failing_seeds(
    attempt: Attempt, device: str, seeds: range, processes: int, patience: float, verbose: bool = False
) -> list[int]:
    """Tries every seed, and prints each that fails with its case."""
    idle: SimpleQueue[Worker | None] = SimpleQueue()  # None is a place in which no process has been started yet
    for _ in range(processes):
        idle.put(None)

    def fails(seed: int) -> bool:
        worker = idle.get() or Worker(attempt, device)
        case, fault = worker.run(seed, patience)
        if fault:
            worker.stop()
        idle.put(None if fault else worker)
        if fault or verbose:
            details = textwrap.indent("\n".join([*case, fault] if fault else case), "    ")
            print(f"seed {seed} {'failed' if fault else 'passed'}\n{details}\n", end="", flush=True)
        return fault is not None

    with ThreadPoolExecutor(processes) as pool:
        verdicts = list(pool.map(fails, seeds))
    for _ in range(processes):
        if worker := idle.get():
            worker.stop()
    return [seed for seed, failed in zip(seeds, verdicts, strict=True) if failed]
