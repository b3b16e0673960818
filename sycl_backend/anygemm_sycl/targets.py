"""Targets for SYCL devices, present or named."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anygemm import Target
from anygemm.plugin import Atom, Registers, matrix_atoms, processor_cores, processor_features, widest_vector_bytes

_BYTES_A_SECOND_A_CORE = 20e9
_SOCKET_BANDWIDTH = 2e11
ARCHITECTURE = "CL_CONFIG_CPU_TARGET_ARCH"
"""The variable that makes Intel's CPU runtime compile for another processor. It is read when the runtime starts."""
SUB_GROUP_SIZES = {"xe-lp": 8, "xe-hpg": 8, "xe-hpc": 16, "xe2": 16}
"""The narrowest sub-group of each GPU. Its lanes share one thread's registers, so fewer lanes get more each."""
SCALAR_REGISTERS = 96
MATRIX_REGISTERS = Registers(of_a_lane=128, of_a_unit=131072, spare=40, for_a_load=2)


def _matrix_features(architecture: str) -> tuple[str, ...]:
    lanes = SUB_GROUP_SIZES.get(architecture)
    return ("dpas", f"dpas{lanes}") if lanes and architecture != "xe-lp" else ()


def _cpu(name: str, cores: int, vector_bytes: int, cache_bytes: int, **limits: Any) -> Target:
    return Target(
        name,
        backend="sycl",
        architecture=f"cpu{8 * vector_bytes}",
        kind="cpu",
        compute_units=cores,
        vector_bytes=vector_bytes,
        cache_bytes=cache_bytes,
        clock_hz=3e9,
        bandwidth=min(_SOCKET_BANDWIDTH, cores * _BYTES_A_SECOND_A_CORE),
        **limits,
    )


def _intel_gpu(name: str, cores: int, cache_mib: int, memory_gib: int, ghz: float, gbs: float, f64: bool) -> Target:
    return Target(
        name,
        backend="sycl",
        architecture=name,
        compute_units=cores,
        max_work_items=512,
        shared_bytes=64 * 1024,
        cache_bytes=cache_mib << 20,
        memory_bytes=memory_gib << 30,
        f64=f64,
        atomic_adds=("f32", "int32", "uint32", *["f64"] * f64),
        clock_hz=ghz * 1e9,
        bandwidth=gbs * 1e9,
        features=_matrix_features(name),
        registers=SCALAR_REGISTERS,
    )


NAMED = {
    each.name: each
    for each in (
        _cpu("avx2", 8, 32, 512 * 1024, features=("avx2", "fma")),
        _cpu("avx512", 32, 64, 1024 * 1024, features=("avx2", "fma", "avx512f")),
        _intel_gpu("xe-lp", 6, 4, 8, 1.3, 68, f64=False),  # Iris Xe
        _intel_gpu("xe-hpg", 32, 16, 16, 2.1, 560, f64=False),  # Arc A770
        _intel_gpu("xe-hpc", 56, 108, 48, 1.55, 1228, f64=True),  # Data Center GPU Max 1100
        _intel_gpu("xe2", 20, 18, 12, 2.85, 456, f64=True),  # Arc B580
    )
}
ALIASES = {"alchemist": "xe-hpg", "a770": "xe-hpg", "pvc": "xe-hpc", "battlemage": "xe2", "b580": "xe2"}


def atoms_of(target: Target) -> Sequence[Atom]:
    """The target's matrix instructions for the size of sub-group that its kernels are compiled with."""
    atoms = matrix_atoms(set(target.features) & set(_matrix_features(target.architecture)))
    if target.architecture == "xe2":  # its cores have half the rate of Xe-HPC's
        return [replace(each, rate=each.rate and each.rate / 2) for each in atoms]
    return atoms


def _second_level_cache() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return 512 * 1024


def capped_architecture() -> str:
    """The value of `ARCHITECTURE` that ANYGEMM_MAX_ISA calls for, or "" if it calls for none."""
    names = {64: "", 32: "core-avx2", 16: "corei7"}
    return names[widest_vector_bytes()] if os.environ.get("ANYGEMM_MAX_ISA") else ""


def target_of(device: Any, has_matrix_units: bool = False, generation: int = 0) -> Target:
    limits = {
        "max_work_items": device.max_work_group_size,
        "shared_bytes": device.local_mem_size,
        "memory_bytes": device.global_mem_size,
        "f64": device.has_aspect_fp64,
        "atomic_adds": ("f32", "int32", "uint32", *["f64"] * (device.has_aspect_fp64 and device.has_aspect_atomic64)),
    }
    name = device.name.strip()
    if device.is_cpu:
        vector_bytes = min(widest_vector_bytes(), max(16, 4 * device.native_vector_width_float))
        features = processor_features()
        if "Intel" not in device.sycl_platform.vendor or os.environ.get(ARCHITECTURE, "") != capped_architecture():
            features = ()  # the runtime takes no inline assembly, or the registers that it compiles for are unknown
        cores = min(int(device.max_compute_units), processor_cores())
        return _cpu(name, cores, vector_bytes, _second_level_cache(), features=features, **limits)
    # A GPU reports its vector engines; about eight of them share a work-group's memory.
    units = max(1, device.max_compute_units // 8)
    by_lanes = {8: "xe-hpg", 16: "xe2" if generation >= 20 else "xe-hpc"}
    like = by_lanes.get(min(device.sub_group_sizes, default=0), "") if "Intel" in device.vendor else ""
    limits |= {"cache_bytes": max(1, device.global_mem_cache_size), "registers": SCALAR_REGISTERS}
    limits |= {"features": _matrix_features(like) if has_matrix_units else ()}
    return Target(name, backend="sycl", architecture=like, compute_units=units, **limits)
