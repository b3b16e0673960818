"""The host back end, for any CPU: the portable headers, the system's C++ compiler, and threads."""
