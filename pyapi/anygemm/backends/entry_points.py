"""The back ends that are installed. This is all that runs on import, so it needs nothing else of anygemm."""

import contextlib
import importlib
from functools import cache
from importlib.metadata import EntryPoint, entry_points


@cache
def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in sorted(entry_points(group="anygemm.backends"), key=lambda point: point.name)}


def import_plugins() -> None:
    """Lets each back end set up the process before any library queries a device. The registry reports a failure."""
    for point in installed().values():
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(point.module.partition(".")[0])
