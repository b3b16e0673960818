"""Times anygemm beside the peers that are installed. Nothing else in the library uses a peer."""

from .contest import Workload
from .measure import Result, measure
from .products import Product
from .suites import SUITES, suite

__all__ = ["SUITES", "Product", "Result", "Workload", "measure", "suite"]
