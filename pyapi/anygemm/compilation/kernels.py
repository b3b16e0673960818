"""From source to a loaded kernel, through the memory and disk caches."""

import hashlib
from functools import cache, lru_cache

from anygemm import _core
from anygemm.backends.protocol import Backend, Device
from anygemm_builder.codegen.schedule import Schedule
from anygemm_builder.codegen.static_asserts import naming_broken_contracts
from anygemm_builder.model.target import Target

from . import disk_cache


@cache
def _headers_digest(backend: Backend) -> bytes:
    digest = hashlib.sha256()
    for root in backend.include_directories():
        for path in sorted(each for each in root.rglob("*") if each.is_file()):
            digest.update(path.read_bytes())
    return digest.digest()


@naming_broken_contracts()
def image(backend: Backend, source: str, target: Target, device: Device | None) -> bytes:
    text = "\0".join((backend.name, backend.compiler_identity(target, device), source))
    key = hashlib.sha256(_headers_digest(backend) + text.encode()).hexdigest()
    if (compiled := disk_cache.read(key)) is None:
        compiled = backend.compile(source, target, device)
        disk_cache.write(key, compiled)
    return compiled


@lru_cache(maxsize=512)
def _kernel(device: Device, source: str, shared_bytes: int) -> _core.Kernel:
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
