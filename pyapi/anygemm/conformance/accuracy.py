"""When a product counts as right. The reference is float64 on the rounded inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm_builder.model.dtypes import DType

Array = np.ndarray[Any, Any]

INPUT_ERROR = {
    "exact": 0.0,
    # Each operand is rounded to 11 bits.
    "tf32": 2.0**-10,
    # The product of the two small parts, each under 2^-10 of its number, is left out.
    "tf32x3": 2.0**-19,
    # Within a slab, the matrix units keep about 14 bits of the sum.
    "fp8": 2.0**-10,
}
"""What matrix units add to the error of a product, relative to the sum of its terms' magnitudes."""


class Failure(AssertionError):
    """A kernel gave a wrong result, or wrote outside it."""

    def __init__(self, message: str, wrong: Array | None = None) -> None:
        super().__init__(message)
        self.wrong = wrong
        """A row of indices for each element that is."""
        self.case: Any = None
        """The `Case`, if it was one."""


def wide(array: Any) -> Array:
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def limits(dtype: DType) -> tuple[float, float]:
    """The gap from 1 to the next number, and the smallest subnormal."""
    if not dtype.is_inexact:
        return 0, 0
    if dtype.numpy.isbuiltin == 1:
        info: Any = np.finfo(dtype.numpy)
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype.numpy)
    return float(info.eps), float(info.smallest_subnormal)


def require(right: Array, found: Array, expected: Any, what: str) -> None:
    if np.all(right):
        return
    wrong = np.argwhere(~np.atleast_1d(right))
    first = tuple(int(index) for index in wrong[0])
    got, wanted = (np.atleast_1d(np.broadcast_to(each, found.shape))[first] for each in (found, expected))
    raise Failure(
        f"{what}: {len(wrong)} of {found.size} elements are wrong, between {wrong.min(0).tolist()} and "
        f"{wrong.max(0).tolist()}; at {first} it is {got} and should be {wanted}",
        wrong,
    )


def require_equal(found: Array, expected: Any, what: str) -> None:
    """`expected` is rounded to the type of `found`, and must then match exactly."""
    rounded = np.asarray(expected).astype(found.dtype)
    require((found == rounded) | ((found != found) & (rounded != rounded)), found, rounded, what)


@dataclass(frozen=True)
class Reference:
    value: Array
    magnitude: Array
    """The same sum, of absolute values."""
    k: int

    @staticmethod
    def of(a: Array, b: Array, alpha: complex = 1, added: Any = 0) -> "Reference":
        a, b = wide(a), wide(b)
        return Reference(alpha * (a @ b) + added, abs(alpha) * (abs(a) @ abs(b)) + abs(added), a.shape[-1])

    def check(self, found: Array, accumulator: DType, out: DType, what: str, units: str = "exact") -> None:
        (eps, tiny), (out_eps, out_tiny), k = limits(accumulator), limits(out), self.k
        error = abs(wide(found) - self.value)
        bound = ((k + 8) * eps + INPUT_ERROR[units]) * self.magnitude + out_eps * abs(self.value) + k * tiny + out_tiny
        require(error <= bound, found, self.value, what)
        if found.size >= 256 and k:
            relative = np.linalg.norm(error) / np.linalg.norm(self.value)
            allowed = 4 * math.sqrt(k) * eps + out_eps + INPUT_ERROR[units]
            if not relative <= allowed:
                raise Failure(f"{what}: the relative error is {relative:.3g}, above {allowed:.3g}")
