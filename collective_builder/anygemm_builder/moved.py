"""Keeps pickles from release 4b60035 loading. They name modules that have since moved."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any


class _MovedModule(ModuleType):
    """Stands in for an old module. It imports the new one only when one of its names is asked for."""

    def __init__(self, old_name: str, new_name: str) -> None:
        super().__init__(old_name)
        self._new_name = new_name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that look through `sys.modules` must not set off an import
            raise AttributeError(name)
        return getattr(importlib.import_module(self._new_name), name)


def redirect(package: str, moves: Mapping[str, str]) -> None:
    """Makes each of a package's old module names lead to the new one."""
    for old, new in moves.items():
        sys.modules[f"{package}.{old}"] = _MovedModule(f"{package}.{old}", f"{package}.{new}")
