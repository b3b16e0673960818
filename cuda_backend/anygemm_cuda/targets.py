"""NVIDIA GPUs that can be planned for by name. Each has the figures of one well-known card."""

from anygemm import Target


def cuda_target(
    name: str,
    capability: int,
    units: int,
    shared_bytes: int,
    cache_bytes: int,
    memory_bytes: int,
    clock_hz: float,
    bandwidth: float,
) -> Target:
    return Target(
        name,
        backend="cuda",
        architecture=f"sm{capability}",
        compute_units=units,
        max_work_items=1024,
        shared_bytes=shared_bytes,
        cache_bytes=cache_bytes,
        memory_bytes=memory_bytes,
        atomic_adds=("f32", "f64", "int32", "uint32", "f16", *["bf16"] * (capability >= 90)),
        clock_hz=clock_hz,
        bandwidth=bandwidth,
        features=features_of(capability),
    )


def features_of(capability: int) -> tuple[str, ...]:
    has = {
        "mma_sm70": 70 <= capability <= 90,
        "mma_sm75": capability >= 75,
        "cp_async": capability >= 80,
        "mma": capability >= 80,
        "tma": capability == 90,
        "wgmma": capability == 90,
    }
    return tuple(feature for feature, present in has.items() if present)


def capability_of(target: Target) -> int:
    """The compute capability, such as 90. A target that names none gets the oldest that NVRTC 13 compiles for."""
    digits = "".join(filter(str.isdecimal, target.architecture))
    return int(digits or 75)


NAMED = {
    f"sm{capability}": cuda_target(
        f"sm{capability}", capability, units, shared << 10, cache << 20, memory << 30, ghz * 1e9, tbs * 1e12
    )
    for capability, units, shared, cache, memory, ghz, tbs in (
        # multiprocessors, shared KiB, L2 MiB, memory GiB, GHz, TB/s
        (70, 80, 96, 6, 16, 1.53, 0.9),  # V100
        (75, 40, 64, 4, 16, 1.59, 0.32),  # T4
        (80, 108, 163, 40, 80, 1.41, 2.0),  # A100
        (86, 84, 99, 6, 48, 1.74, 0.7),  # A40
        (89, 142, 99, 96, 48, 2.52, 0.86),  # L40S
        (90, 132, 227, 50, 80, 1.98, 3.35),  # H100
        (100, 148, 227, 126, 180, 1.96, 8.0),  # B200
        (120, 170, 99, 96, 32, 2.41, 1.79),  # RTX 5090
    )
}

_NICKNAMES = {
    70: ("7.0", "volta", "v100"),
    75: ("7.5", "turing", "t4"),
    80: ("8.0", "ampere", "a100"),
    86: ("8.6", "a40"),
    89: ("8.9", "ada", "l40s"),
    90: ("9.0", "hopper", "h100", "h200", "sm90a"),
    100: ("10.0", "b200", "sm100a"),
    120: ("12.0", "rtx5090", "sm120a"),
}
ALIASES = {
    alias: f"sm{capability}"
    for capability, nicknames in _NICKNAMES.items()
    for alias in (*nicknames, str(capability), f"compute{capability}")
}
