"""Element types, and the type of a product."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .errors import ArgumentTypeError
from .spelling import folded


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `size` is in bytes, and `dlpack` is DLPack's code for its kind."""

    name: str
    numpy_name: str
    cpp: str
    kind: Literal["bool", "uint", "int", "float", "complex"]
    size: int
    dlpack: int

    @property
    def code(self) -> int:
        """The number that stands for this type in the native module."""
        return self.dlpack << 8 | 8 * self.size

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in (BF16, E4M3, E5M2, E8M0):
            import ml_dtypes  # slow to import, so only when it is needed

            narrow: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
            return np.dtype(narrow)
        return np.dtype(self.numpy_name)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def highest(self) -> int:
        """The highest value of an integer type or of bool."""
        return 1 if self.kind == "bool" else (1 << (8 * self.size - (self.kind == "int"))) - 1

    @property
    def needs_f64(self) -> bool:
        return self in (F64, C128)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.name.upper() if self in (MASK, E8M0) else (as_dtype, (self.name,))


F64 = DType("f64", "float64", "f64", "float", 8, 2)
F32 = DType("f32", "float32", "f32", "float", 4, 2)
F16 = DType("f16", "float16", "f16", "float", 2, 2)
BF16 = DType("bf16", "bfloat16", "bf16", "float", 2, 4)
E4M3 = DType("e4m3fn", "float8_e4m3fn", "e4m3", "float", 1, 10)
E5M2 = DType("e5m2", "float8_e5m2", "e5m2", "float", 1, 12)
C64 = DType("complex64", "complex64", "c64", "complex", 8, 5)
C128 = DType("complex128", "complex128", "c128", "complex", 16, 5)
I8, I16, I32, I64 = (DType(f"int{n}", f"int{n}", f"i{n}", "int", n // 8, 0) for n in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"uint{n}", f"uint{n}", f"u{n}", "uint", n // 8, 1) for n in (8, 16, 32, 64))
BOOL = DType("bool", "bool", "b8", "bool", 1, 6)
MASK = DType("mask", "bool", "mask", "bool", 4, 6)
"""The type of a bool while it is in a register. No array has this type."""
E8M0 = DType("e8m0", "float8_e8m0fnu", "e8m0", "float", 1, 14)
"""A power of two. Only the scales of a quantised matrix have this type."""

ALL = (F64, F32, F16, BF16, E4M3, E5M2, C64, C128, I8, I16, I32, I64, U8, U16, U32, U64, BOOL)
FP8 = (E4M3, E5M2)
BY_CODE = {dtype.code: dtype for dtype in ALL}

_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.cpp, dtype.name, dtype.numpy_name)}
_OTHER_NAMES = {
    F64: "fp64 double",
    F32: "fp32 single",
    F16: "fp16 half",
    BF16: "bfloat",
    E4M3: "fp8 fp8e4m3 fp8e4m3fn f8e4m3fn",
    E5M2: "fp8e5m2 f8e5m2",
    C64: "cfloat",
    C128: "cdouble",
    I8: "s8",
    I16: "s16",
    I32: "s32",
    I64: "s64",
    BOOL: "boolean",
}
_BY_FOLDED_NAME = {folded(name): dtype for name, dtype in _BY_NAME.items() if name not in ("i8", "u8")}
_BY_FOLDED_NAME |= {name: dtype for dtype, names in _OTHER_NAMES.items() for name in names.split()}


def as_dtype(value: object, argument: str = "dtype") -> DType:
    """Reads a name such as "bf16" or "Float32", or the type object of NumPy, PyTorch or a similar library."""
    if isinstance(value, DType):
        return value
    if isinstance(value, str):
        found = _named(value, argument)
    else:
        found = _BY_NAME.get(str(value).removeprefix("torch.")) or _as_numpy_reads(value)
    if found is None:
        shown = repr(value) if isinstance(value, str) else value
        raise ArgumentTypeError(
            f"{argument} has the unsupported type {shown}; convert it to one of {', '.join(d.name for d in ALL)}"
        )
    return found


def _named(text: str, argument: str) -> DType | None:
    library, _, name = folded(text).rpartition(".")
    if name in ("i8", "u8"):
        raise ArgumentTypeError(f"{argument}={text!r} could mean 8 bits or 8 bytes; spell it out, as in 'int8'")
    if name in ("tf32", "tf32x3"):
        raise ArgumentTypeError(f"{argument}={text!r} is a precision, not a type; use f32 with the precision {name}")
    if library not in ("", "np", "numpy", "torch", "jnp", "mldtypes"):
        return None
    if library or name in _BY_FOLDED_NAME:  # "float" and "int" are left out, as their size depends on the library
        return _BY_FOLDED_NAME.get(name)
    return _as_numpy_reads(name if name.isalpha() and len(name) > 1 else text)  # in NumPy's codes, case matters


def _as_numpy_reads(value: Any) -> DType | None:
    with suppress(TypeError, ValueError, SyntaxError):  # NumPy evaluates what stands between commas
        return None if value is None else _BY_NAME.get(np.dtype(value).name)
    return None


def promote(a: DType, b: DType) -> DType:
    """The type that both operands are multiplied as: NumPy's rule, extended to the floats that it lacks."""
    if a is b:
        return a
    if {a, b} == {F16, BF16}:
        return F32
    # bf16 and fp8 promote as f16 does. If that gives f16 although neither operand is f16, bf16 holds both.
    stand_ins = [F16 if dtype in (BF16, *FP8) else dtype for dtype in (a, b)]
    common = as_dtype(np.promote_types(stand_ins[0].numpy, stand_ins[1].numpy))
    return BF16 if common is F16 and F16 not in (a, b) else common


def product_type(a: DType, b: DType) -> DType:
    """The result's type, unless `out`, `out_dtype` or the epilogue says otherwise."""
    if a.is_integer and b.is_integer and a.size == b.size == 1:
        return I32
    common = promote(a, b)
    return BF16 if common in FP8 else common


def widened(dtype: DType) -> DType:
    """The narrowest type that a kernel does arithmetic in and that holds every value of `dtype`."""
    if dtype.size >= 4:
        return dtype
    return F32 if dtype.is_inexact else I32
