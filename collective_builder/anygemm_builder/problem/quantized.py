"""A quantised matrix as a kernel sees it; see `quantized/tensor.hpp`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.quantized import PANEL, QuantizedArgument, Storage

from .fields import Field, Slot, composite, instance, words
from .matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class Codes(Matrix):
    """A batch of quantised matrices.

    `dtype` is the type that the weights are multiplied as. The batch strides are in bytes, and the other strides are 0.
    """

    storage: Storage
    turned: bool
    """Whether its rows are the stored columns."""
    in_stored_order: bool = False
    """Whether reordered columns are read in their stored order, as the other operand has been given it too."""

    header = "quantized/tensor.hpp"
    irregularity = "it is quantised"

    @staticmethod
    def of(array: QuantizedArgument, batch_strides: Sequence[int]) -> "Codes":
        """The matrices of an argument, after `QuantizedArgument.as_matrices` has given it its own shape."""
        rows, cols = array.spec.shape[-2:]
        strides = 0, 0, tuple(batch_strides)
        return Codes(array.position, array.spec.dtype, rows, cols, *strides, storage=array.storage, turned=array.turned)

    def transposed(self) -> "Codes":
        return replace(cast(Codes, super().transposed()), turned=not self.turned)

    @property
    def row_major(self) -> bool:
        return not self.turned

    @property
    def access(self) -> int:
        return 0

    @property
    def reordered(self) -> bool:
        return self.storage.encoding.reordered and not self.in_stored_order

    def footprint(self, batch: Sequence[int]) -> int:
        return self.copies(batch) * self.storage.sections.end

    def plain(self, section: int, dtype: DType, pitch: int) -> Matrix:
        """A section of the GPU's layout as a plain matrix, with a row for each stored one. `pitch` is in elements."""
        strides = pitch, 1, tuple(each // dtype.size for each in self.batch_strides)
        return Matrix(self.argument, dtype, self.storage.rows, pitch, *strides, offset=section)

    @property
    def cpp_encoding(self) -> str:
        encoding = self.storage.encoding
        planes = (each.cpp if each else "Absent" for each in encoding.planes)
        options = encoding.has_global_scale, self.reordered, PANEL if self.storage.in_panels else 1
        return instance("Encoding", f"Code::{encoding.element.cpp}", encoding.block[1], *planes, *options)

    def field(self, name: str, widest: int = 1) -> Field:
        storage = self.storage
        extents = storage.padded_rows, self.cols, storage.words, storage.blocks
        data = words(0, *extents, *storage.sections[:5], *self.batch_strides)
        cpp_type = instance("QuantizedTensor", self.cpp_encoding, self.turned, len(self.batch_strides))
        return Field(name, cpp_type, data, slots=(Slot(self.argument),))


@dataclass(frozen=True, kw_only=True)
class Reordered(Matrix):
    """A plain matrix, read with its columns in the order in which a quantised one stores its own."""

    order: Slot

    header = "quantized/tensor.hpp"

    @property
    def access(self) -> int:
        return 0

    def field(self, name: str, widest: int = 1) -> Field:
        field = composite(name, "ReorderedTensor", [super().field(name)], tail=words(0))
        return replace(field, slots=(*field.slots, self.order.moved(len(field.data) - 8)))
