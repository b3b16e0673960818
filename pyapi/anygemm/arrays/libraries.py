"""The array libraries that the core knows. Back ends add those of their own devices."""

import contextlib
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from anygemm import _core
from anygemm.backends import registry
from anygemm.backends.protocol import HOST, Device, Library, Shortcut, Stream
from anygemm.epilogue import per_group
from anygemm_builder.model.dtypes import BY_CODE, as_dtype
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.tensors import TensorSpec, channels_last_strides, dense_strides

from .array import Array, Exporter, OwnArrays


def is_instance(array: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a module that may not have been imported."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _strides_for(spec: TensorSpec) -> tuple[int, ...]:
    """The strides, in elements, of a new result. It is row-major, or else has its second axis last in memory."""
    row_major = len(spec.shape) < 4 or spec == TensorSpec(spec.shape, spec.dtype)
    return (dense_strides if row_major else channels_last_strides)(spec.shape, 1)


class Numpy(Library):
    """NumPy's arrays, nested lists, and whatever else `numpy.asarray` understands."""

    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray | np.generic | list | tuple)

    def view(self, array: Any) -> _core.View:
        if isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError("it is a masked array, whose mask would be ignored; pass x.filled(0)")
        try:
            host = np.asarray(array)
        except ValueError as error:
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
        shape, dtype, strides = spec.shape, spec.dtype.numpy, _strides_for(spec)
        if strides == dense_strides(shape, 1):
            return partial(np.empty, shape, dtype)
        return partial(np.ndarray, shape, dtype, strides=[stride * dtype.itemsize for stride in strides])

    def deliver(self, result: Any, like: Any) -> Any:
        return result if result.ndim else result[()]


class Torch(Library):
    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return is_instance(array, "torch", "Tensor")

    @staticmethod
    @cache
    def _torch() -> Any:
        import torch

        for kind in (torch.Tensor, torch.nn.Parameter):
            _core.add_exchange_type(kind, "requires_grad", "is_neg", "is_conj")
        return torch

    def view(self, array: Any) -> _core.View:
        torch = self._torch()
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                "it requires gradients, which this function does not record; use anygemm.torch.gemm or "
                "anygemm.torch.linear, which do, or else detach() it or use torch.no_grad()"
            )
        if array.layout != torch.strided or array.is_nested or array.is_meta:
            raise ArgumentTypeError("it is a sparse, nested or meta tensor; anygemm needs dense data")
        as_dtype(array.dtype, "it")
        try:
            zeros = array.numel() > 0 and array.data_ptr() == 0 and array._is_zerotensor()  # autograd makes these
            lazy = zeros or array.is_conj() or array.is_neg()
            plain = torch.zeros(array.shape, dtype=array.dtype, device=array.device) if zeros else array.detach()
            view = _core.View.from_dlpack(torch.utils.dlpack.to_dlpack(plain.resolve_conj().resolve_neg()))
        except (RuntimeError, BufferError) as error:
            raise ArgumentTypeError(f"PyTorch does not expose its memory: {error}") from None
        view.writable = not lazy
        return view

    def _allocator(self, spec: TensorSpec, like: Any) -> Any:
        torch = self._torch()
        dtype = getattr(torch, spec.dtype.numpy_name)
        strides = _strides_for(spec)
        # PyTorch's own generated code calls this. It skips the dispatcher, but knows only the current device.
        direct = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None)
        if direct and like.is_cuda and torch.cuda.device_count() == 1 and spec.nbytes:
            return partial(direct, spec.shape, strides, dtype)
        if strides != dense_strides(spec.shape, 1):
            return partial(torch.empty_strided, spec.shape, strides, dtype=dtype, device=like.device)
        return partial(torch.empty, spec.shape, dtype=dtype, device=like.device)

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        cuda = self._torch().cuda
        # PyTorch reuses a freed block only for the stream that it was allocated on.
        foreign = like.is_cuda and stream.handle != self.current_stream(like, device).handle
        with cuda.stream(self._as_torch(stream, like)) if foreign else contextlib.nullcontext():
            return self._allocator(spec, like)()

    def _as_torch(self, stream: Stream, like: Any) -> Any:
        cuda = self._torch().cuda
        if isinstance(stream.source, cuda.Stream):
            return stream.source
        return cuda.ExternalStream(stream.handle, like.device) if stream.handle else cuda.default_stream(like.device)

    def shortcut(self, like: Any, specs: Sequence[TensorSpec]) -> Shortcut | None:
        if not (like.is_cuda or like.is_cpu):
            return None
        torch, index = self._torch(), like.device.index
        # The public call builds a Stream object, which takes longer than a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
        allocators = [self._allocator(spec, like) for spec in specs]
        return Shortcut(
            allocators, partial(raw, index) if like.is_cuda else None, torch.autograd.graph.increment_version
        )

    def current_stream(self, array: Any, device: Device) -> Stream:
        return Stream(self._torch().cuda.current_stream(array.device).cuda_stream) if array.is_cuda else Stream()

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if written:  # so that autograd notices if it had saved the old contents
            self._torch().autograd.graph.increment_version(array)
        if not array.is_cpu:
            super().release(array, device, stream, chosen, written)


class AnyDLPack(Library):
    """Arrays that no other library owns, read through DLPack. Their producer makes them ready on the default stream."""

    def owns(self, array: object) -> bool:
        return hasattr(array, "__dlpack__") or is_instance(array, "jax.core", "Tracer")

    def view(self, array: Any) -> _core.View:
        if is_instance(array, "jax.core", "Tracer"):
            raise ArgumentTypeError("it is being traced by JAX; call anygemm outside jit, or through jax.pure_callback")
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
            raise ArgumentTypeError("its DLPack element type is not supported")
        view.writable = view.writable and not is_instance(array, "jax", "Array")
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


NUMPY, OWN = Numpy(), OwnArrays()


@cache
def _libraries() -> tuple[Library, ...]:
    added = (library for backend in registry.backends() for library in backend.libraries)
    return (NUMPY, OWN, Torch(), *added, AnyDLPack())


def rank(library: Library) -> int:
    """A result takes the library of lowest rank. NumPy's and ours rank last, as callers mix them with any other."""
    return 1 if library in (NUMPY, OWN) else 0


def library_of(array: object) -> Library:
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
