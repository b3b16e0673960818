"""Draws what becomes of a call's sums: its epilogue, and the values that it stores or reduces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm import epilogue as ep
from anygemm.conformance.accuracy import Array

from .outputs import Output
from .trial import Trial

_RULES = ("sum", "sum", "max", "min", "argmax", "argmin", "logsumexp")
_NARROW = ("f16", "bf16", "int8", "int16")


@dataclass(frozen=True)
class Returned:
    """One of the values that an epilogue returns."""

    dtype: str
    rule: str | None = None
    """The name of a reduction, or None if the value is stored."""
    axis: int | tuple[int, int] = -1


class Sink:
    """Its arithmetic is written with NumPy's functions, so that it serves as the epilogue and as the reference."""

    def __init__(self, trial: Trial, coordinates: tuple[str, ...], adds: bool = False) -> None:
        """`coordinates` names those that the epilogue may use. `adds` says that results are added to `out`."""
        self._trial, self._is_real = trial, trial.dtype != "complex64"
        self._is_paired = "Pair" in trial.features
        self.is_weighted, self._rectifies = trial.chance(0.4), self._is_real and trial.chance(0.3)
        self.coordinate: str | None = trial.pick(None, *coordinates)

        reductions = [self._reduction(-1)] if trial.wants("Row reduction", 0.22) else []
        if trial.wants("Other reduction", 0.18):
            reductions.append(self._reduction(trial.pick(-2, -2, (-2, -1))))
        stores = [self._store(adds) for _ in range(trial.pick(0, 1) if reductions else trial.pick(1, 1, 1, 2))]
        self.returned = trial.pick(stores + reductions, reductions + stores)
        # Each addition rounds to the type of `out`, so a narrow one is given only 1 and -1.
        self._keeps_signs = adds and any(each.dtype in _NARROW for each in stores)

        is_plain = not (self.is_weighted or self._rectifies or self.coordinate or self._keeps_signs or reductions)
        if self._is_paired:
            trial.keywords["epilogue"] = lambda first, second, **inputs: self._traced([first, second], **inputs)
        elif not is_plain or len(stores) > 1:
            trial.keywords["epilogue"] = lambda acc, **inputs: self._traced([acc], **inputs)
        steps = {"weight": self.is_weighted, "relu": self._rectifies, str(self.coordinate): self.coordinate}
        trial.describe(f"epilogue of {[name for name, used in steps.items() if used]} returns {self.returned}")

    def _store(self, adds: bool) -> Returned:
        trial = self._trial
        narrow = _NARROW if adds else (*_NARROW, "uint8", "e4m3fn", "e5m2")
        return Returned(trial.pick_type(*narrow) if self._is_real and trial.chance(0.35) else trial.wide_type)

    def _reduction(self, axis: int | tuple[int, int]) -> Returned:
        trial = self._trial
        rule, dtype = trial.pick(*_RULES) if self._is_real else "sum", trial.wide_type
        if dtype == "int32":
            dtype = {"sum": "int64", "logsumexp": "f32"}.get(rule, dtype)
        if rule in ("sum", "logsumexp") and dtype != "int64":
            trial.features.add("Float sum")
        return Returned("int64" if rule.startswith("arg") else dtype, rule, axis)

    def weight(self, *shapes: tuple[int, ...]) -> Any:
        """Gives the epilogue an input of one of these shapes, if it takes one. Returns the values."""
        if not self.is_weighted:
            return 1
        values, array = self._trial.addend("weight", self._trial.pick(*shapes))
        self._trial.keywords["epilogue_inputs"] = {"weight": array}
        return values

    def _values(self, sums: list[Any], weight: Any, coordinate: Any) -> list[Any]:
        """Each returned value, before any reduction."""
        value = np.maximum(sums[0], 0) if self._rectifies else sums[0]
        if self._is_paired:
            value = value - 2 * sums[1]
        if self.is_weighted:
            value = value * weight
        found = []
        for position, each in enumerate(self.returned):
            own = -value if position % 2 else value
            if each.rule == "sum":  # its terms are kept small, so that it is exact in any order
                found.append(np.clip(own, -2, 2) if self._is_real else own)
                continue
            if self.coordinate:
                own = own + coordinate
            found.append(np.where(own > 0, 1, -1) if self._keeps_signs else own)
        return found

    def _traced(self, sums: list[Any], weight: Any = 1) -> Any:
        values = self._values(sums, weight, self.coordinate and getattr(ep, self.coordinate))
        results = [
            getattr(ep, each.rule)(value, axis=each.axis) if each.rule else value
            for each, value in zip(self.returned, values, strict=True)
        ]
        return self.packaged(results)

    def packaged(self, items: list[Any]) -> Any:
        """One item for each returned value, as `out` and `out_dtype` take them."""
        return tuple(items) if len(self.returned) > 1 else items[0]

    def direct(self, outputs: list[Output], rooms: list[Any]) -> None:
        """Has the call write to `rooms`, or else now and then return new arrays."""
        trial = self._trial
        trial.keywords["out_dtype"] = self.packaged([each.dtype for each in self.returned])
        if "Scatter" in trial.features or (not trial.framework and trial.chance(0.7)):
            trial.keywords["out"] = self.packaged(rooms)
            return
        trial.describe("the results are new arrays")
        for each in outputs:
            each.memory = None

    def expected(self, sums: list[Array], weight: Any, **coordinates: Any) -> list[Output]:
        """The right outputs, from the sums of each half."""
        values = self._values(sums, weight, coordinates.get(str(self.coordinate)))
        return [
            Output(_reduced(value, each), each.dtype, is_exact=each.rule != "logsumexp")
            for each, value in zip(self.returned, values, strict=True)
        ]


def _reduced(values: Array, how: Returned) -> Array:
    if how.rule is None:
        return values
    lines = values.reshape(*values.shape[:-2], -1) if how.axis == (-2, -1) else np.moveaxis(values, how.axis, -1)
    reduce: Any = np.logaddexp.reduce if how.rule == "logsumexp" else getattr(np, how.rule)
    return np.asarray(reduce(lines, axis=-1))
