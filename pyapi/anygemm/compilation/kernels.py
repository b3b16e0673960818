"""From source to a loaded kernel, through the memory and disk caches."""

import hashlib
from collections.abc import Callable
from functools import cache, lru_cache, partial

from anygemm import _core
from anygemm.backends.protocol import Backend, Device
from anygemm.backends.working_folder import existing_working_folder
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.codegen.static_asserts import naming_broken_contracts
from anygemm_builder.model.target import Target

from . import disk_cache, in_flight, needs


@cache
def _headers_digest(backend: Backend) -> bytes:
    digest = hashlib.sha256()
    for root in backend.include_directories():
        for path in sorted(each for each in root.rglob("*") if each.is_file()):
            digest.update(path.read_bytes())
    return digest.digest()


@naming_broken_contracts()
def image(backend: Backend, source: str, target: Target, device: Device | None) -> bytes:
    with needs.provided():
        text = "\0".join((backend.name, backend.compiler_identity(target, device), source))
    key = hashlib.sha256(_headers_digest(backend) + text.encode(errors="surrogateescape")).hexdigest()

    def compile_and_keep() -> bytes:
        compiled = _compile(backend.compile, source, target, device)
        disk_cache.write(key, compiled)
        return compiled

    return disk_cache.read(key) or in_flight.run(key, compile_and_keep)


def intermediate(backend: Backend, form: str, source: str, target: Target) -> bytes:
    """A compiled form for people to read, such as "ptx". It is not cached."""
    return in_flight.run((backend, form, source, target), partial(_compile, backend.intermediate, form, source, target))


def _compile(compiler: Callable[..., bytes], *arguments: object) -> bytes:
    needs.check_memory()
    with needs.provided():
        return compiler(*arguments)


@lru_cache(maxsize=512)
def _kernel(device: Device, source: str, shared_bytes: int) -> _core.Kernel:
    with existing_working_folder():  # loading an image may compile it further
        device.native.require_usable()
        return _core.Kernel(device.native, image(device.plugin, source, device.target, device), shared_bytes)


def program(device: Device, schedule: Schedule) -> _core.Program:
    launches = [
        _core.Launch(
            _kernel(device, launch.source, launch.shared_bytes),
            launch.groups,
            launch.items,
            launch.cluster,
            launch.params,
            [
                _core.Slot(s.offset, s.argument, s.shift, s.scalar.code if s.scalar else 0, s.recipe)
                for s in launch.slots
            ],
        )
        for launch in schedule.launches
    ]
    stoppable = device.plugin.stoppable and device.kind == "cpu"
    one_thread_seconds = schedule.seconds * device.target.compute_units if stoppable else 0
    return _core.Program(device.native, launches, schedule.workspace_bytes, schedule.tables, one_thread_seconds)
