"""PyTorch's tensors. `native/tensors.hpp` reads the plain ones by itself, and leaves the rest to this module."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from anygemm import _core
from anygemm.backends.protocol import PER_THREAD_STREAM, Device, Lender, Library, Shortcut, Stream
from anygemm_builder.model.dtypes import U8, as_dtype
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.tensors import TensorSpec, result_strides

from . import untraced
from .foreign import is_instance
from .placement import chosen_stream, device_holding

_USE_THE_OPERATORS = "use anygemm.torch, whose operators PyTorch can see"


@cache
def _torch() -> Any:
    """Imports and returns `torch`. The first call also teaches the native module to read tensors."""
    import torch
    from torch.autograd import forward_ad
    from torch.utils import _python_dispatch

    gauges = [
        (vars(_python_dispatch), "_is_in_torch_dispatch_mode", False),  # this counts torch.export's modes too
        (vars(forward_ad), "_current_level", -1),
    ]
    alarms = [torch._C._is_tracing, torch._C._len_torch_dispatch_stack]
    examples = [torch.Tensor(), torch.nn.Parameter(torch.Tensor(), requires_grad=False)]
    _core.learn_tensors(examples, torch._C.__file__, gauges, alarms, torch.is_grad_enabled)
    untraced.announce()
    return torch


def teach_native_module() -> None:
    _torch()


def _check_unwatched(tensor: Any) -> None:
    """Raises if PyTorch expects to see what is done with the tensor, as it sees nothing of what our kernels do."""
    import torch

    if is_instance(tensor, "torch.fx", "Proxy") or torch._C._is_tracing():
        raise ArgumentError(f"it is being traced, and the trace would leave this call out; {_USE_THE_OPERATORS}")
    if torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        raise ArgumentError(f"a tracer or a tensor mode is active, and would miss this call; {_USE_THE_OPERATORS}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise ArgumentTypeError(f"it is inside a transform such as vmap, grad or functionalize; {_USE_THE_OPERATORS}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "it requires gradients, which this function does not record; use anygemm.torch.gemm or "
            "anygemm.torch.linear, which do, or else detach() it or use torch.no_grad()"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise ArgumentTypeError("it is a sparse, nested or meta tensor; anygemm needs dense data")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(
            f"it is a {type(tensor).__name__}, which defines its own operators; pass a plain tensor, or "
            f"{_USE_THE_OPERATORS}"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(
            "it has a forward-mode tangent, which this function would drop; detach() it, or for reverse-mode "
            "gradients use anygemm.torch"
        )


def _check_storage(tensor: Any) -> None:
    if not tensor.numel():
        return
    reach = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + reach + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if held < needed:
        raise ArgumentError(
            f"its storage is smaller than the view: it has {held} bytes of the {needed} needed; "
            "if sharded training has freed it, gather it first"
        )


@contextlib.contextmanager
def _on_stream(stream: Stream | None, like: Any) -> Iterator[None]:
    """Makes `stream`, if there is one, PyTorch's current one, on which it both works and allocates."""
    cuda = _torch().cuda
    if stream is None or not like.is_cuda or stream.handle == _stream_getter(like)():
        yield
        return
    if isinstance(stream.source, cuda.Stream):
        as_torch = stream.source
    elif stream.handle:
        as_torch = cuda.ExternalStream(stream.handle, like.device)
    else:
        as_torch = cuda.default_stream(like.device)
    with cuda.stream(as_torch):
        yield


def _stream_getter(like: Any) -> Callable[[], int]:
    """A function that gives the current CUDA stream. The public one builds an object, which outlasts a launch."""
    torch = _torch()
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
    return partial(raw, like.device.index)


def _resolved(tensor: Any) -> Any:
    """A copy that holds the values of a lazy tensor, made on the call's stream."""
    stream = chosen_stream(device_holding(tensor.__dlpack_device__(), "it")) if tensor.is_cuda else None
    with _on_stream(stream, tensor):
        if tensor._is_zerotensor():
            return _torch().zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return tensor.detach().resolve_conj().resolve_neg()


def _allocator(spec: TensorSpec, like: Any) -> Any:
    torch = _torch()
    shape, strides, dtype = spec.shape, result_strides(spec), getattr(torch, spec.dtype.numpy_name)
    # PyTorch's own generated code calls these. They skip the dispatcher, but know only the current device.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}", None)
    if direct and all(shape) and (like.is_cpu or (like.is_cuda and torch.cuda.device_count() == 1)):
        return partial(direct, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)


def _lend_tensor(allocate: Callable[[], Any]) -> tuple[int, object]:
    memory = allocate()
    return memory.data_ptr(), memory


class _Block:
    """Owns memory from PyTorch's CUDA allocator."""

    def __init__(self, address: int) -> None:
        self._free = partial(_torch().cuda.caching_allocator_delete, address)

    def __del__(self) -> None:
        self._free()


def _lend_block(size: int, index: int, stream_handle: int) -> tuple[int, object]:
    """Allocates for any stream. A tensor would need that stream made current, which takes longer than the call."""
    address = _torch().cuda.caching_allocator_alloc(size, index, stream_handle)
    return address, _Block(address)


def _has_unknown_streams(tensor: Any) -> bool:
    """Whether the tensor is on a device such as an XPU, whose work is ordered with ours by waiting on the host."""
    return not (tensor.is_cpu or tensor.is_cuda)


def _wait_for_pytorch(tensor: Any) -> None:
    getattr(_torch(), tensor.device.type).current_stream(tensor.device).synchronize()


class Torch(Library):
    allocates_channels_last = True

    def owns(self, array: object) -> bool:
        return is_instance(array, "torch", "Tensor") or is_instance(array, "torch.fx", "Proxy")

    def view(self, array: Any) -> _core.View:
        try:
            _check_unwatched(array)
            as_dtype(array.dtype, "it")
            zeros = array._is_zerotensor()  # autograd makes these, and they have no memory
            if not zeros:
                _check_storage(array)
            lazy = zeros or array.is_conj() or array.is_neg()
            plain = _resolved(array) if lazy else array.detach()
            view = _core.View.from_dlpack(_torch().utils.dlpack.to_dlpack(plain))
        except (RuntimeError, BufferError) as error:
            raise ArgumentTypeError(f"PyTorch does not expose its memory ({error}); {_USE_THE_OPERATORS}") from None
        view.writable, view.owner = not lazy, plain
        return view

    def empty(self, spec: TensorSpec, like: Any, device: Device, stream: Stream) -> Any:
        with _on_stream(stream, like):  # PyTorch reuses a freed block only for the stream that it was allocated on
            result = _allocator(spec, like)()
        if _has_unknown_streams(like):  # its deterministic mode fills new tensors
            _wait_for_pytorch(like)
        return result

    def lender(self, size: int, like: Any, device: Device, stream: Stream | None) -> Lender | None:
        # PyTorch takes the per-thread streams of all threads for one, and would hand the block to another too soon.
        if not like.is_cuda or (stream and stream.handle == PER_THREAD_STREAM):
            return None
        if stream is None:
            return partial(_lend_tensor, _allocator(TensorSpec((size,), U8), like))
        return partial(_lend_block, size, like.get_device(), stream.handle)

    def free_idle_memory(self, device: Device) -> None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def shortcut(self, like: Any, specs: Sequence[TensorSpec]) -> Shortcut | None:
        if _has_unknown_streams(like):
            return None
        allocators = [_allocator(spec, like) for spec in specs]
        stream_handle = _stream_getter(like) if like.is_cuda else None
        return Shortcut(allocators, stream_handle, _torch().autograd.graph.increment_version)

    def current_stream(self, array: Any, device: Device) -> Stream:
        return Stream(_stream_getter(array)()) if array.is_cuda else Stream()

    def acquire(self, array: Any, device: Device, stream: Stream, chosen: bool) -> None:
        if _has_unknown_streams(array):
            _wait_for_pytorch(array)
        else:
            super().acquire(array, device, stream, chosen)

    def release(self, array: Any, device: Device, stream: Stream, chosen: bool, written: bool) -> None:
        if written:  # so that autograd notices if it had saved the old contents
            _torch().autograd.graph.increment_version(array)
        if _has_unknown_streams(array):
            device.native.wait(stream.handle)
        elif array.is_cuda:
            super().release(array, device, stream, chosen, written)


TORCH = Torch()
