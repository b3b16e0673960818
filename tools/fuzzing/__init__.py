"""The parts of tools/fuzz.py. A `Trial` draws one case from a seed, and `workers` runs trials in other processes."""
