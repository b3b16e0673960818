"""Times anygemm beside the peers that are installed. Nothing else in the library uses a peer."""

from .measure import Result, measure
from .workloads import SUITES, Workload, suite

__all__ = ["SUITES", "Result", "Workload", "measure", "suite"]
