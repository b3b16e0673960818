"""Finds the folders in which Linux states a container's limits, in either version of control groups."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders that may hold this process's limits for a controller, which is "cpu" or "memory".

    They are those of its own group and of each one above. A container often has its own mounted as the top of the tree.
    """
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names no controllers
                group = Path(path.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (mount / each for each in (group, *group.parents))
