"""How many of the host's cores the process may use, for back ends that run on it."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .control_groups import control_groups


@cache
def processor_cores() -> int:
    """The cores that the process may use: the least of its affinity, its CPU quota and `DPCPP_CPU_NUM_CUS`."""
    cores = min([len(os.sched_getaffinity(0)), *cpu_quotas(Path("/"))])
    return min(cores, count_in("DPCPP_CPU_NUM_CUS") or cores)


def count_in(variable: str) -> int | None:
    """The positive number in an environment variable, or the first of a list of them. Other text is ignored."""
    try:
        count = int(os.environ.get(variable, "").partition(",")[0])
    except ValueError:
        return None
    return count if count > 0 else None


def cpu_quotas(root: Path) -> Iterator[int]:
    """The quotas of the process's control group and of those above it, each rounded up to whole cores."""
    for folder in control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and version 1
            with contextlib.suppress(OSError, ValueError):  # with no quota, they hold "max" or -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)
