"""What the host's processor offers, for back ends that run on it."""

from functools import cache


@cache
def processor_features() -> tuple[str, ...]:
    """Its instruction sets, by the names that Linux gives them, such as "avx512_bf16" or "i8mm"."""
    with open("/proc/cpuinfo") as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return tuple(sorted(listed.partition(":")[2].split()))
