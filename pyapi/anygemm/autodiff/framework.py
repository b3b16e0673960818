"""What a gradient needs from PyTorch or JAX, beside `shape`, `reshape`, `sum` and slices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from anygemm_builder.model.dtypes import DType
from anygemm_builder.model.shapes import Shape

from .calls import Call


class Framework(ABC):
    """Everything here is differentiable in turn, which is what gives second derivatives."""

    @abstractmethod
    def run(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        """Returns the call's results. The `turned` operands are transposes, which need not be copied."""

    def run_into(self, call: Call, values: Sequence[Any], turned: tuple[int, ...] = ()) -> Sequence[Any]:
        """The same, where nothing else holds the call's `outs`, so that they may be overwritten."""
        return self.run(call, values, turned)

    @abstractmethod
    def dtype(self, array: Any) -> DType: ...

    def is_turned(self, matrix: Any) -> bool:
        """Whether its columns are contiguous."""
        return False

    def conjugate(self, array: Any) -> Any:
        """A factor as a complex gradient needs it. Frameworks differ in their convention."""
        return array

    @abstractmethod
    def cast(self, array: Any, dtype: DType) -> Any:
        """A real type takes the real part."""

    @abstractmethod
    def full(self, like: Any, shape: Shape, dtype: DType, value: int = 0) -> Any:
        """An array on the device of `like`."""

    @abstractmethod
    def broadcast(self, array: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def permute(self, array: Any, axes: Sequence[int]) -> Any: ...

    @abstractmethod
    def swap(self, array: Any, first: int = -1, second: int = -2) -> Any:
        """Exchanges two axes."""

    @abstractmethod
    def flip(self, array: Any, axes: Sequence[int]) -> Any: ...

    @abstractmethod
    def pad(self, array: Any, shape: Shape) -> Any:
        """Appends zeros along each axis, up to this shape."""

    @abstractmethod
    def take_rows(self, matrix: Any, indices: Any) -> Any:
        """An index that is negative or too large gives a row of zeros."""

    @abstractmethod
    def group_masks(self, like: Any, offsets: Any, rows: int) -> Any:
        """A (groups, rows) array of bools, which says which rows each group has."""
