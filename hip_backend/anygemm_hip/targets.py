"""AMD GPUs that can be planned for by name, and what each architecture has."""

from collections.abc import Sequence
from dataclasses import replace

from anygemm import Target
from anygemm.plugin import Atom, Registers, matrix_atoms

REGISTERS = Registers(of_a_lane=256, of_a_unit=131072, spare=68, for_a_load=2)


def features_of(architecture: str) -> tuple[str, ...]:
    if architecture == "gfx90a":
        return "mfma", "mfma_i8_k16"
    if architecture in ("gfx942", "gfx950"):
        return "mfma", "mfma_i8_k32"
    if architecture.startswith(("gfx110", "gfx115")):
        return "wmma", "wmma_gfx11"
    return ("wmma", "wmma_gfx12") if architecture.startswith("gfx120") else ()


def architecture_of(target: Target) -> str:
    """The name without its options: "gfx90a" for "gfx90a:sramecc+:xnack-"."""
    return target.architecture.partition(":")[0].strip().lower()


def atoms_of(architecture: str) -> Sequence[Atom]:
    atoms = matrix_atoms(features_of(architecture))
    if "mfma_i8_k32" not in features_of(architecture):
        return atoms
    # From CDNA 3 on, the same instructions for 16-bit floats take half as long.
    return [replace(x, rate=2 * x.rate) if x.rate and x.types and x.types[0].a.size == 2 else x for x in atoms]


def hip_target(
    name: str,
    architecture: str,
    units: int,
    shared_bytes: int,
    cache_bytes: int,
    memory_bytes: int,
    clock_hz: float,
    bandwidth: float,
) -> Target:
    return Target(
        name,
        backend="hip",
        architecture=architecture,
        compute_units=units,
        max_work_items=1024,
        shared_bytes=shared_bytes,
        cache_bytes=cache_bytes,
        memory_bytes=memory_bytes,
        atomic_adds=("f32", "f64", "int32", "uint32"),
        clock_hz=clock_hz,
        bandwidth=bandwidth,
        features=features_of(architecture),
        registers=128,
    )


NAMED = {
    name: hip_target(name, name, units, 64 << 10, cache << 20, memory << 30, ghz * 1e9, tbs * 1e12)
    for name, units, cache, memory, ghz, tbs in (
        # compute units as HIP counts them, L2 MiB, memory GiB, GHz, TB/s
        ("gfx90a", 104, 8, 64, 1.7, 1.6),  # MI210
        ("gfx942", 304, 4, 192, 2.1, 5.3),  # MI300X
        ("gfx1100", 48, 6, 24, 2.5, 0.96),  # RX 7900 XTX
        ("gfx1201", 32, 8, 16, 2.97, 0.64),  # RX 9070 XT
    )
}

_NICKNAMES = {
    "gfx90a": ("cdna2", "mi210", "mi250", "mi250x"),
    "gfx942": ("cdna3", "mi300", "mi300x"),
    "gfx1100": ("rdna3", "rx7900xtx"),
    "gfx1201": ("rdna4", "rx9070xt"),
}
ALIASES = {alias: name for name, nicknames in _NICKNAMES.items() for alias in nicknames}
