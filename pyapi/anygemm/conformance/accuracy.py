"""The rules by which a product counts as right. The reference is float64 on the rounded inputs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygemm import CollectiveBuilder, Plan
from anygemm.plugin import Atom, DType, dtypes

Array = np.ndarray[Any, Any]


class Failure(AssertionError):
    """A kernel gave a wrong result, or wrote outside it."""

    case: Any = None
    plan: Any = None
    """If the product was generated, these are its `Case` and its `Plan`."""

    def __init__(self, message: str, wrong: Array | None = None) -> None:
        """`wrong` has a row of indices for each wrong element."""
        super().__init__(message)
        self.wrong = wrong


def wide(array: Any) -> Array:
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def limits(dtype: DType) -> tuple[float, float]:
    """Returns the gap from 1 to the next number, and the smallest subnormal."""
    import ml_dtypes  # slow to import, so only when it is needed

    info: Any = ml_dtypes.finfo(dtype.numpy)
    return float(info.eps), float(info.smallest_subnormal)


def atom_of(plan: Plan) -> Atom:
    """Finds the record of a plan's atom. A bare name states no error, so it gets what its precision allows."""
    mainloop, problem = CollectiveBuilder(plan.target).choose(plan.problem, plan.config).mainloop, plan.problem
    atom = mainloop.atom_named(str(plan.config.atom), problem.transposed() if plan.config.swap else problem)
    if atom in mainloop.records:
        return atom
    rounds = problem.precision == "tf32" or problem.a.dtype in dtypes.FP8
    return replace(atom, error=2.0**-10 if rounds else 2.0**-19 if problem.precision == "tf32x3" else 0)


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
    """Rounds `expected` to the type of `found`, and requires an exact match. NaN matches NaN."""
    rounded = np.asarray(expected).astype(found.dtype)
    require((found == rounded) | ((found != found) & (rounded != rounded)), found, rounded, what)


@dataclass(frozen=True)
class Reference:
    value: Array
    magnitude: Array
    """The sum of the terms' absolute values."""
    k: int

    @staticmethod
    def of(a: Array, b: Array, alpha: complex = 1, added: Any = 0) -> "Reference":
        a, b = wide(a), wide(b)
        return Reference(alpha * (a @ b) + added, abs(alpha) * (abs(a) @ abs(b)) + abs(added), a.shape[-1])

    def check(self, found: Array, accumulator: DType, out: DType, what: str, atom_error: float = 0) -> None:
        """Bounds each element by the worst case, and a large result as a whole by the typical one."""
        (eps, tiny), (out_eps, out_tiny), k = limits(accumulator), limits(out), self.k
        error = abs(wide(found) - self.value)
        bound = ((k + 8) * eps + atom_error) * self.magnitude + out_eps * abs(self.value) + k * tiny + out_tiny
        require(error <= bound, found, self.value, what)
        if found.size >= 256 and k:
            relative = np.linalg.norm(error) / np.linalg.norm(self.value)
            allowed = 4 * math.sqrt(k) * eps + out_eps + atom_error
            if not relative <= allowed:
                raise Failure(f"{what}: the relative error is {relative:.3g}, above {allowed:.3g}")
