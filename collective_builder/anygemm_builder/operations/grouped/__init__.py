"""Grouped products: many of different sizes in one kernel, with gathered rows and scattered results."""
