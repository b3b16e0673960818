"""A user's epilogue function: traced, given types, and then evaluated by NumPy or written as C++."""
