"""A call's outputs: the room that is made for them, and their comparison with the right values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.arrays.memory import to_host
from anygemm.conformance.accuracy import Array, Failure, require, require_equal, wide
from anygemm.conformance.guarded import Guarded, Layout
from anygemm_builder.model.dtypes import as_dtype

from .trial import Trial


@dataclass
class Output:
    expected: Array
    dtype: str
    is_exact: bool = True
    memory: Guarded | None = None
    """What lies under `out`, if the call is given one."""

    def room(self, trial: Trial, before: Array | None = None, layout: Layout | None = None) -> Any:
        """Makes an array for `out`. It starts with small integers, unless `before` gives its contents."""
        if not self.expected.ndim:
            return None
        before = trial.values(self.expected.shape, self.dtype) if before is None else before
        layout = layout or trial.layout()
        trial.describe(f"out: {self.dtype} {before.shape} {layout}")
        if trial.framework == "jax":  # which starts from `out`, and returns a new array
            return trial.library.array(before, layout)
        array, self.memory = trial.library.guarded(before, layout)
        return array

    def read(self, returned: Any, name: str) -> Array:
        found = self.memory.read(name) if self.memory else np.asarray(to_host(returned))
        if found.shape != self.expected.shape or found.dtype != as_dtype(self.dtype).numpy:
            raise Failure(f"{name} is {found.dtype} {found.shape}, and should be {self.dtype} {self.expected.shape}")
        return found

    def check(self, returned: Any, name: str) -> None:
        found, expected = self.read(returned, name), self.expected
        if not self.is_exact:
            require(np.isclose(wide(found), expected, rtol=1e-5, atol=1e-5, equal_nan=True), found, expected, name)
            return
        if as_dtype(self.dtype).is_integer:  # a store rounds and saturates
            expected = np.clip(np.rint(expected), np.iinfo(found.dtype).min, np.iinfo(found.dtype).max)
        with np.errstate(over="ignore"):
            require_equal(found, expected, name)


def check_all(outputs: list[Output], returned: Any) -> None:
    results = returned if isinstance(returned, tuple) else (returned,)
    for position, (output, result) in enumerate(zip(outputs, results, strict=True)):
        output.check(result, f"output {position}")
