"""`Quantized`: its constructors, and the form in which it is pickled."""

from typing import Any, NoReturn, Self

import numpy as np

from anygemm.arrays.libraries import library_of
from anygemm.arrays.memory import to_host
from anygemm.arrays.pickles import check_format
from anygemm.arrays.placement import device_of
from anygemm.arrays.quantized import QuantizedArray, copied_beside
from anygemm.arrays.quantized_bytes import Parts, from_bytes, to_bytes
from anygemm.arrays.untraced import untraced
from anygemm.backends import room
from anygemm_builder.model.dtypes import E8M0, as_dtype
from anygemm_builder.model.errors import ArgumentTypeError
from anygemm_builder.model.quantized import TABLE, WHOLE, Encoding, Storage

from . import checkpoints, gguf
from .conversions import dequantized
from .parts import read_parts, readable

FORMAT = 1
"""The version of a pickle's state: {"format": 1, "turned": bool, "arguments": those of `Quantized`, by name}.

An array among the arguments is {"dtype": name, "shape": (...), "data": row-major bytes}.
"""


class Quantized(QuantizedArray):
    """A quantised matrix, or a stack of them. Each value is `(value(code) - zero) * scale * global_scale + offset`.

    It may be `a`, `b` or both in `gemm`, and `b` in `grouped_gemm`. Weights are (N, K), as in a checkpoint, so a layer
    is `gemm(x, q.T)`. It holds a copy of its arguments, in the layout that suits the device which holds `codes`.
    To quantise plain weights, use `quantize`.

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
        >>> q = ag.Quantized(np.int8([[1, 2], [3, 4]]), np.float32([0.5, 2]), element="int8", block=None)
        >>> ag.gemm(np.ones((2, 2), np.float32), q.T)
        array([[ 1.5, 14. ],
               [ 1.5, 14. ]], dtype=float32)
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
        self._fill(codes, *read_parts(codes, scale, element, block, zero, offset, global_scale, g_idx, shape))

    def _fill(self, like: Any, parts: Parts, encoding: Encoding) -> Self:
        """Lays the parts out as bytes, in the library and on the device of the array `like`."""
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
        """Reads the weight of a GPTQ layer.

        Args:
            qweight, qzeros, scales, g_idx: The layer's arrays of these names, as the checkpoint holds them.
            bits: The size of a code, 4 or 8.
            version: 1, or 2 if the checkpoint's format is "gptq_v2".
            block: The checkpoint's `group_size`. It is needed only if the shapes of the arrays leave it in doubt.

        Returns:
            The (N, K) weight, on the device that holds `qweight`.

        Example:
            >>> qweight, qzeros = np.zeros((32, 64), np.int32), np.zeros((2, 8), np.int32)
            >>> ag.Quantized.from_gptq(qweight, qzeros, np.ones((2, 64), np.float16)).shape
            (64, 256)
        """
        arguments = checkpoints.from_gptq(qweight, qzeros, scales, g_idx, bits, version, block)
        return object.__new__(cls)._fill(qweight, *read_parts(**arguments))

    @classmethod
    @untraced
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, block: Any = None) -> Self:
        """Reads the weight of an AWQ layer in the "gemm" layout.

        Args:
            qweight, qzeros, scales: The layer's arrays of these names, as the checkpoint holds them.
            block: The checkpoint's `group_size`. It is needed only if the shapes of the arrays leave it in doubt.

        Returns:
            The (N, K) weight, on the device that holds `qweight`.

        Example:
            >>> qweight, qzeros = np.zeros((256, 8), np.int32), np.zeros((2, 8), np.int32)
            >>> ag.Quantized.from_awq(qweight, qzeros, np.ones((2, 64), np.float16)).shape
            (64, 256)
        """
        return object.__new__(cls)._fill(qweight, *read_parts(**checkpoints.from_awq(qweight, qzeros, scales, block)))

    @classmethod
    @untraced
    def from_gguf(cls, data: Any, type: Any) -> Self:
        """Reads a tensor of a GGUF file.

        Args:
            data: The tensor's bytes, as a uint8 array of shape (N, bytes of a row).
            type: "Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL" or "MXFP4", or the gguf package's own value
                for one of those.

        Returns:
            The (N, K) weight, on the device that holds `data`.

        Example:
            >>> ag.Quantized.from_gguf(np.zeros((64, 144), np.uint8), "Q4_K").shape
            (64, 256)
        """
        return object.__new__(cls)._fill(data, *read_parts(**gguf.from_gguf(data, type)))

    @untraced
    def dequantize(self, dtype: Any = "f32") -> Any:
        """Returns the values as a plain array, on the same device.

        Args:
            dtype: The type of the result. The values are worked out in f32, and then converted.

        Example:
            >>> ag.Quantized(np.int8([[1, 2], [3, 4]]), np.float32([0.5, 2]), element="int8", block=None).dequantize()
            array([[0.5, 1. ],
                   [6. , 8. ]], dtype=float32)
        """
        return dequantized(self, as_dtype(dtype))

    @untraced
    def arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments from which `Quantized` makes this array again, with NumPy arrays.

        For a transpose, they make the array that it is the transpose of.

        Example:
            >>> q = ag.Quantized(np.int8([[1, 2], [3, 4]]), np.float32([0.5, 2]), element="int8", block=None)
            >>> sorted(q.arguments())
            ['block', 'codes', 'element', 'scale', 'shape']
        """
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
        check_format("operand", state, FORMAT)

        def restored(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            dtype = E8M0 if value["dtype"] == E8M0.numpy_name else as_dtype(value["dtype"])
            return np.frombuffer(value["data"], dtype.numpy).reshape(value["shape"])

        stored = Quantized(**{name: restored(value) for name, value in state["arguments"].items()})
        vars(self).update(vars(stored.T if state["turned"] else stored))
