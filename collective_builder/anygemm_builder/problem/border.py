"""What lies outside an image, where that is not zeros; see `operands/border.hpp`."""

from dataclasses import dataclass

import numpy as np

from anygemm_builder.model.dtypes import DType

from .fields import Field, words

FILL = "fill"
BOUNDARIES = (FILL, "wrap", "symm", "nearest", "mirror")
"""In the order of the C++ enum."""


@dataclass(frozen=True)
class Border:
    boundary: str
    fill: complex = 0

    def field(self, accumulator: DType) -> Field:
        fill = np.array(self.fill, accumulator.numpy).tobytes().ljust(16, b"\0")
        return Field("border", "Border", words(BOUNDARIES.index(self.boundary)) + fill)
