"""What the builder needs to know about a device."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from .dtypes import as_dtype
from .errors import ArgumentError


@dataclass(frozen=True)
class Target:
    """A device's limits and rough speed. The defaults describe a modest GPU."""

    __module__ = "anygemm"  # the name that pickles use

    name: str = "custom"
    _: KW_ONLY
    backend: str | None = None
    """The back end that compiles for it; None for any."""
    architecture: str = ""
    """In the back end's own terms, such as "sm90"."""
    kind: Literal["cpu", "gpu"] = "gpu"
    compute_units: int = 16
    """Cores, or multiprocessors."""
    max_work_items: int = 256
    """In one work-group."""
    shared_bytes: int = 32 * 1024
    """Work-group memory that one group may use."""
    vector_bytes: int = 0
    """The width of a SIMD register that one work-item has to itself; 0 on a GPU."""
    cache_bytes: int = 1024 * 1024
    """The second-level cache: a core's on a CPU, the whole device's on a GPU."""
    memory_bytes: int = 8 * 2**30
    f64: bool = True
    atomic_adds: tuple[str, ...] = ()
    """The types, such as "f32", for which the platform header has `atomic_add`."""
    clock_hz: float = 1.5e9
    bandwidth: float = 4e11
    """Of main memory, in bytes a second."""
    features: tuple[str, ...] = ()
    """The instruction sets that it has, such as "avx512_bf16" or "wgmma". An atom names those that it needs."""
    registers: int = 255
    """On a GPU, the 32-bit values that a work-item of scalar code can hold before its compiler may spill."""

    def __post_init__(self) -> None:
        for name in (
            "compute_units",
            "max_work_items",
            "cache_bytes",
            "memory_bytes",
            "clock_hz",
            "bandwidth",
            "registers",
        ):
            if not getattr(self, name) > 0:
                raise ArgumentError(f"a target's {name} must be positive, not {getattr(self, name)!r}")
        object.__setattr__(self, "atomic_adds", tuple(as_dtype(each, "atomic_adds").name for each in self.atomic_adds))
        if isinstance(self.features, str) or not all(isinstance(each, str) for each in self.features):
            raise ArgumentError(f"a target's features must be a list of names, not {self.features!r}")
        object.__setattr__(self, "features", tuple(sorted(set(self.features))))
        if self.vector_bytes not in (0, 16, 32, 64):
            raise ArgumentError(f"a target's vector_bytes must be 0, 16, 32 or 64, not {self.vector_bytes!r}")

    @property
    def workspace_bytes(self) -> int:
        """The most scratch memory that a call may take in order to run faster."""
        return min(2**30, self.memory_bytes // 8)
