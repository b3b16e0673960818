"""Descriptions of a call's arguments: arrays without their contents, and numbers without their values."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .dtypes import DType, as_dtype
from .errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError

MAX_ALIGNMENT = 16
"""The largest alignment, in bytes, that any kernel gains from."""


def _integers(values: Iterable[int] | int, argument: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values)) if isinstance(values, Iterable) else (operator.index(values),)
    except TypeError:
        raise ArgumentTypeError(f"{argument} must be a sequence of integers, not {values!r}") from None


def dense_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    """The strides of a row-major array with no gaps, whose elements are `item_size` apart."""
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def channels_last_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    """The strides of a dense (N, C, *space) array whose channels are adjacent in memory."""
    images, channels, *space = shape
    image, *pixel, channel = dense_strides((images, *space, channels), item_size)
    return image, channel, *pixel


@dataclass(frozen=True, init=False)
class TensorSpec:
    """An array without its contents. It can stand in for any array that is given to `plan`.

    Args:
        shape: The extent of each axis.
        dtype: The element type: a name such as "bf16", or a type of NumPy, PyTorch or a similar library.
        byte_strides: The bytes from one element to the next along each axis. The default is row-major. On an axis of
            one element, and in an empty array, a stride is kept as 0.

    Example:
        >>> ag.TensorSpec((3, 4), "f32").byte_strides
        (16, 4)
        >>> by_columns = ag.TensorSpec((3, 4), np.float32, byte_strides=(4, 12))
        >>> by_columns.nbytes
        48
    """

    __module__ = "anygemm"  # the name that pickles use

    shape: tuple[int, ...]
    dtype: DType
    byte_strides: tuple[int, ...]

    def __init__(self, shape: Iterable[int] | int, dtype: object, *, byte_strides: Iterable[int] | None = None) -> None:
        extents, element = _integers(shape, "shape"), as_dtype(dtype)
        if any(not 0 <= extent < 2**63 for extent in extents):
            raise ShapeError(f"shape {extents} has an extent outside 0 to 2**63 - 1")
        given = (
            dense_strides(extents, element.size) if byte_strides is None else _integers(byte_strides, "byte_strides")
        )
        if len(given) != len(extents):
            raise ShapeError(f"byte_strides {given} needs one entry for each axis of shape {extents}")
        empty = 0 in extents
        strides = tuple(0 if empty or extent == 1 else stride for extent, stride in zip(extents, given, strict=True))
        if any(stride % element.size for stride in strides):
            raise ArgumentError(
                f"byte_strides {given} must be multiples of {element}'s {element.size} bytes; "
                "were they counted in elements?"
            )
        if max(map(abs, strides), default=0) >= 2**63:
            raise OutOfMemoryError(
                f"an array of shape {extents} would span more than 2**63 bytes; compute it in blocks"
            )
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "dtype", element)
        object.__setattr__(self, "byte_strides", strides)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"dtype": self.dtype.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TensorSpec.__init__(self, **state)

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements, without any gaps between them."""
        return math.prod(self.shape) * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape} and byte strides {self.byte_strides}"


@dataclass(frozen=True)
class ArrayArgument:
    """An array in a call: where it is among the arguments, and how far its address is aligned."""

    position: int
    spec: TensorSpec
    alignment: int = MAX_ALIGNMENT
    offset: int = 0
    """The bytes from the argument's address to the array, which may be only a section of the argument."""

    def strides(self, rank: int) -> list[int]:
        """The array's strides in elements, once it is broadcast to `rank` axes."""
        spec = self.spec
        return [0] * (rank - len(spec.shape)) + [stride // spec.dtype.size for stride in spec.byte_strides]


@dataclass(frozen=True)
class ScalarArgument:
    """A number in a call. Its value is given at launch, so a kernel knows only its Python type."""

    position: int
    kind: type


def result_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The strides, in elements, of a new result. It is row-major, or else has its second axis last in memory."""
    row_major = len(spec.shape) < 4 or spec == TensorSpec(spec.shape, spec.dtype)
    return (dense_strides if row_major else channels_last_strides)(spec.shape, 1)
