"""Finds the installed back ends, their devices and their named targets."""

import contextlib
import copyreg
from dataclasses import dataclass
from functools import cache
from typing import Any

from anygemm import _core
from anygemm_builder.model.errors import ArgumentTypeError, BackendError, Error, PlacementError
from anygemm_builder.model.spelling import Names
from anygemm_builder.model.target import Target

from .entry_points import installed, replaces_a_plug_in
from .protocol import INTERFACE, Backend, Device
from .working_folder import existing_working_folder


@dataclass(frozen=True)
class Status:
    """A back end's devices, or why it has none."""

    devices: tuple[Device, ...] = ()
    problem: str | None = None


@cache
def _spellings(*backends: str) -> Names:
    return Names("back end", ["auto", "cpu", "gpu", *backends])


def spelled(given: Any) -> Any:
    """A back end's or a device's name as anygemm spells it: "sycl" for "SYCL", and "cuda:0" for "CUDA:0"."""
    if not isinstance(given, str):
        return given
    name, colon, index = given.partition(":")
    known = _spellings(*installed()).find(name)
    return known + colon + index.strip() if known else given


def names(backend: str = "auto") -> list[str]:
    """The names of the installed back ends that a `backend=` keyword allows."""
    return list(installed()) if spelled(backend) == "auto" else [backend_named(backend).name]


@cache
def _load(name: str) -> Backend | str:
    """The back end of this name, or why it cannot be loaded."""
    try:
        backend: Backend = installed()[name].load()()
    except (Exception, SystemExit) as error:  # one broken plug-in must not take the others with it
        return f"its plug-in failed to load: {type(error).__name__}: {error}"
    if not isinstance(backend, Backend) or getattr(backend, "name", None) != name:
        return f"its entry point must be a Backend subclass whose name is {name!r}"
    if (written_for := getattr(backend, "interface", None)) != INTERFACE:
        return (
            f"its plug-in is written for interface {written_for}, but this anygemm has {INTERFACE}; upgrade the older"
        )
    return backend


def backend_named(name: str) -> Backend:
    name = spelled(name)
    if not isinstance(name, str) or name not in installed():
        raise PlacementError(f"there is no back end {name!r}; installed are {', '.join(map(repr, names()))}")
    loaded = _load(name)
    if isinstance(loaded, str):
        raise BackendError(f"the {name} back end is unavailable: {loaded}")
    return loaded


def backends() -> list[Backend]:
    """The installed back ends whose plug-ins load."""
    return [loaded for loaded in map(_load, names()) if not isinstance(loaded, str)]


_statuses: dict[str, Status] = {}


def _checked_devices(backend: Backend) -> tuple[Device, ...]:
    with existing_working_folder():
        found = tuple(backend.find_devices())
    if not found:
        raise BackendError("it found no device")
    _core.check_library(str(backend.native_library()))
    return found


def status(name: str) -> Status:
    """A back end's devices, or why it has none. It is asked only once."""
    if name not in _statuses:
        loaded = _load(name)
        try:
            found = Status(problem=loaded) if isinstance(loaded, str) else Status(_checked_devices(loaded))
        except Exception as error:
            found = Status(problem=str(error) if isinstance(error, Error) else repr(error))
        _statuses.setdefault(name, found)  # of threads that race, all use the first one's devices
    return _statuses[name]


def _comes_last(name: str) -> bool:
    """Whether a back end's devices are listed last, so that a fallback does not change the numbers of others.

    A built-in back end that replaces a plug-in keeps that plug-in's place.
    """
    loaded = _load(name)
    return not isinstance(loaded, str) and loaded.priority < 0 and not replaces_a_plug_in(name)


def devices(backend: str | None = None) -> list[Device]:
    """Lists the devices that anygemm can run on.

    The command `anygemm devices` also says why a back end has none.

    Args:
        backend: The name of one back end, such as "cuda". By default, the devices of all of them are listed.

    Example:
        >>> "cpu" in [each.kind for each in ag.devices()]
        True
    """
    backend = spelled(backend)
    if backend in (None, "auto"):
        return [device for name in sorted(names(), key=_comes_last) for device in status(name).devices]
    if backend not in names():
        backend_named(backend)  # raises the error that lists the installed ones
    return list(status(backend).devices)


def unavailable(what: str, backends: list[str]) -> BackendError:
    """The error for a missing device. It says what is wrong with each of these back ends."""
    problems = "".join(f"\n  {name}: {status(name).problem or 'it has no such device'}" for name in backends)
    return BackendError(f"there is no {what}:{problems or ' no back end is installed'}")


def device_numbered(index: int, backend: str) -> Device:
    found = devices(backend)
    if not found:
        raise unavailable(f"device {index}", names(backend))
    if not 0 <= index < len(found):
        raise PlacementError(f"there is no device {index}; the devices are {found}")
    return found[index]


# A device pickles as its number, by which another process looks up its own.
device_numbered.__module__ = "anygemm"
copyreg.pickle(Device, lambda device: (device_numbered, (device.index, device.backend)))


def target_named(target: Target | str) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        raise ArgumentTypeError(f"target must be a name or an anygemm.Target, not {type(target).__name__}")
    known: dict[str, Target] = {}
    aliases: dict[str, str] = {}
    for backend in backends():
        with contextlib.suppress(Exception):
            known |= backend.targets()
            aliases |= backend.target_aliases
    if (name := Names("target", known, aliases).find(target)) is None:
        raise PlacementError(f"there is no target {target!r}; the named ones are {', '.join(known)}")
    return known[name]
