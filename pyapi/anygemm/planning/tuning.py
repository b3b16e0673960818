"""Times a problem's candidates on scratch buffers."""

import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rich.console import Console
from rich.progress import track

from anygemm import _core
from anygemm.backends.protocol import Device
from anygemm.compilation import kernels, needs
from anygemm_builder.codegen.passes import cache_flush
from anygemm_builder.model.errors import ArgumentError, PlacementError
from anygemm_builder.selection.candidates import Candidate

from . import limits, scratch, tuning_store
from .blueprint import Blueprint
from .request import Objects

MOST_CANDIDATES = 1000
_ROUNDS = 7
_BURST_SECONDS = 2e-3
_CLEAR_WIN = 0.97
"""A candidate must take less than this share of the time of the builder's choice, or its win may be noise."""
_MOST_CALLS = 9


def tune(blueprint: Blueprint, numbers: Objects, count: int, progress: bool) -> None:
    """Times up to `count` candidates. The fastest becomes the blueprint's choice, and is saved in the tuning store."""
    blueprint.prove_atoms()
    device, problem, builder = blueprint.device, blueprint.problem, blueprint.builder
    if device is None:
        raise PlacementError("a plan that was made for a target has no device to be timed on; plan without target=")
    if not isinstance(count, int) or not 1 <= count <= MOST_CANDIDATES:
        raise ArgumentError(f"candidates must be a positive integer, and the limit is {MOST_CANDIDATES}, not {count!r}")
    if problem.empty or not problem.flops:
        return
    limits.check_tuning(blueprint)

    candidates = _promising(builder.candidates(problem, blueprint.request.config), count)
    schedules = [builder.schedule(problem, each) for each in candidates]
    console = Console(stderr=True)
    pool = ThreadPoolExecutor(needs.most_at_once())
    try:
        compiled = pool.map(lambda schedule: kernels.program(device, schedule), schedules)
        programs = list(
            track(compiled, "Compiling", len(schedules), console=console, transient=True, disable=not progress)
        )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C waits for no compile

    kept = scratch.random_memory(max(each.kept_bytes for each in schedules), problem.b.dtype, device)
    stopwatch = Stopwatch(device, scratch.arguments_like(blueprint, numbers, device), kept.address)
    # The first run of each also warms it up.
    calls = max(1, min(_MOST_CALLS, round(_BURST_SECONDS / min(stopwatch.seconds(each, 1) for each in programs))))
    rounds = track(range(_ROUNDS), "Timing", console=console, auto_refresh=False, transient=True, disable=not progress)
    samples = [[stopwatch.seconds(program, calls) for program in programs] for _ in rounds]
    seconds = [statistics.median(taken) for taken in zip(*samples, strict=True)]

    best = seconds.index(min(seconds)) if min(seconds) < _CLEAR_WIN * seconds[0] else 0
    blueprint.choose(candidates[best], tuned=True)
    tuning_store.save(builder.target, problem, blueprint.request.config, candidates[best].config, seconds[best])


def _promising(candidates: list[Candidate], count: int) -> list[Candidate]:
    """The candidates that are worth timing. The builder's own choice comes first."""
    limit = 3 * (candidates[0].score or 0)
    return [each for each in candidates if each.score is not None and each.score <= limit][:count]


class Stopwatch:
    """Times single calls: on the device's own clock and from a cold cache if it has one, or else on the host's."""

    def __init__(self, device: Device, arguments: _core.Arguments, kept: int = 0) -> None:
        self._device, self._arguments, self._kept = device.native, arguments, kept
        self._flush = kernels.program(device, cache_flush(device.target)) if device.native.has_clock else None

    def seconds(self, program: _core.Program, calls: int) -> float:
        if self._flush is None:
            run = partial(program.run, self._arguments, 0, True, 0, self._kept)
            return statistics.median(timeit.repeat(run, number=1, repeat=calls))
        spans = []
        for _ in range(calls):
            self._flush.run(self._arguments, 0, False)  # which also keeps the device busy while the rest is queued
            start = _core.Event(self._device, 0, timed=True)
            program.run(self._arguments, 0, False, 0, self._kept)
            spans.append((start, _core.Event(self._device, 0, timed=True)))
        return statistics.median(end.seconds_since(start) for start, end in spans)
