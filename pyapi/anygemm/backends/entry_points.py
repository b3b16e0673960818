"""The back ends that are installed. This runs on import, so it needs nothing else of anygemm."""

import contextlib
import importlib
from functools import cache
from importlib.metadata import EntryPoint, entry_points


@cache
def _declared() -> list[EntryPoint]:
    return sorted(entry_points(group="anygemm.backends"), key=lambda point: (point.name, _is_built_in(point)))


def _is_built_in(point: EntryPoint) -> bool:
    return point.dist is not None and point.dist.name == "anygemm"


@cache
def installed() -> dict[str, EntryPoint]:
    """The entry points, in the order of their names. A built-in back end replaces a plug-in of the same name."""
    return {point.name: point for point in _declared()}


def replaces_a_plug_in(name: str) -> bool:
    return sum(point.name == name for point in _declared()) > 1


def import_plugins() -> None:
    """Lets each back end set up the process before any library queries a device. The registry reports a failure."""
    for point in installed().values():
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(point.module.partition(".")[0])
