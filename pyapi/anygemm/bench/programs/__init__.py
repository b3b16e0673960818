"""The `programs` suite: whole programs timed by the wall clock, each in a process of its own with an empty cache."""

from .runner import PROGRAMS, run, table
from .timing import Timing

__all__ = ["PROGRAMS", "Timing", "run", "table"]
