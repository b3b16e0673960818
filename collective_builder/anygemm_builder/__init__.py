"""The collective builder: from a problem and a target to C++ source and a list of launches. It needs no device."""
