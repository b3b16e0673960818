"""Writes each launch's C++ source and parameters, for mainloops and for helper passes."""
