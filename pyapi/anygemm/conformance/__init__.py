"""The kernel tests, which run on any device and mainloop. `anygemm conformance` is their command."""

from .accuracy import Failure
from .outcome import Outcome
from .runner import STAGES, checks, offered, run, subjects
from .subject import Skipped, Subject

__all__ = ["STAGES", "Failure", "Outcome", "Skipped", "Subject", "checks", "offered", "run", "subjects"]
