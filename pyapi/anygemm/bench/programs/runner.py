"""Runs each program in a new process, so that it meets the start-up that a user's would."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from rich.table import Table

from anygemm import Device

from . import jitted, loss, models, products, start_up, training
from .timing import Stage, Timing


class Program(NamedTuple):
    function: Callable[[Stage], Iterable[Timing]]
    kinds: tuple[str, ...]
    needs: tuple[str, ...] = ()
    """The packages that it imports. On a GPU every program also needs PyTorch."""
    again: bool = False
    """Whether a second process runs it too, with the cache that the first has left."""


PROGRAMS = {
    "lengths": Program(products.lengths, ("cpu", "gpu"), again=True),
    "start-up": Program(start_up.first_calls, ("cpu", "gpu")),
    "host-time": Program(products.host_time, ("gpu",)),
    "mlp": Program(models.mlp, ("gpu",)),
    "loss": Program(loss.loss, ("gpu",)),
    "training": Program(training.training, ("gpu",)),
    "jax": Program(jitted.jitted, ("cpu", "gpu"), ("torch", "jax")),
    "decoder": Program(models.decoder, ("gpu",), ("transformers",)),
    "encoder": Program(models.encoder, ("cpu",), ("torch", "transformers")),
    "bf16-encoder": Program(partial(models.encoder, dtype="bf16"), ("cpu",), ("torch", "transformers")),
    "invariance": Program(products.invariance, ("cpu", "gpu")),
}


def run(
    device: Device, rounds: int, skipped: Callable[[str], object], names: Iterable[str] = PROGRAMS
) -> Iterator[Timing]:
    """Times the programs that suit the device. `skipped` is told of each one that lacks a package."""
    for name in (name for name in names if device.kind in PROGRAMS[name].kinds):
        program = PROGRAMS[name]
        needs = (*program.needs, "torch") if device.kind == "gpu" else program.needs
        if missing := [each for each in needs if not find_spec(each)]:
            skipped(f"the program {name!r} is left out, as it needs {' and '.join(missing)}")
            continue
        with tempfile.TemporaryDirectory() as cache:
            for state in ("an empty", "a warm")[: 1 + program.again]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    found = process.submit(_in_own_process, name, device, rounds, cache).result()
                for each in found:
                    yield each._replace(program=f"{each.program}, from {state} cache") if program.again else each


def _in_own_process(name: str, device: Device, rounds: int, cache: str) -> list[Timing]:
    os.environ["ANYGEMM_CACHE_DIR"] = cache
    return list(PROGRAMS[name].function(Stage(device, rounds)))


def table(timings: Sequence[Timing], title: str) -> Table:
    drawn = Table(title=title, box=None)
    drawn.add_column("program")
    for heading in ("ms", "peer", "ms", "ratio"):
        drawn.add_column(heading, justify="right")
    drawn.add_column("")
    for each in timings:
        ours, theirs = (f"{seconds * 1e3:,.4g}" for seconds in (each.seconds, each.peer_seconds))
        drawn.add_row(each.program, ours, each.peer, theirs, f"{each.ratio:.2f}x", each.note)
    return drawn
