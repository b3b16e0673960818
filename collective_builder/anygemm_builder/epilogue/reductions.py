"""The reductions that an epilogue may return: their names, their axes, and what they mean on NumPy arrays."""

import operator
from typing import Any, NamedTuple

import numpy as np

from anygemm_builder.model.errors import EpilogueError

POSITIONS = ("argmax", "argmin")
"""The rules that give an index."""
WITHOUT_NEUTRAL = ("max", "min", *POSITIONS)
"""The rules that have no result for an empty axis."""


class Reducer(NamedTuple):
    """The detail of a "reduce" step."""

    rule: str
    axes: tuple[int, ...]
    """The axes of the result that are reduced, in rising order. Until `over` is called, they may be negative."""

    @staticmethod
    def of(rule: str, axis: Any) -> "Reducer":
        try:
            axes = tuple(sorted(map(operator.index, axis if isinstance(axis, (tuple, list)) else [axis])))
        except TypeError:
            axes = ()
        if len(axes) not in (1, 2) or len(set(axes)) != len(axes) or min(axes) < -2:
            raise EpilogueError(f"ep.{rule} takes axis=-1, -2 or (-2, -1), not {axis!r}")
        return Reducer(rule, axes)

    def over(self, shape: tuple[int, ...]) -> "Reducer":
        """The same with its axes counted from 0, once they have been checked against the result's shape."""
        rank = len(shape)
        axes = tuple(sorted({axis + rank if axis < 0 else axis for axis in self.axes}))
        if len(axes) != len(self.axes) or axes[0] < max(0, rank - 2) or axes[-1] >= rank:
            asked = self.axes if len(self.axes) > 1 else self.axes[0]
            raise EpilogueError(
                f"ep.{self.rule} was given axis={asked}, but the result has shape {shape}, "
                "and only its last two axes can be reduced"
            )
        if self.rule in WITHOUT_NEUTRAL and not all(shape[axis] for axis in axes):
            raise EpilogueError(f"the result has shape {shape}, and an empty axis has no {self.rule}")
        return Reducer(self.rule, axes)

    def remaining(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of its result. Its axes must count from 0."""
        return tuple(extent for axis, extent in enumerate(shape) if axis not in self.axes)

    def compute(self, values: np.ndarray[Any, Any]) -> Any:
        axes = self.over(values.shape).axes
        if values.dtype.kind not in "biuc" and values.itemsize < 4:
            values = values.astype(np.float32)
        if self.rule == "logsumexp":
            with np.errstate(invalid="ignore"):
                return np.logaddexp.reduce(values, axes, np.float64).astype((values * 1.0).dtype)
        if self.rule in POSITIONS and len(axes) == 2:
            return getattr(values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1]), self.rule)(-1)
        return getattr(values, self.rule)(axes[0] if len(axes) == 1 else axes)
