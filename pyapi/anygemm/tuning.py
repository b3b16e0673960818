"""Times a blueprint's candidates on scratch buffers."""

import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import cycle, islice

import numpy as np
from rich.console import Console
from rich.progress import track

from anygemm_builder.builder import Candidate
from anygemm_builder.dtypes import DType
from anygemm_builder.errors import ArgumentError, PlacementError
from anygemm_builder.tensors import ArrayArgument, TensorSpec

from . import _core, kernels, transfer, tuning_store
from .backend import Device, Stream
from .blueprint import Blueprint

_ROUNDS = 7
_BURST_SECONDS = 2e-3
_CLEAR_WIN = 0.98
"""Anything closer to the builder's own choice than this is as likely to be noise."""
_MOST_COPIES = 16


def tune(blueprint: Blueprint, numbers: Sequence[object], count: int, progress: bool) -> None:
    device, problem, builder = blueprint.device, blueprint.problem, blueprint.builder
    if device is None:
        raise PlacementError("a plan that was made for a target has no device to be timed on; plan without target=")
    if not isinstance(count, int) or count < 1:
        raise ArgumentError(f"candidates must be a positive integer, not {count!r}")
    if not problem.flops:
        return

    candidates = _promising(builder.candidates(problem, blueprint.request.config), count)
    schedules = [builder.schedule(problem, each) for each in candidates]
    console = Console(stderr=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = pool.map(lambda schedule: kernels.program(device, schedule), schedules)
        programs = list(
            track(compiled, "Compiling", len(schedules), console=console, transient=True, disable=not progress)
        )

    scratch = cycle(_scratch(blueprint, numbers, device))
    # The first run of each also warms it up.
    calls = max(1, min(200, round(_BURST_SECONDS / min(_seconds(each, scratch, 1, device) for each in programs))))
    rounds = track(range(_ROUNDS), "Timing", console=console, auto_refresh=False, transient=True, disable=not progress)
    samples = [[_seconds(program, scratch, calls, device) for program in programs] for _ in rounds]
    seconds = [statistics.median(taken) for taken in zip(*samples, strict=True)]

    best = min(range(len(seconds)), key=lambda index: seconds[index] * (1 if index else _CLEAR_WIN))
    blueprint.choose(candidates[best], tuned=True)
    tuning_store.save(builder.target, problem, blueprint.request.config, candidates[best].config, seconds[best])


def _promising(candidates: list[Candidate], count: int) -> list[Candidate]:
    """The builder's own choice comes first."""
    limit = 3 * (candidates[0].score or 0)
    return [each for each in candidates if each.score is not None and each.score <= limit][:count]


def _seconds(program: _core.Program, scratch: Iterator[_core.Arguments], calls: int, device: Device) -> float:
    start = time.perf_counter()
    for arguments in islice(scratch, calls):
        program.run(arguments, 0, device.kind == "cpu")
    device.native.wait(0)
    return (time.perf_counter() - start) / calls


def _scratch(blueprint: Blueprint, numbers: Sequence[object], device: Device) -> list[_core.Arguments]:
    """On a GPU, enough sets of arrays that taking them in turn finds none in the cache."""
    arrays = {each.position: each for each in blueprint.described if isinstance(each, ArrayArgument)}
    for position, spec in zip(blueprint.output_positions, blueprint.results, strict=True):
        arrays.setdefault(position, ArrayArgument(position, spec))
    size = sum(transfer.span_bytes(each.spec) for each in arrays.values())
    copies = 1 if device.kind == "cpu" else min(_MOST_COPIES, 1 + 2 * device.target.cache_bytes // size)
    return [
        blueprint.request.arguments(
            tuple(_random_array(arrays[p], device) if p in arrays else n for p, n in enumerate(numbers))
        )
        for _ in range(copies)
    ]


@lru_cache(maxsize=4)
def _random_block(dtype: DType, seed: int) -> transfer.NumpyArray:
    values = np.random.default_rng(seed).standard_normal(2**20, np.float32)
    return (values if dtype.is_inexact else 20 * abs(values)).astype(dtype.numpy)


def _random_array(array: ArrayArgument, device: Device) -> _core.View:
    """Of the same layout and alignment. Zeros would run faster than real data does."""
    spec = array.spec
    size = transfer.span_bytes(spec) + 2 * 16
    memory = transfer.allocate(TensorSpec(size, "uint8"), device, Stream())
    block = _random_block(spec.dtype, array.position)
    for start in range(0, size, block.nbytes):
        device.native.copy(0, memory.address + start, block.ctypes.data, min(block.nbytes, size - start))
    below = transfer.bytes_below(spec)
    address = memory.address + below + (array.alignment - below) % 16
    return _core.View(address, spec.dtype.code, spec.shape, spec.byte_strides, device.memory, owner=memory)
