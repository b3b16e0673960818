from collections.abc import Callable, Sequence
from typing import Any

class View:
    """Where an array's elements are. Types are coded as `DType.code`, strides are in bytes."""

    address: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: tuple[int, int]
    writable: bool
    native: bool
    owner: Any
    digest: bytes
    alignment: int
    def __init__(
        self,
        address: int,
        dtype: int,
        shape: Sequence[int],
        strides: Sequence[int],
        memory: tuple[int, int],
        *,
        writable: bool = True,
        native: bool = True,
        owner: object = None,
        digest: bytes = b"",
    ) -> None:
        """`digest` is added to the dispatcher's key. A list of arrays has one in place of a shape and strides."""
    @staticmethod
    def from_dlpack(capsule: object) -> View: ...
    def to_dlpack(self, versioned: bool, copied: bool = False) -> object: ...

NameOf = Callable[[int], str]  # what errors call the argument at a position

class Arguments:
    """The arrays and scalars of one call: operands, then element-wise inputs, then outputs."""

    aliased: bool
    twins: bool
    """Whether the two operands start at one address, and span the same bytes."""
    interleaved: bool
    objects: list[Any]
    def __init__(self, name_of: NameOf, objects: tuple[object, ...], operands: int, outputs: int, /) -> None: ...
    def copy(self) -> Arguments: ...
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Any: ...
    def __setitem__(self, position: int, value: object, /) -> None: ...
    def view(self, position: int, /) -> View | None: ...
    def key_without_rows(self) -> tuple[int, bytes]:
        """M, and a key that is equal for calls that differ only in M. M is 0 unless `b` is a single matrix, and
        every other array has either one row or the leading axes of `a`, evenly spaced."""

class Device:
    has_clock: bool
    def __init__(self, library: str, token: int, survives_fork: bool, /) -> None: ...
    def require_usable(self) -> None: ...
    def copy(self, stream: int, to: int, source: int, size: int, /) -> None: ...
    def wait(self, stream: int, /) -> None: ...

class Kernel:
    def __init__(self, device: Device, image: bytes, shared_bytes: int, /) -> None: ...

class Buffer:
    """Device memory, released on the default stream when dropped."""

    address: int
    def __init__(self, device: Device, size: int, stream: int, /) -> None: ...

class Event:
    """The point that a stream had been filled to when this was made."""

    def __init__(self, device: Device, stream: int, timed: bool = False) -> None: ...
    def seconds_since(self, start: Event, /) -> float:
        """Waits for this event. Both must be timed, on a device that has a clock."""
    def poll(self, block: bool, /) -> bool: ...

class Slot:
    def __init__(
        self, offset: int, argument: int, shift: int, scalar: int, recipe: bytes, rows_at: tuple[int, ...], /
    ) -> None: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        groups: int,
        items: int,
        cluster: int,
        params: bytes,
        slots: list[Slot],
        rows_at: tuple[int, ...],
        /,
    ) -> None: ...

class Program:
    def __init__(
        self, device: Device, launches: list[Launch], workspace_bytes: int, tables: bytes, stoppable_seconds: float, /
    ) -> None:
        """`stoppable_seconds` is the estimated time on one thread, or 0 if Ctrl-C cannot stop the kernels."""
    def with_rows(self, rows: int, /) -> Program:
        """A copy with this value at each of the `rows_at`."""
    def fix_numbers(self, arguments: Arguments, /) -> None:
        """Builds the numbers among the arguments into the launches, for XLA's handlers."""
    def run(self, arguments: Arguments, stream: int, wait: bool, lent: int = 0, kept: int = 0) -> None:
        """`lent` is the address of a workspace, if the back end is not to allocate one.

        `kept` is the address of what has been derived from a constant operand.
        """

class DirectCall:
    """A variant that needs nothing but its program run, which `Dispatcher` then does without Python."""

    def __init__(
        self,
        program: Program,
        allocators: list[tuple[int, Callable[[], object]]],
        given: list[int],
        stream_handle: Callable[[], int] | None,
        lender: Callable[[], tuple[int, object] | None] | None,
        keeper: Callable[[Any], int] | None,
        written: Callable[[Any], object] | None,
        allocation_failed: Callable[[int, Exception], None],
        package: Callable[[tuple[Any, ...]], Any] | None,
        synchronous: bool,
    ) -> None: ...

class Dispatcher:
    """The newest `capacity` variants of one request.

    A call's objects go through `read` first, unless that is None. `build` makes a missing variant: a callable with a
    `direct` attribute. Neither may refer to the dispatcher, because the garbage collector cannot see into it.

    After a variant's `calls_to_review` more calls, unless that is 0, it is replaced by what its `review` returns.
    """

    def __init__(
        self, name_of: NameOf, operands: int, outputs: int, read: Any, build: Callable[[Arguments], Any], capacity: int
    ) -> None: ...
    def call(self, objects: tuple[object, ...], stream: object, /) -> Any: ...
    def prepare(self, arguments: Arguments, /) -> Any:
        """Returns the variant for these arguments, without running it."""
    def clear(self) -> None: ...

def tabulate(name_of: NameOf, objects: tuple[object, ...], /) -> tuple[Any, list[Any]]:
    """A table with a column for each object, and what keeps each one's memory alive.

    Its rows are: address; the last two byte strides; the last two extents; the number of axes, or -1 for what is
    not an array; type; the two numbers of the memory; writable; native.
    """

def set_describer(describe: Callable[[NameOf, int, Any], View | complex], /) -> None: ...
def add_numpy_dtype(dtype: object, code: int, /) -> None: ...
def learn_tensors(
    examples: list[Any],
    library: str,
    gauges: list[tuple[dict[str, Any], str, Any]],
    alarms: list[Any],
    grad_enabled: Any,
    /,
) -> None:
    """Lets this module read PyTorch's tensors of the examples' types. `library` is loaded, and links to libtorch.

    While PyTorch may be tracing, the describer reads them instead. That is while the variable that a gauge names has
    another value than the gauge's, or one of the alarms returns something true.
    """

def kind_of_tensors(objects: tuple[object, ...], /) -> int:
    """0 unless each is None or a real floating tensor that nothing traces. Then 1, or 2 if autograd records."""

def stamp_tensors(objects: tuple[object, ...], /) -> int | None:
    """A number that changes when the storage of a tensor among these is resized; None if PyTorch may be tracing."""

def chosen_stream() -> object:
    """The stream that was given to the `Dispatcher.call` that this thread is in, or None."""

def check_library(library: str, /) -> None:
    """Raises unless it is a back end's native half, of this version."""

def thread_limit() -> int:
    """The most CPU threads that a launch may use. It is 0 until it has been set."""

def set_thread_limit(limit: int, /) -> None: ...
def begin_exit() -> None:
    """From now on, destructors leave devices alone, and every call waits for its kernels."""

def xla_handlers(prepare: Callable[[str, int], tuple[Program, list[int]]], /) -> tuple[object, object]:
    """Capsules with the handlers for the host and for CUDA. `native/xla.hpp` says what `prepare` does."""
