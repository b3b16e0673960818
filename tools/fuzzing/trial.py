"""One seed's case: its random draws, and the call that it makes."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

import anygemm as ag
from anygemm.conformance.accuracy import Array, Failure, wide
from anygemm.conformance.guarded import Layout
from anygemm.conformance.subject import sample
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.shapes import round_up

from .combinations import CELLS, not_offered, says_so
from .libraries import libraries_for

FLOATS = ("f32", "f16", "bf16", "bf16", "f64")
ANY_TYPE = (*FLOATS, *FLOATS, "int8", "int8", "uint8", "e4m3fn", "complex64")
_WIDE_TYPES = {"f64": "f64", "int8": "int32", "uint8": "int32", "complex64": "complex64"}


class Refused(Exception):
    """The case is not offered, and the library said so. That passes."""


class Trial:
    def __init__(self, device: str, seed: int, describe: Callable[[str], None]) -> None:
        self.generator, self.describe = np.random.default_rng(seed), describe
        if device == "cpu":
            self.device = self.pick(*[each for each in ag.devices() if each.kind == "cpu"])
        else:
            self.device = ag.to_device(np.zeros(1), device).device
        self.library = self.pick(*libraries_for(self.device))
        self.function, self.dtype = "", "f32"
        self._has_wide_addends = self.chance(0.5)
        self.features: set[str] = set()
        """The columns of the table of combinations that the call uses."""
        self.keywords: dict[str, Any] = {"precision": self.pick("ieee", "ieee", "tf32", "tf32x3")}
        """The call's keywords. Each part of the case adds its own."""

    def begin(self, function: str, *dtypes: str) -> None:
        """Names the row of the table of combinations, and draws the operands' type."""
        self.function, self.dtype = function, self.pick_type(*dtypes)
        own = f"{self.library.name}.{function.removesuffix(', stacked')}"
        # anygemm.torch refuses integers, as they have no gradients.
        if own in CELLS and self.dtype not in ("int8", "uint8") and self.library.has_own_functions():
            self.function = self.pick(function, own)
        self.describe(f"{self.function} of {self.dtype} on {self.device}, with {self.library.name}")

    @property
    def framework(self) -> str:
        """The module of anygemm that has the function, such as "torch". It is empty for a plain operation."""
        return self.function.rpartition(".")[0]

    @property
    def wide_type(self) -> str:
        """A type that holds the sums exactly."""
        is_quantized = self.features & {"Quantised a", "Quantised b"}
        return "f32" if is_quantized and self.dtype in ("int8", "uint8") else _WIDE_TYPES.get(self.dtype, "f32")

    def pick(self, *choices: Any) -> Any:
        return choices[self.generator.integers(len(choices))]

    def pick_type(self, *dtypes: str) -> Any:
        return self.pick(*[each for each in dtypes if each not in self.library.lacks])

    def chance(self, probability: float) -> bool:
        return bool(self.generator.random() < probability)

    def wants(self, feature: str, probability: float) -> bool:
        """Draws whether the call uses a feature. One that is not offered is drawn rarely, to see it refused."""
        if CELLS[self.function].get(feature) == "":
            return False
        if not_offered(self.function, self.features | {feature}):
            probability /= 20
        if is_wanted := self.chance(probability):
            self.features.add(feature)
        return is_wanted

    def extent(self, most: int) -> int:
        """Draws an extent. It is often 1, which leaves the order open, or a multiple of 16, for the fastest loaders."""
        size = int(self.generator.integers(1, most + 1))
        return int(self.pick(1, min(size, 5), size, size, round_up(size, 16), round_up(size, 16)))

    def layout(self) -> Layout:
        odd = {
            "multiple": self.pick(1, 2, 16),
            "extra": self.pick(0, 1),
            "offset": self.pick(0, 1, 2, 4),
            "step": self.pick(1, 1, 1, 2),
            "reversed": self.pick(False, False, True),
        }
        return Layout(column_major=self.pick(False, False, True), **self.pick({}, {"multiple": 1}, odd))

    def values(self, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        return sample(self.generator, shape, as_dtype(dtype or self.dtype), exact=True)

    def put(self, name: str, values: Array, layout: Layout | None = None) -> Any:
        """Gives values to the array library."""
        layout = layout or self.layout()
        self.describe(f"{name}: {values.dtype} {values.shape} {layout}")
        return self.library.array(values, layout)

    def addend(self, name: str, shape: tuple[int, ...]) -> tuple[Array, Any]:
        """Makes a bias or an epilogue's input. Returns its values in float64, and the library's array."""
        values = self.values(shape, self.wide_type if self._has_wide_addends else self.dtype)
        return wide(values), self.put(name, values)

    def run(self, operation: Callable[..., Any], *operands: Any) -> Any:
        """Makes the call, with a random one of the builder's candidates or with its own choice."""
        if self.wants("Batch invariant", 0.15):
            self.keywords["batch_invariant"] = True
        simple = {name: each for name, each in self.keywords.items() if isinstance(each, str | int | float)}
        self.describe(f"features {sorted(self.features)}, keywords {simple}")
        keywords = dict(self.keywords)
        if self.framework:  # whose functions take neither a device nor a config
            operation = getattr(import_module(f"anygemm.{self.framework}"), operation.__name__)
        else:
            keywords["device"] = self.device
        if lacking := not_offered(self.function, self.features):
            try:
                operation(*operands, **keywords)
            except ag.Error as error:
                if says_so(error, lacking):
                    raise Refused(str(error)) from None
                raise
            raise Failure(f"the manual says that {self.function} does not offer {lacking}, but the call was taken")

        if not self.framework and self.chance(2 / 3):
            keywords["config"] = self._candidate(operation, operands, keywords)
        if "Packed" in self.features and not keywords.get("accumulate") and self.chance(0.5):
            operation(*operands, **keywords)  # so that the checked call reuses what this one derives
        returned = operation(*operands, **keywords)
        self.library.wait()
        return returned

    def _candidate(self, operation: Callable[..., Any], operands: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        problem = ag.Plan(operation, operands, keywords, None).problem
        valid = [each.config for each in ag.CollectiveBuilder(self.device.target).candidates(problem) if each.score]
        if not valid:
            return None  # the call will say why
        # The mainloop and its atom are drawn first, so that one with few candidates gets its turn.
        kind = self.pick(*dict.fromkeys((each.mainloop, each.atom) for each in valid))
        config = self.pick(*[each for each in valid if (each.mainloop, each.atom) == kind])
        self.describe(f"{problem}, {config}")
        return config
