"""`Quantized`: its constructors, and the form in which it is pickled."""

from typing import Any, NoReturn, Self

import numpy as np

from anygemm.arrays.libraries import library_of
from anygemm.arrays.memory import to_host
from anygemm.arrays.placement import device_of
from anygemm.arrays.quantized import QuantizedArray, copied_beside
from anygemm.arrays.quantized_bytes import from_bytes, to_bytes
from anygemm.arrays.untraced import untraced
from anygemm.backends import room
from anygemm_builder.model.dtypes import E8M0, as_dtype
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError
from anygemm_builder.model.quantized import TABLE, WHOLE, Storage

from . import checkpoints, gguf
from .conversions import dequantized
from .parts import read_parts, readable

FORMAT = 1
"""The version of a pickle's state: {"format": 1, "turned": bool, "arguments": those of `Quantized`, by name}.

An array among the arguments is {"dtype": name, "shape": (...), "data": row-major bytes}.
"""


class Quantized(QuantizedArray):
    """A matrix, or a stack of them, of `(value(code) - zero) * scale * global_scale + offset`.

    It may be `a`, `b` or both in `gemm`, and `b` in `grouped_gemm`. It is a snapshot of its arguments, in the layout
    that suits the device which holds `codes`.

    Args:
        codes: (..., N, K) codes, or integers that each pack several along K, the first in the lowest bits.
        scale: One for each block: (..., blocks down, blocks across). uint8 stands for e8m0.
        element: "int4", "uint4", "int8", "uint8", "nf4", "e2m1", "e4m3fn", "e5m2", or a table of 16 values.
        block: A length along K, or (rows, columns). None is a whole axis. The last block may be partial.
        zero, offset: A number, or one for each block.
        global_scale: A number, or one for each matrix.
        g_idx: The block of each column, if the columns of a block are not neighbours.
        shape: (..., N, K), if each row of `codes` ends in padding.

    Example:
        q = Quantized(weight, weight_scale_inv, element="e4m3fn", block=(128, 128))
        y = gemm(x, q.T)
    """

    __module__ = "anygemm"  # the name that pickles use

    @untraced
    def __init__(
        self,
        codes: Any,
        scale: Any,
        *,
        element: Any,
        block: Any,
        zero: Any = None,
        offset: Any = None,
        global_scale: Any = None,
        g_idx: Any = None,
        shape: Any = None,
    ) -> None:
        self._fill(codes, codes, scale, element, block, zero, offset, global_scale, g_idx, shape)

    def _fill(
        self,
        like: Any,
        codes: Any,
        scale: Any,
        element: Any,
        block: Any,
        zero: Any = None,
        offset: Any = None,
        global_scale: Any = None,
        g_idx: Any = None,
        shape: Any = None,
    ) -> Self:
        """The bytes go to the library and the device of `like`."""
        parts, encoding = read_parts(codes, scale, element, block, zero, offset, global_scale, g_idx, shape)
        like = readable(like)
        device = device_of(library_of(like).view(like), "codes")
        storage = Storage(encoding, parts.codes.shape, in_panels=False).for_target(device.target)
        room.require({"the quantised array": storage.nbytes}, device, "make several of fewer rows")
        super().__init__(*copied_beside(like, to_bytes(parts, storage), device), storage, False, device)
        return self

    @classmethod
    @untraced
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        bits: int = 4,
        version: int = 1,
        block: Any = None,
    ) -> Self:
        """The (N, K) weight of a GPTQ layer, from its arrays of these names.

        `version` is 2 only if the checkpoint's format is "gptq_v2". `block` is its `group_size`, which the arrays
        nearly always tell.
        """
        return object.__new__(cls)._fill(
            qweight, **checkpoints.from_gptq(qweight, qzeros, scales, g_idx, bits, version, block)
        )

    @classmethod
    @untraced
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, block: Any = None) -> Self:
        """The (N, K) weight of an AWQ layer in the "gemm" layout, from its arrays of these names."""
        return object.__new__(cls)._fill(qweight, **checkpoints.from_awq(qweight, qzeros, scales, block))

    @classmethod
    @untraced
    def from_gguf(cls, data: Any, type: Any) -> Self:
        """The (N, K) weight of a GGUF tensor, from its (N, bytes of a row) `data` and its type, such as "Q4_K"."""
        return object.__new__(cls)._fill(data, **gguf.from_gguf(data, type))

    @untraced
    def dequantize(self, dtype: Any = "f32") -> Any:
        """Its values as a plain array, on its device. They are worked out in f32, and then converted to `dtype`."""
        return dequantized(self, as_dtype(dtype))

    @untraced
    def arguments(self) -> dict[str, Any]:
        """The arguments from which `Quantized` makes it again, with NumPy arrays. For a transpose, those of its `T`."""
        storage, encoding = self._storage, self._storage.encoding
        parts = from_bytes(to_host(self._memory), storage)
        codes, g_idx = parts.codes, None
        if encoding.element.bits == 4:
            even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, storage.cols % 2)])
            codes = even[..., 0::2] | even[..., 1::2] << 4
        if parts.order is not None:
            g_idx = (np.argsort(parts.order) // encoding.block[1]).astype(np.int32)
        found = dict(zip(("scale", "zero", "offset"), parts.planes, strict=True)) | {
            "codes": codes,
            "element": parts.table if encoding.element is TABLE else encoding.element.name,
            "block": tuple(None if side == WHOLE else side for side in encoding.block),
            "global_scale": parts.global_scale,
            "g_idx": g_idx,
            "shape": storage.shape,
        }
        return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in found.items() if x is not None}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentTypeError(
            "it is quantised; anygemm.pack moves it to a device, and its dequantize() gives its values"
        )

    def __copy__(self) -> Self:
        return self  # it cannot change

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            is_array = isinstance(value, np.ndarray)
            return {"dtype": value.dtype.name, "shape": value.shape, "data": value.tobytes()} if is_array else value

        arguments = {name: plain(value) for name, value in self.arguments().items()}
        return {"format": FORMAT, "turned": self._turned, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle names no device, so the array comes back in host memory."""
        if state["format"] != FORMAT:
            raise ArgumentError(
                f"the pickled operand has format {state['format']!r}, but this anygemm reads {FORMAT}; upgrade it"
            )

        def restored(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            dtype = E8M0 if value["dtype"] == E8M0.numpy_name else as_dtype(value["dtype"])
            return np.frombuffer(value["data"], dtype.numpy).reshape(value["shape"])

        stored = Quantized(**{name: restored(value) for name, value in state["arguments"].items()})
        vars(self).update(vars(stored.T if state["turned"] else stored))
