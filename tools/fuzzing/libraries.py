"""Makes arrays of each library. Most are views of a `Guarded` array, so a write outside them is noticed."""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

import anygemm as ag
from anygemm.arrays.placement import default_device
from anygemm.conformance.accuracy import Array
from anygemm.conformance.guarded import Guarded, Layout


class Library:
    """Our own `ag.Array`. The other libraries derive from it."""

    name = "ag.Array"
    lacks: tuple[str, ...] = ()
    """The element types that it does not have."""

    def __init__(self, device: ag.Device) -> None:
        self.device = device

    def guarded(self, values: Array, layout: Layout) -> tuple[Any, Guarded]:
        """Returns an array that may be written to, and the memory that it is a view of."""
        memory = Guarded(values, layout, self.device)
        return memory.array, memory

    def array(self, values: Array, layout: Layout) -> Any:
        return self.guarded(values, layout)[0]

    def has_own_functions(self) -> bool:
        """Whether there is a module such as `anygemm.torch` for it, whose calls would run on the device."""
        return False

    def wait(self) -> None:
        """Waits for the library's own stream."""


class Numpy(Library):
    name = "numpy"

    def guarded(self, values: Array, layout: Layout) -> tuple[Any, Guarded]:
        memory = Guarded(values, layout, ag.devices("host")[0])
        # NumPy's DLPack has no bf16 or fp8, so the elements come over as plain bytes.
        interface = {"version": 3, "typestr": f"|V{values.itemsize}", "data": (memory.array.address, False)}
        interface |= {"shape": values.shape, "strides": memory.array.byte_strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=memory)).view(values.dtype), memory


class Torch(Library):
    name = "torch"

    def guarded(self, values: Array, layout: Layout) -> tuple[Any, Guarded]:
        import torch

        holder = self.device if self._is_on_gpu() else ag.devices("host")[0]
        memory = Guarded(values, replace(layout, reversed=False), holder)
        ours = memory.array
        if not values.dtype.name.startswith("float8"):
            return torch.from_dlpack(ours), memory
        # Older releases of PyTorch have no fp8 in their DLPack.
        codes = ag.from_pointer(
            ours.address, ours.shape, "uint8", byte_strides=ours.byte_strides, device=holder, owner=ours
        )
        return torch.from_dlpack(codes).view(getattr(torch, values.dtype.name)), memory

    def has_own_functions(self) -> bool:
        return self._is_on_gpu() or self.device is default_device()

    def wait(self) -> None:
        import torch

        if self._is_on_gpu():
            torch.cuda.synchronize()

    def _is_on_gpu(self) -> bool:
        import torch

        return self.device.backend == "cuda" and bool(torch.cuda.is_available())


class Cupy(Library):
    name = "cupy"
    lacks = ("bf16", "e4m3fn", "e5m2")

    def guarded(self, values: Array, layout: Layout) -> tuple[Any, Guarded]:
        import cupy

        memory = Guarded(values, replace(layout, reversed=False), self.device)
        return cupy.from_dlpack(memory.array), memory

    def wait(self) -> None:
        import cupy

        cupy.cuda.runtime.deviceSynchronize()


class Jax(Library):
    """Its arrays are dense and cannot be written to, so `out` is an array of ours beside them."""

    name = "jax"

    def array(self, values: Array, layout: Layout) -> Any:
        jax = _jax()
        place = jax.devices()[ag.devices("cuda").index(self.device)] if self._is_on_gpu() else jax.devices("cpu")[0]
        return jax.device_put(values, place)

    def has_own_functions(self) -> bool:
        return self._is_on_gpu() or self.device is default_device()

    def _is_on_gpu(self) -> bool:
        return self.device.backend == "cuda" and _jax().default_backend() == "gpu"


@cache
def _jax() -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the GPU
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def libraries_for(device: ag.Device) -> list[Library]:
    """Those that are installed, and that can give arrays to a device."""
    optional = [Torch, Jax, Cupy] if device.backend == "cuda" else [Torch, Jax]
    return [kind(device) for kind in (Library, Numpy, *(each for each in optional if find_spec(each.name)))]
