"""From source to a loaded kernel, through the memory and disk caches."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import cache, partial

from anygemm import _core
from anygemm.backends.protocol import Backend, Device
from anygemm.backends.working_folder import existing_working_folder
from anygemm_builder.codegen.schedule import Launch, Schedule
from anygemm_builder.codegen.static_asserts import naming_broken_contracts
from anygemm_builder.model.target import Target

from . import disk_cache, in_flight, needs

Images = Mapping[str, bytes]
"""Compiled kernels by their source."""

_MOST_LOADED = 512
_loaded: dict[tuple[Device, str], _core.Kernel] = {}


@cache
def _headers_digest(backend: Backend) -> bytes:
    digest = hashlib.sha256()
    for root in backend.include_directories():
        for path in sorted(each for each in root.rglob("*") if each.is_file()):
            digest.update(path.read_bytes())
    return digest.digest()


def _key(backend: Backend, source: str, target: Target, device: Device | None) -> str:
    with needs.provided():
        text = "\0".join((backend.name, backend.compiler_identity(target, device), source))
    return hashlib.sha256(_headers_digest(backend) + text.encode(errors="surrogateescape")).hexdigest()


def image(backend: Backend, source: str, target: Target, device: Device | None) -> bytes:
    """The compiled image of one source, from the disk cache or else from the back end's compiler."""
    return images(backend, [source], target, device)[source]


@naming_broken_contracts()
def images(backend: Backend, sources: Iterable[str], target: Target, device: Device | None) -> Images:
    """The compiled image of each source. Those that the disk cache lacks are compiled side by side."""
    keys = {source: _key(backend, source, target, device) for source in sources}
    found = {source: stored for source, key in keys.items() if (stored := disk_cache.read(key))}
    missing = sorted(keys.keys() - found.keys(), key=len, reverse=True)  # the longest tend to take the longest
    at_once = needs.most_at_once() if len(missing) > 1 and backend.compiles_in_parallel else 1
    turns = threading.Semaphore(at_once)

    def compile_and_keep(source: str) -> bytes:
        with turns:
            in_flight.give_up_if_abandoned()
            compiled = _compile(backend.compile, source, target, device)
        disk_cache.write(keys[source], compiled)
        return compiled

    started = {source: in_flight.start(keys[source], partial(compile_and_keep, source)) for source in missing}
    return found | {source: outcome.result() for source, outcome in started.items()}


def intermediate(backend: Backend, form: str, source: str, target: Target) -> bytes:
    """A compiled form for people to read, such as "ptx". It is not cached."""
    return in_flight.run((backend, form, source, target), partial(_compile, backend.intermediate, form, source, target))


def _compile(compiler: Callable[..., bytes], *arguments: object) -> bytes:
    needs.check_memory()
    with needs.provided():
        return compiler(*arguments)


def _not_loaded(device: Device, launches: Iterable[Launch]) -> list[Launch]:
    return [launch for launch in launches if (device, launch.source) not in _loaded]


def at_hand(device: Device, schedule: Schedule) -> bool:
    """Whether the schedule can run without a compiler."""
    missing = _not_loaded(device, schedule.kernels)
    return all(disk_cache.has(_key(device.plugin, launch.source, device.target, device)) for launch in missing)


class Verdict:
    """Whether a schedule's kernels gave a known answer. It is cached on disk beside them."""

    def __init__(self, device: Device, schedule: Schedule) -> None:
        sources = "".join(launch.source for launch in schedule.kernels)
        self._key = _key(device.plugin, f"verdict on {device.name}\0{sources}", device.target, device)

    def read(self) -> bool | None:
        stored = disk_cache.read(self._key)
        return None if stored is None else stored == b"passed"

    def write(self, passed: bool) -> None:
        disk_cache.write(self._key, b"passed" if passed else b"failed")


def compile_in_background(device: Device, schedule: Schedule) -> Future[Images] | None:
    """Starts compiling the schedule's kernels, one at a time, and loads none. None if the compiler is busy."""
    sources = [launch.source for launch in _not_loaded(device, schedule.kernels)]
    return in_flight.start_in_background(
        lambda: {source: image(device.plugin, source, device.target, device) for source in sources}
    )


def prepare(device: Device, schedules: Iterable[Schedule], ready: Images | None = None) -> dict[str, _core.Kernel]:
    """Loads the kernels of the schedules, and returns them by their source."""
    launches = {launch.source: launch for schedule in schedules for launch in schedule.kernels}
    found = {source: kernel for source in launches if (kernel := _loaded.get((device, source)))}
    if len(found) == len(launches):
        return found
    device.native.require_usable()
    missing, compiled = launches.keys() - found.keys(), dict(ready or {})
    compiled |= images(device.plugin, missing - compiled.keys(), device.target, device)
    with existing_working_folder():  # loading an image may compile it further
        for source in missing:
            kernel = _core.Kernel(device.native, compiled[source], launches[source].shared_bytes)
            found[source] = _loaded.setdefault((device, source), kernel)
    for oldest in list(_loaded)[:-_MOST_LOADED]:
        _loaded.pop(oldest, None)  # another thread may have dropped it
    return found


def program(device: Device, schedule: Schedule, ready: Images | None = None) -> _core.Program:
    """Loads a schedule as a program that can be run. `ready` holds any images that have been compiled for it."""
    loaded = prepare(device, [schedule], ready)
    launches = [
        _core.Launch(
            loaded[launch.source],
            launch.groups,
            launch.items,
            launch.cluster,
            launch.params,
            [
                _core.Slot(s.offset, s.argument, s.shift, s.scalar.code if s.scalar else 0, s.recipe, s.rows_at)
                for s in launch.slots
            ],
            launch.rows_at,
        )
        for launch in schedule.launches
    ]
    stoppable = device.plugin.stoppable and device.kind == "cpu"
    one_thread_seconds = schedule.seconds * device.target.compute_units if stoppable else 0
    return _core.Program(device.native, launches, schedule.workspace_bytes, schedule.tables, one_thread_seconds)
