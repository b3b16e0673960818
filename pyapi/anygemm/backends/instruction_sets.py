"""The instruction sets of the host's processor that kernels may use."""

import ctypes
import os
import platform
from functools import cache

from anygemm_builder.model.spelling import Names

_X86_LEVELS = {
    "sse4": (),
    "avx2": ("avx", "fma", "f16c"),
    "avx_vnni": ("avx_",),
    "avx512": ("avx512",),
    "avx512_vnni": ("avx512_vnni",),
    "avx512_bf16": ("avx512_bf16",),
    "amx": ("amx",),
}
_ARM_LEVELS = {"neon": (), "dotprod": ("asimddp",), "i8mm": ("i8mm",), "bf16": ("bf16",)}
"""The values of ANYGEMM_MAX_ISA in rising order, each with the beginnings of the names of the features that it adds."""

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {"asimd": (_AT_HWCAP, 1), "asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def processor_features() -> tuple[str, ...]:
    """Its instruction sets up to ANYGEMM_MAX_ISA, by the names that Linux gives them, such as "avx512_bf16"."""
    is_arm = platform.machine() == "aarch64"
    features = _of_arm() if is_arm else _listed()
    if highest := os.environ.get("ANYGEMM_MAX_ISA"):
        features = capped(features, highest, is_arm)
    if "amx_tile" in features and not _may_use_amx():
        features = capped(features, "avx512_bf16", is_arm)
    return tuple(sorted(features))


def capped(features: set[str], highest: str, is_arm: bool) -> set[str]:
    """The features that belong to no level above `highest`."""
    levels = _ARM_LEVELS if is_arm else _X86_LEVELS
    names = Names("ANYGEMM_MAX_ISA", levels)
    above = names.names[names.names.index(names.read(highest)) + 1 :]
    beginnings = tuple(beginning for name in above for beginning in levels[name])
    return {each for each in features if not each.startswith(beginnings)}


def _listed() -> set[str]:
    with open("/proc/cpuinfo") as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").partition(":")[2].split())


def _of_arm() -> set[str]:
    """An emulator may show the host's /proc/cpuinfo, but it fills in the auxiliary vector itself."""
    read = ctypes.CDLL(None).getauxval
    read.restype, read.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return {name for name, (word, bit) in _ARM_BITS.items() if read(word) >> bit & 1}


def _may_use_amx() -> bool:
    """Linux kills a process that uses AMX's registers without having asked."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def widest_vector_bytes() -> int:
    features = processor_features()
    return 64 if "avx512bw" in features else 32 if "avx2" in features else 16
