"""The kernel tests, which run on any device and mainloop. `anygemm conformance` is their command."""

from .accuracy import Failure
from .runner import STAGES, Outcome, run
from .subject import Subject, subjects

__all__ = ["STAGES", "Failure", "Outcome", "Subject", "run", "subjects"]
