"""How much more memory there is: on a device, or under the limits of the process, its container and the machine."""

import contextlib
import os
import resource
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from anygemm_builder.model.errors import OutOfMemoryError

from .control_groups import control_groups
from .protocol import Device

_SMALL_BYTES = 16 * 2**20
"""Less than this is left to the allocator, which may well have it at hand."""
_ROOT = Path("/")


class Limit(NamedTuple):
    name: str
    total: int
    used: int = 0

    @property
    def free(self) -> int:
        return max(0, self.total - self.used)

    def __str__(self) -> str:
        left = f", of which {size_text(self.free)} is left" if self.used else ""
        return f"the limit is {size_text(self.total)} ({self.name}){left}"


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def require(needs: Mapping[str, float], device: Device | None, way_out: str) -> None:
    """Raises unless these bytes, named by purpose, fit in the device's memory, or with None in the host's."""
    if (total := sum(needs.values())) < _SMALL_BYTES:
        return
    if device is None or device.kind == "cpu":
        limit = tightest()
    else:
        limit = Limit(f"the memory of {device.name}", device.target.memory_bytes)
    if total > limit.free:
        parts = (f"{size_text(size)} for {what}" for what, size in needs.items() if size > total / 100)
        raise OutOfMemoryError(f"this needs {' and '.join(parts)}, but {limit}; {way_out}")


def tightest(mapped: int = 0) -> Limit:
    """The limit that leaves the least room, once `mapped` more bytes of address space have gone to code and stacks."""
    rows = (line.split() for line in Path("/proc/self/status").read_bytes().splitlines())
    usage = {row[0].rstrip(b":"): int(row[1]) << 10 for row in rows if len(row) == 3 and row[2] == b"kB"}
    resident = usage.get(b"RssAnon", 0)  # the other resident pages can be dropped, and read again from their files
    limits = [Limit("the machine's memory", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))]
    limits += [Limit("the container's memory", total, resident) for total in _container_limits()]
    for kind, name, used in (
        (resource.RLIMIT_AS, "the address space set by ulimit -v", usage[b"VmSize"] + mapped),
        (resource.RLIMIT_DATA, "the data size set by ulimit -d", usage[b"VmData"]),
    ):
        if (total := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(Limit(name, total, used))
    return min(limits, key=lambda limit: limit.free)


def _container_limits() -> list[int]:
    """The memory limits of the process's control group and of those above it."""
    found = []
    for folder in control_groups(_ROOT, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # version 2, and version 1
            with contextlib.suppress(OSError, ValueError):  # with no limit, the first holds "max"
                found.append(int((folder / name).read_bytes()))
    return found
