"""What a back end provides. One registers a `Backend` subclass under the `anygemm.backends` entry point."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from anygemm import _core
from anygemm_builder.codegen.emitter import include_directory
from anygemm_builder.mainloops.contract import Mainloop
from anygemm_builder.model.errors import ArgumentError, BackendError, PlacementError
from anygemm_builder.model.target import Target
from anygemm_builder.model.tensors import TensorSpec
from anygemm_builder.selection.builder import PORTABLE

from .threads import get_num_threads

Memory = tuple[int, int]
"""Where an array is: DLPack's device type and number."""

HOST: Memory = (1, 0)
INTERFACE = 1
"""The version of what a back end provides: this module, the platform header and the native function table."""
PER_THREAD_STREAM = 2
"""The handle that means another stream in each thread, in DLPack as in CUDA."""

Lender = Callable[[], tuple[int, object] | None]
"""A function that allocates device memory, and gives its address and its owner. It may decline, with None."""


class Stream(NamedTuple):
    """A stream or queue of a device, on which kernels run in order."""

    handle: int = 0
    """What the native half receives; 0 is the device's default stream."""
    source: Any = None
    """The library's own object, if there is one."""


@dataclass(frozen=True, eq=False, repr=False)
class Device:
    """A device that kernels can run on. `anygemm.devices()` lists them, and any `device=` argument takes one.

    Its `str` is a name such as "cuda:0", which `device=` takes too. Only a back end constructs one.

    Args:
        plugin: The back end that found it.
        index: Its position among that back end's devices.
        name: The name of the hardware, for people to read.
        target: What the builder knows of it.
        memory: DLPack's device type and number for its memory.
        token: The number by which the back end's native half opens it.
        reads_host_memory: Whether its kernels read host arrays in place, with no copy.
        details: Anything else that the back end wants to keep with it.

    Example:
        >>> cpu = next(each for each in ag.devices() if each.kind == "cpu")
        >>> str(cpu) == f"{cpu.backend}:{cpu.index}"
        True
    """

    __module__ = "anygemm"  # the name that signatures show

    plugin: "Backend"
    index: int
    name: str
    target: Target
    memory: Memory
    token: int
    reads_host_memory: bool = False
    details: Any = field(default=None)

    @property
    def backend(self) -> str:
        """The name of its back end, such as "cuda"."""
        return self.plugin.name

    @property
    def kind(self) -> str:
        """Either "cpu" or "gpu"."""
        return self.target.kind

    @cached_property
    def native(self) -> _core.Device:
        """The handle through which anygemm launches and copies. Reading it opens the device."""
        get_num_threads()  # settles the limit that every launch is given
        return _core.Device(str(self.plugin.native_library()), self.token, self.plugin.survives_fork)

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self} {self.kind} {self.name!r}>"


class Library(ABC):
    """One kind of array: how to read it, how to make more, and where its pending work is."""

    allocates_channels_last = False
    """Whether `empty` and `shortcut` also take specs whose second axis is last in memory, and follow them."""
    awaited = False
    """Whether a call waits for its kernels, so that it holds none of these arrays once it has returned."""

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether the array is this library's. Do not import the library: unless it is imported, it has no arrays."""

    @abstractmethod
    def view(self, array: Any) -> _core.View: ...

    @abstractmethod
    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        """A row-major array in the same memory as `like`, to be written on `stream`."""

    def shortcut(self, like: Any, specs: Sequence[TensorSpec]) -> "Shortcut | None":
        """Lets a call skip `acquire` and `release`. Only a library that frees memory in stream order may offer it."""
        return None

    def lender(self, size: int, like: Any, device: Device, stream: Stream | None) -> Lender | None:
        """Lets a call take `size` bytes of workspace from this library's allocator, in place of the back end's.

        The memory is for `stream`, or if that is None, for the stream that is current when the lender is called. Its
        owner is dropped as soon as the kernels are queued, so the library must free it in stream order.
        """
        return None

    def free_idle_memory(self, device: Device) -> None:  # noqa: B027
        """Gives the device back the memory that the library's allocator is keeping for later."""

    def current_stream(self, array: Any, device: Device) -> Stream:
        return Stream()

    def names_stream(self, array: Any) -> bool:
        """False for an array that says nothing of streams. A call then goes on the stream of another of its arrays."""
        return True

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        """Orders `stream` after the array's pending work. If the caller has `chosen` the stream, that is their job."""
        own = self.current_stream(array, device)
        if not chosen and own.handle != stream.handle:
            device.native.wait(own.handle)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        """Orders the library's later work on the array after what has just been queued on `stream`."""
        if chosen or self.current_stream(array, device).handle == stream.handle:
            return
        if not device.plugin.capturing(device, stream):  # nothing runs until the graph is replayed
            device.native.wait(stream.handle)

    def deliver(self, result: Any, like: Any) -> Any:
        """What the caller gets for an array from `empty`, once its kernels are queued."""
        return result


class Shortcut(NamedTuple):
    """What the native dispatcher needs of a library to run a call without `acquire` and `release`."""

    allocators: Sequence[Callable[[], Any]]
    """A function for each spec, which allocates such an array."""
    stream_handle: Callable[[], int] | None = None
    """A function that gives the library's current stream, or None for host arrays."""
    written: Callable[[Any], object] | None = None
    """A function to call with an `out` that was written, or with a tuple of them."""


class Backend(ABC):
    """A way to compile and run kernels. Creating one must not start a device.

    Its top-level package is imported along with anygemm, so that package's `__init__` should do almost nothing.
    """

    interface: int
    """The `INTERFACE` that it was written for, as a literal."""
    name: str
    """The name of its entry point."""
    package: str
    """The package that holds `include/anygemm/platform.hpp`, `include/anygemm/entry.hpp` and `lib<package>.so`."""
    kinds: tuple[str, ...] = ("cpu", "gpu")
    """The kinds of device it may have. Work on host arrays does not wake a back end that cannot have a CPU."""
    memory_type: int = 12
    """DLPack's device type for its memory. The default is the one that DLPack keeps for extensions."""
    priority: int = 0
    """Of two CPU devices that read host memory, host arrays go to the one whose back end has the higher.

    A back end whose priority is negative is a fallback, and `anygemm.devices()` lists its devices last.
    """
    stoppable: bool = False
    """Whether kernels on its CPU devices obey `AnygemmGrid.stop`, which lets Ctrl-C end a long call."""
    compiles_in_parallel: bool = False
    """Whether the kernels of one call may be compiled side by side, on several threads."""
    survives_fork: bool = False
    """Whether a device that was opened before a fork works in the child."""
    libraries: Sequence[Library] = ()
    target_aliases: Mapping[str, str] = {}
    """Other usual names for those in `targets`, such as a card's."""

    @abstractmethod
    def find_devices(self) -> Sequence[Device]:
        """At least one device, or a `BackendError` that says what is missing and how to get it."""

    @abstractmethod
    def compile(self, source: str, target: Target, device: Device | None) -> bytes:
        """An image for the native half's `load`."""

    @abstractmethod
    def compiler_identity(self, target: Target, device: Device | None) -> str:
        """All that `compile` depends on, other than the source and the headers."""

    def targets(self) -> Mapping[str, Target]:
        """Devices that can be planned for by name, present or not."""
        return {}

    def mainloops(self, target: Target) -> Sequence[Mainloop]:
        return PORTABLE

    def intermediate(self, form: str, source: str, target: Target) -> bytes:
        """A compiled form for people to read, such as "ptx"."""
        raise ArgumentError(f"the {self.name} back end cannot emit {form}")

    def select(self, text: str) -> Device | None:
        """The device that a string of the back end's own syntax names."""
        return None

    def stream(self, given: object, device: Device) -> Stream:
        raise PlacementError(f"{device!r} takes no stream, but was given {given!r}")

    def capturing(self, device: Device, stream: Stream) -> bool:
        """Whether work on the stream is being recorded in a graph, instead of run."""
        return False

    def drain(self, device: Device) -> bool:
        """Waits for the work of other libraries on memory that they have given back. False if that must be put off."""
        return True

    def include_directories(self) -> list[Path]:
        """The compiler's include path, in order. A change to any header in them makes cached kernels stale."""
        return [include_directory(self.package), include_directory()]

    def native_library(self) -> Path:
        library = files(self.package) / f"lib{self.package}.so"
        if not library.is_file():
            raise BackendError(
                f"anygemm was built without the {self.name} back end; install its requirements, then anygemm again"
            )
        return Path(str(library))
