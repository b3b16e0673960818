"""The gradients of the stacked `grouped_gemm`, and of the products along K that give its weights' gradient."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from anygemm_builder.epilogue.differentiation import Wanted
from anygemm_builder.epilogue.tracing import Trace
from anygemm_builder.model.dtypes import F32, F64, DType
from anygemm_builder.model.shapes import Shape

from .backward import Backward, broadcast_axes
from .calls import COLUMNS, SECOND_BIAS, Call
from .recording import PLACEMENT, placed


class GroupedBackward(Backward):
    summed_in_kernel = (-1,)

    def _indices(self, *names: str) -> dict[str, Any]:
        return {name: self.own(name) for name in names if name in self.call.names}

    def in_order(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """Gathers what was scattered. What the outs held before keeps the gradient of each element that is left."""
        count = self.call.outs
        if not count:
            return gradients
        found = list(gradients[count:]) if self.recording.is_placed_apart else [None] * count
        for output, gradient in enumerate(gradients[:count]):
            if gradient is not None:
                if self.recording.needed[output - count]:
                    self.found[output - count] = self._left_over(gradient)
                gathered = self._gathered(gradient)
                found[output] = gathered if found[output] is None else gathered + found[output]
        return found

    def _gathered(self, gradient: Any) -> Any:
        if (rows := self.own("scatter")) is not None:
            gradient = self.framework.take_rows(gradient, rows)
        if (cols := self.own(COLUMNS)) is not None:
            gradient = self.framework.swap(self.framework.take_rows(self.framework.swap(gradient), cols))
        return gradient

    def _left_over(self, gradient: Any) -> Any:
        if self.call.option("accumulate"):
            return gradient
        extents = self.specs[0].shape[0], self.specs[1].shape[0], self.shape[1]
        return placed(
            self.framework, self.call, self._indices("offsets", "gather", *PLACEMENT), extents, [0], [gradient]
        )[0]

    def empty_product(self, like: Any, trace: Trace) -> tuple[Call, list[Any]]:
        (rows, _), (groups, _, cols), indices = (
            self.specs[0].shape,
            self.specs[1].shape,
            self._indices("offsets", "gather"),
        )
        _, empty = self.empty_matrices(like, (rows, 0), (groups, 0, cols))
        return Call("grouped_gemm", ("a", "b", *indices)), [*empty, *indices.values()]

    def left_gradient(self, gradient: Any, right: int, so_far: Any) -> Any:
        """What was gathered is scattered back, and added up."""
        framework, options = self.framework, self.call.with_options("precision", "deterministic", "batch_invariant")
        own = {"a": gradient, "b": framework.swap(framework.conjugate(self.values[right])), **self._indices("offsets")}
        dtype = self.dtype(0) if self.recording.product.kind != "complex" else self.recording.product
        if (gather := self.own("gather")) is not None:
            own["scatter"] = gather
            so_far = framework.full(gradient, self.specs[0].shape, dtype) if so_far is None else so_far
        if so_far is None:
            return framework.run(Call("grouped_gemm", tuple(own), options, out_dtypes=(dtype,)), [*own.values()], (1,))[
                0
            ]
        adding = Call("grouped_gemm", tuple(own), (*options, ("accumulate", True)), outs=1)
        return framework.run_into(adding, [*own.values(), so_far], (1,))[0]

    @cached_property
    def _rows(self) -> Any:
        """The row of `a` for each row of the product."""
        a, gather = self.framework.conjugate(self.values[0]), self.own("gather")
        return a if gather is None else self.framework.take_rows(a, gather)

    def right_gradient(self, gradient: Any, right: int) -> Any:
        dtype = self.dtype(right) if self.recording.product.kind != "complex" else None
        if self.specs[right].is_turned:
            return self.framework.swap(self._segments(gradient, self._rows, dtype))
        return self._segments(self._rows, gradient, dtype)

    def _segments(self, a: Any, b: Any, dtype: DType | None) -> Any:
        call = Call("segment_products", ("a", "b", "offsets"), self.call.with_options("precision"), out_dtypes=(dtype,))
        return self.framework.run(call, [a, b, self.own("offsets")])[0]

    def _is_per_group(self, position: int) -> bool:
        shape = self.specs[position].shape
        is_bias = self.call.names[position : position + 1] in (("bias",), (SECOND_BIAS,))
        return position in self.call.marked or (is_bias and len(shape) > 1 and shape[0] != 1)

    def broadcast_shape(self, position: int) -> Shape:
        return self.specs[position].shape[self._is_per_group(position) :]

    def wanted(self, position: int, shape: Shape, own: Shape) -> Wanted:
        """Only the pass clears the rows that are in no group. A sum over each group's rows never sees those."""
        wanted = super().wanted(position, shape, own)
        return wanted._replace(may_pass=-2 in broadcast_axes(own, shape))

    def pass_type(self, position: int, shape: Shape) -> DType:
        """A bias is summed from the gradient of the sums, which the pass gives anyway."""
        is_bias = position < len(self.call.names) and self.broadcast_shape(position)[-1:] == shape[-1:]
        return self.recording.product if is_bias else super().pass_type(position, shape)

    def addend_gradient(self, position: int, gradient: Any) -> Any:
        framework, is_per_group = self.framework, self._is_per_group(position)
        if -2 in broadcast_axes(self.broadcast_shape(position), self.shape):
            dtype = framework.dtype(gradient)
            ones = framework.full(gradient, (self.specs[0].shape[0], 1), dtype, 1)
            ones = ones if self.own("gather") is None else framework.take_rows(ones, self.own("gather"))
            gradient = self._segments(ones, gradient, None if dtype.kind == "complex" else F64 if dtype is F64 else F32)
            gradient = gradient if is_per_group else gradient.sum(0)
        elif is_per_group:
            gradient = framework.group_masks(gradient, self.own("offsets"), self.shape[0])[:, :, None] * gradient
        return gradient.reshape(self.specs[position].shape)


class SegmentsBackward(Backward):
    """Only second derivatives need it."""

    def empty_product(self, like: Any, trace: Trace) -> tuple[Call, list[Any]]:
        return self.empty_matrices(like, (*self.shape[:-1], 0), (0, self.shape[-1]))

    def left_gradient(self, gradient: Any, right: int, so_far: Any) -> Any:
        return self._grouped(self.values[1], self.framework.swap(gradient), (1,))

    def right_gradient(self, gradient: Any, right: int) -> Any:
        return self._grouped(self.values[0], gradient, ())

    def _grouped(self, rows: Any, matrices: Any, turned: tuple[int, ...]) -> Any:
        call = Call("grouped_gemm", ("a", "b", "offsets"), self.call.with_options("precision"))
        return self.framework.run(call, [self.framework.conjugate(rows), matrices, self.own("offsets")], turned)[0]
