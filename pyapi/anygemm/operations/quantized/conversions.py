"""The operations behind `quantize` and `dequantize`. They take the path of any call, but have no plans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from anygemm.planning.dispatch import call
from anygemm.planning.request import Described, Objects, Operation, Posed, Request, operand
from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.errors import ArgumentTypeError, ShapeError
from anygemm_builder.model.quantized import Encoding, QuantizedArgument
from anygemm_builder.operations.conversions import dequantization, quantization

from .parts import fitted

_OUT = 2


class _Conversion(Operation):
    names = ("w", "")

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        raise NotImplementedError

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Quantize(_Conversion):
    encoding: Encoding

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        w = operand("w", described[0])
        if len(w.spec.shape) < 2:
            raise ShapeError(
                f"w has shape {w.spec.shape}, but must be a matrix, or a stack of them; for a row, w[None]"
            )
        if w.spec.dtype.kind == "complex":
            raise ArgumentTypeError(f"w is {w.spec.dtype}, but must be real")
        encoding = replace(self.encoding, block=fitted(self.encoding.block, w.spec.shape))
        problem, result = quantization(w, _OUT, encoding)
        return Posed(problem, [result])


@dataclass(frozen=True)
class _Dequantize(_Conversion):
    dtype: DType

    quantized_operands = (0,)

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        assert isinstance(described[0], QuantizedArgument)
        problem, result = dequantization(described[0], _OUT, self.dtype)
        return Posed(problem, [result])


_quantize_as = lru_cache(maxsize=256)(_Quantize)


def _run(operation: Operation, array: Any, device: Any) -> Any:
    return call((operation, None, (), (None,), "auto", device, None, "ieee"), (array, None, None), None)


def quantized_bytes(w: Any, encoding: Encoding) -> Any:
    return _run(_quantize_as(encoding), w, None)


def dequantized(array: Any, dtype: DType) -> Any:
    return _run(_Dequantize(dtype), array, array.device)
