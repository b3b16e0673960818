"""The array libraries that the core knows. Back ends add those of their own devices."""

import numbers
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends import registry
from anygemm.backends.protocol import HOST, Device, Library, Shortcut, Stream
from anygemm.epilogue import per_group
from anygemm_builder.model.dtypes import BY_CODE, as_dtype
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, Error
from anygemm_builder.model.tensors import TensorSpec, dense_strides, result_strides

from .array import Array, Exporter, OwnArrays
from .foreign import is_instance
from .packed import PackedOperands
from .torch_tensors import TORCH

_TRACED_BY_JAX = "it is being traced by JAX; use anygemm.jax, whose functions work under jit, vmap and grad"


def _check_entries(nested: list[Any] | tuple[Any, ...]) -> None:
    """Raises if a nested list holds an array that would be refused by itself, as NumPy would just copy its memory."""
    if all(issubclass(kind, numbers.Number | np.generic | str) for kind in set(map(type, nested))):
        return
    for entry in nested:
        if isinstance(entry, list | tuple):
            _check_entries(entry)
        elif TORCH.owns(entry):
            TORCH.view(entry)
        elif type(entry) is not np.ndarray and hasattr(entry, "__array__"):
            _unmasked(entry)


def _unmasked(array: Any) -> np.ndarray[Any, Any]:
    if is_instance(array, "jax.core", "Tracer"):
        raise ArgumentTypeError(_TRACED_BY_JAX)
    converted = np.asanyarray(array)
    interface = {} if isinstance(array, np.ndarray) else getattr(array, "__array_interface__", {})
    if isinstance(converted, np.ma.MaskedArray) or interface.get("mask") is not None:
        raise ArgumentTypeError("it is a masked array, whose mask would be ignored; pass np.ma.filled(x[...], 0)")
    return np.asarray(converted)


class Numpy(Library):
    """NumPy's arrays, nested lists, and whatever else `numpy.asarray` understands."""

    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray | np.generic | list | tuple)

    def view(self, array: Any) -> _core.View:
        try:
            if isinstance(array, list | tuple):
                _check_entries(array)
            host = _unmasked(array)
        except Error:
            raise
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"it is not a rectangular array: {error}") from None
        dtype = as_dtype(host.dtype, "it")
        if host.dtype.isnative:
            _core.add_numpy_dtype(host.dtype, dtype.code)
        address = host.ctypes.data
        offsets = (address, *(stride for stride, extent in zip(host.strides, host.shape, strict=True) if extent > 1))
        return _core.View(
            address, dtype.code, host.shape, host.strides, HOST,
            writable=host.flags.writeable and isinstance(array, np.ndarray),
            native=host.dtype.isnative and not any(offset % dtype.size for offset in offsets),
            owner=host,
        )  # fmt: skip

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return self._allocator(spec)()

    def shortcut(self, like: Any, specs: Sequence[TensorSpec]) -> Shortcut | None:
        if not all(spec.shape for spec in specs):
            return None
        return Shortcut(list(map(self._allocator, specs)))

    def _allocator(self, spec: TensorSpec) -> Any:
        shape, dtype, strides = spec.shape, spec.dtype.numpy, result_strides(spec)
        if strides == dense_strides(shape, 1):
            return partial(np.empty, shape, dtype)
        return partial(np.ndarray, shape, dtype, strides=[stride * dtype.itemsize for stride in strides])

    def deliver(self, result: Any, like: Any) -> Any:
        return result if result.ndim else result[()]


class AnyDLPack(Library):
    """Arrays that no other library owns, read through DLPack. Their producer makes them ready on the default stream."""

    def owns(self, array: object) -> bool:
        return hasattr(array, "__dlpack__")

    def view(self, array: Any) -> _core.View:
        try:
            try:
                capsule = array.__dlpack__(max_version=(1, 1))
            except TypeError:
                capsule = array.__dlpack__()
        except (BufferError, RuntimeError) as error:
            raise ArgumentTypeError(f"its library does not hand it over through DLPack: {error}") from None
        view = _core.View.from_dlpack(capsule)
        if view.dtype not in BY_CODE:
            as_dtype(getattr(array, "dtype", "unknown"), "it")
            raise ArgumentTypeError(
                "its DLPack element type has a kind, a width or a number of lanes that is not supported; "
                "convert it to a plain type such as float32"
            )
        return view

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        return (NUMPY if self.view(like).memory == HOST else OWN).empty(spec, like, device, stream)

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        super().acquire(array, device, stream, chosen=False)

    def deliver(self, result: Any, like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            return result
        return like.__array_namespace__().from_dlpack(
            result if isinstance(result, Array) else Exporter(NUMPY.view(result))
        )


class Jax(AnyDLPack):
    awaited = True  # JAX refuses to donate an array while a DLPack consumer holds it

    def owns(self, array: object) -> bool:
        return is_instance(array, "jax", "Array") or is_instance(array, "jax.core", "Tracer")

    def view(self, array: Any) -> _core.View:
        if is_instance(array, "jax.core", "Tracer"):
            raise ArgumentTypeError(_TRACED_BY_JAX)
        view = super().view(array)
        view.writable, view.digest = False, bytes([array.committed])  # see is_committed
        return view

    def deliver(self, result: Any, like: Any) -> Any:
        import jax

        # JAX gives memory back only after its own work on it, so the result need not be marked as exported.
        view = OWN.view(result) if isinstance(result, Array) else NUMPY.view(result)
        return jax.dlpack.from_dlpack(Exporter(view), device=like.device)


NUMPY, OWN = Numpy(), OwnArrays()
PACKED = PackedOperands(on_host=NUMPY)


@cache
def _libraries() -> tuple[Library, ...]:
    added = (library for backend in registry.backends() for library in backend.libraries)
    return (NUMPY, OWN, PACKED, TORCH, Jax(), *added, AnyDLPack())


def rank(library: Library) -> int:
    """A result belongs to the operands' library of lowest rank.

    NumPy's arrays and ours rank after the rest, because callers mix them with arrays of any other library.
    """
    return 2 if library is PACKED else 1 if library in (NUMPY, OWN) else 0


def is_committed(library: Library, array: Any) -> bool:
    """Whether this is a JAX array that was put on a device. As in JAX, a result follows such an array if it can."""
    return isinstance(library, Jax) and array.committed


def library_of(array: object) -> Library:
    """The library that owns an array. It raises if the object is not an array that anygemm can read."""
    for library in _libraries():
        if library.owns(array):
            return library
    if is_instance(array, "dask.array", "Array"):
        raise ArgumentTypeError("it is a Dask array; compute() it, or for an operand use anygemm.dask")
    if hasattr(array, "__array__") or hasattr(array, "__array_interface__") or isinstance(array, memoryview):
        return NUMPY
    if isinstance(array, per_group):
        raise ArgumentTypeError(
            "it is marked per_group, which is only for the bias and epilogue inputs of grouped_gemm"
        )
    raise ArgumentTypeError(
        f"it is a {type(array).__name__}, not an array; "
        "pass a NumPy, PyTorch, CuPy or dpnp array, or anything with DLPack"
    )


def view_of(array: object, name: str) -> _core.View:
    """Reads an array of any library. An error calls the array by `name`."""
    try:
        return library_of(array).view(array)
    except Error as error:
        raise type(error)(f"{name} cannot be used: {error}") from None
