"""Keeps pickles from release 4b60035 loading. They name modules that have since moved."""

import importlib
import sys
from collections.abc import Iterable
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

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """`from anygemm import matmul` finds this module. Asking the package again raises the error that helps."""
        package, _, name = self.__name__.rpartition(".")
        return getattr(sys.modules[package], name)(*args, **keywords)


def redirect(old_names: Iterable[str], new_name: str) -> None:
    """Makes each of the old module names lead to the new module."""
    for old_name in old_names:
        sys.modules[old_name] = _MovedModule(old_name, new_name)
