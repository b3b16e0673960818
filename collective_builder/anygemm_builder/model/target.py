"""What the builder needs to know about a device."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

from .dtypes import as_dtype
from .errors import ArgumentError

_POSITIVE = ("compute_units", "max_work_items", "cache_bytes", "memory_bytes", "clock_hz", "bandwidth", "registers")


def _listed(given: object, field: str) -> tuple[Any, ...]:
    """The entries of a field that takes several names. They are read once, as `given` may be a generator."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(f"a target's {field} must be a list of names, not {given!r}")
    return tuple(given)


@dataclass(frozen=True)
class Target:
    """A device's limits and rough speed, to plan for a device that need not be present.

    The defaults describe a modest GPU.

    Args:
        name: What messages call it.
        backend: The back end that compiles for it, or None for any.
        architecture: Its generation in the back end's own terms, such as "sm90".
        kind: "cpu" or "gpu".
        compute_units: Its cores, or multiprocessors.
        max_work_items: The most work-items in one work-group.
        shared_bytes: The work-group memory that one group may use.
        vector_bytes: The width of a SIMD register that one work-item has to itself: 16, 32 or 64, or 0 on a GPU.
        cache_bytes: The size of the second-level cache: a core's on a CPU, and the whole device's on a GPU.
        memory_bytes: The size of its main memory.
        f64: Whether it has double precision.
        atomic_adds: The types, such as "f32", for which the platform header has `atomic_add`.
        clock_hz: Its cycles a second.
        bandwidth: The bytes that main memory moves in a second.
        features: Its instruction sets, such as "avx512_bf16" or "wgmma". An atom names those that it needs.
        registers: On a GPU, the 32-bit values that a work-item of scalar code can hold before its compiler may spill.

    Example:
        >>> small = ag.Target("small", max_work_items=64, shared_bytes=16 * 1024)
        >>> spec = ag.TensorSpec((1024, 1024), "f32")
        >>> ag.Plan(ag.gemm, (spec, spec), {}, small).config.mainloop
        'universal'
    """

    __module__ = "anygemm"  # the name that pickles use

    name: str = "custom"
    _: KW_ONLY
    backend: str | None = None
    architecture: str = ""
    kind: Literal["cpu", "gpu"] = "gpu"
    compute_units: int = 16
    max_work_items: int = 256
    shared_bytes: int = 32 * 1024
    vector_bytes: int = 0
    cache_bytes: int = 1024 * 1024
    memory_bytes: int = 8 * 2**30
    f64: bool = True
    atomic_adds: tuple[str, ...] = ()
    clock_hz: float = 1.5e9
    bandwidth: float = 4e11
    features: tuple[str, ...] = ()
    registers: int = 255

    def __post_init__(self) -> None:
        value: object
        for name in _POSITIVE:
            if not (isinstance(value := getattr(self, name), Real) and float(value) > 0):
                raise ArgumentError(f"a target's {name} must be positive, not {value!r}")
        if not (isinstance(value := self.shared_bytes, Real) and float(value) >= 0):
            raise ArgumentError(f"a target's shared_bytes must be 0 or more, not {value!r}")
        atomic_adds, features = _listed(self.atomic_adds, "atomic_adds"), _listed(self.features, "features")
        if not all(isinstance(each, str) for each in features):
            raise ArgumentError(f"a target's features must be a list of names, not {features!r}")
        object.__setattr__(self, "atomic_adds", tuple(as_dtype(each, "atomic_adds").name for each in atomic_adds))
        object.__setattr__(self, "features", tuple(sorted(set(features))))
        if self.vector_bytes not in (0, 16, 32, 64):
            raise ArgumentError(f"a target's vector_bytes must be 0, 16, 32 or 64, not {self.vector_bytes!r}")

    @property
    def workspace_bytes(self) -> int:
        """The most scratch memory that a call may take in order to run faster."""
        return min(2**30, self.memory_bytes // 8)
