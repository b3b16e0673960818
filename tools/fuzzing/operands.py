"""Draws the two operands of a call: plain, packed, quantised or paired."""

from functools import cached_property
from typing import Any

import numpy as np

import anygemm as ag
from anygemm.conformance.accuracy import Array, wide
from anygemm.conformance.guarded import Layout
from anygemm.conformance.quantized import Kind
from anygemm_builder.model.dtypes import BF16, E4M3, E8M0, F16, F32, U8

from .trial import Trial

_ELEMENTS = ("int4", "uint4", "uint4", "int8", "table", "e2m1", "e4m3fn", "e5m2")
_BLOCKS = ((1, 16), (1, 32), (1, 32), (1, 128), (1, 128), (1, 1024), (128, 128), (3, 7))
_EXACT_FORMATS = ("mxfp4", "mxfp8")
"""The formats of `ag.quantize` that hold small integers exactly, as their scales are powers of two."""


class Operands:
    """It draws the kind of each operand once, so that the groups of a list are alike."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        is_real = trial.dtype != "complex64"
        quantizes_b = is_real and trial.wants("Quantised b", 0.35)
        quantizes_a = is_real and trial.wants("Quantised a", 0.3 if quantizes_b else 0.12)
        self.is_paired, self._packs = trial.wants("Pair", 0.3), not quantizes_b and trial.wants("Packed", 0.35)
        self._pairs_bias = self.is_paired and trial.chance(0.7)
        self._layouts = [trial.pick(trial.layout(), trial.layout(), trial.layout(), None) for _ in "ab"]

        self._kinds: list[Kind | str | None] = [None, None]
        if quantizes_a and quantizes_b and trial.chance(0.5):  # the kinds that are multiplied as they are
            self._kinds = [Kind(trial.pick("int8", "e4m3fn"), trial.pick((1, 128), (1, 1024)))] * 2
        else:
            # Two operands of large codes would have sums that f32 cannot hold.
            elements = _ELEMENTS if quantizes_a and quantizes_b else (*_ELEMENTS, "uint8")
            self._kinds = [self._kind(elements) if wanted else None for wanted in (quantizes_a, quantizes_b)]

        self._rounds = quantizes_a != quantizes_b and trial.dtype in ("f32", "f16", "bf16") and trial.chance(0.3)
        if self._rounds:
            trial.keywords["precision"] = "int8"

    @cached_property
    def _turns_b(self) -> bool:
        return self._trial.chance(0.85)

    def a(self, *shape: int) -> tuple[Array, Any]:
        """Returns the values in float64, and the operand."""
        if kind := self._kinds[0]:
            return self._quantized("a", kind, shape, turned=self._trial.chance(0.15))
        return self._plain("a", shape, self._layouts[0])

    def b(self, *shape: int) -> tuple[list[Array], Any]:
        """Returns the values of each half, of which only a Pair has two, and the operand."""
        trial, count = self._trial, 1 + self.is_paired
        if kind := self._kinds[1]:
            halves = [self._quantized("b", kind, shape, self._turns_b) for _ in range(count)]
            # An array drops zeros, or an order, that happen to be trivial. It would then be unlike the others.
            while not _are_alike(kind, [array for _, array in halves]):
                halves = [self._quantized("b", kind, shape, self._turns_b) for _ in range(count)]
        else:
            halves = [self._plain("b", shape, self._layouts[1]) for _ in range(count)]
        values, arrays = map(list, zip(*halves, strict=True))
        if self._packs:
            arrays[0] = ag.pack(arrays[0], trial.device)
            if self.is_paired and trial.chance(0.8):
                arrays[1] = ag.pack(arrays[1], trial.device)
        return values, ag.Pair(*arrays) if self.is_paired else arrays[0]

    def bias(self, *shape: int) -> tuple[list[Array], Any]:
        """Returns the values that are added to each half's product, and the argument."""
        first, array = self._trial.addend("bias", shape)
        if not self._pairs_bias:
            return [first] * (1 + self.is_paired), array
        second, second_array = self._trial.addend("bias.second", shape)
        return [first, second], ag.Pair(array, second_array)

    def _plain(self, name: str, shape: tuple[int, ...], layout: Layout | None) -> tuple[Array, Any]:
        values = self._trial.values(shape)
        if self._rounds:  # these are the only values that keep a scale of 1 in any block of 8-bit codes
            values = np.where(values > 0, 127, -127).astype(values.dtype)
        return wide(values), self._trial.put(name, values, layout)

    def _kind(self, elements: tuple[str, ...]) -> Kind | str:
        trial = self._trial
        if trial.chance(0.15):
            return str(trial.pick(*_EXACT_FORMATS))
        element, block = trial.pick(*elements), trial.pick(*_BLOCKS)
        return Kind(
            element,
            block,
            scale=trial.pick(F32, F32, F16, BF16, E4M3, E8M0),
            zero=trial.pick(None, U8, U8, F32) if element.startswith("uint") else None,
            offset=trial.pick(None, None, F16, F32) if element == "uint4" else None,
            global_scale=trial.pick(None, None, None, 0.5),
            reordered=block[0] == 1 and trial.chance(0.12) and "lists" not in trial.function,
        )

    def _quantized(self, name: str, kind: Kind | str, shape: tuple[int, ...], turned: bool) -> tuple[Array, Any]:
        trial = self._trial
        stored = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
        trial.describe(f"{name}: {kind} {stored}{', transposed' * turned}")
        if isinstance(kind, Kind):
            array, values = kind.draw(trial.device, stored, seed=int(trial.generator.integers(2**31)))
        else:
            values = trial.values(stored, "f32")
            array = ag.pack(ag.quantize(trial.put(f"{name}'s source", values, Layout()), kind), trial.device)
        return (wide(values).swapaxes(-1, -2), array.T) if turned else (wide(values), array)


def _are_alike(kind: Kind | str, arrays: list[ag.Quantized]) -> bool:
    """Whether the arrays have kept any zeros that they were given, and have one encoding."""
    lost_zeros = isinstance(kind, Kind) and kind.zero and "zeros" not in repr(arrays[0])
    return not lost_zeros and len(set(map(repr, arrays))) == 1
