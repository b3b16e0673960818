"""The type rules for an integer sum that ends in a float or in a wider integer, and so must not wrap on the way."""

from typing import Any

from anygemm_builder.model.dtypes import I32, I64, U64, DType

from .graph import COMPARISONS, GraphBuilder

_GROWING = ("add", "subtract", "multiply", "negative", "absolute")
_CHOOSING = ("minimum", "maximum", "where")


class WholeSumBuilder(GraphBuilder):
    """Computes each integer that comes from the sum in two forms: in 64 bits, and as a float.

    Whatever wants a float takes the second form, which cannot wrap. `finish` drops the forms that nothing wants, so
    `alpha * acc * scale` costs no 64-bit arithmetic.
    """

    def __init__(self, double: bool) -> None:
        super().__init__(double)
        self._from_sum: set[int] = set()
        self._floats: dict[int, int] = {}

    def add_factor(self, integer: int, real: int) -> None:
        """Takes note of the two forms of alpha or beta."""
        self._from_sum.add(integer)
        self._floats[integer] = real

    def add(self, op: str, dtype: DType, *args: int, detail: Any = None) -> int:
        value = super().add(op, dtype, *args, detail=detail)
        if dtype.is_integer and (op == "acc" or self._from_sum.intersection(args)):
            self._from_sum.add(value)
        return value

    def convert(self, value: int, dtype: DType) -> int:
        return super().convert(self._floats.get(value, value) if dtype.is_inexact else value, dtype)

    def apply(self, op: str, *args: int) -> int:
        condition, operands = (args[:1], args[1:]) if op == "where" else ((), args)
        if self._from_sum.isdisjoint(operands) or any(self.dtype(value).is_inexact for value in operands):
            return super().apply(op, *args)

        floats = [self.convert(value, self.real) for value in operands]
        has_two_forms = any(value in self._floats for value in operands)
        if op in COMPARISONS and has_two_forms and any(map(self._is_exact_as_float, operands)):
            return super().apply(op, *floats)
        if op in _GROWING:
            args = tuple(value if self.dtype(value) is U64 else self.convert(value, I64) for value in args)
        integer = super().apply(op, *args)
        if op in _GROWING or (op in _CHOOSING and has_two_forms):
            real = super().apply(op, *condition, *floats)
            self._floats[integer] = self._exact_if_small(integer, real) if op in ("add", "subtract") else real
        return integer

    def _is_exact_as_float(self, value: int) -> bool:
        number = self.whole_constant(value)
        return number is not None and abs(number) < 2**24

    def _exact_if_small(self, integer: int, real: int) -> int:
        """Large floats lose digits when they cancel. Their difference is then small, so its low 32 bits give it."""
        small = self.apply("less", self.apply("absolute", real), self.constant(2.0**30))
        return self.apply("where", small, self.convert(self.wrap(integer, I32), self.real), real)
