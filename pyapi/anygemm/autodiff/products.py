"""The gradients of `gemm`."""

import math
from typing import Any

from anygemm_builder.epilogue.tracing import Step, Trace
from anygemm_builder.model.shapes import Shape

from .backward import Backward
from .calls import Call


class GemmBackward(Backward):
    def is_last_axis(self, step: Step) -> bool:
        return (step.op == "col" and len(self.specs[1].shape) > 1) or super().is_last_axis(step)

    def empty_product(self, like: Any, trace: Trace) -> tuple[Call, list[Any]]:
        (a, b), shape = (each.shape for each in self.specs[:2]), self.shape
        if len(b) == 1:
            return self.empty_matrices(like, (*shape, 0), (0,))
        if len(a) == 1:
            return self.empty_matrices(like, (0,), (*shape[:-1], 0, shape[-1]))
        return self.empty_matrices(like, (*shape[:-1], 0), (0, shape[-1]))

    def left_gradient(self, gradient: Any, right: int, so_far: Any) -> Any:
        b = self.framework.conjugate(self._as_matrices(right))
        return self._product(self._with_both_axes(gradient), self.framework.swap(b), 0, (1,), so_far)

    def right_gradient(self, gradient: Any, right: int) -> Any:
        a = self.framework.conjugate(self._as_matrices(0))
        return self._product(self.framework.swap(a), self._with_both_axes(gradient), right, (0,), None)

    def _matrix_shape(self, position: int) -> Shape:
        shape = self.specs[position].shape
        return shape if len(shape) > 1 else (*shape, 1) if position else (1, *shape)

    def _as_matrices(self, position: int) -> Any:
        operand = self.values[position]
        return operand if operand.ndim > 1 else operand.reshape(self._matrix_shape(position))

    def _with_both_axes(self, gradient: Any) -> Any:
        """Puts back the axis that a vector operand leaves out of the result."""
        if len(self.specs[1].shape) == 1:
            gradient = gradient[..., None]
        return gradient[..., None, :] if len(self.specs[0].shape) == 1 else gradient

    def _product(self, left: Any, right: Any, position: int, turned: tuple[int, ...], addend: Any) -> Any:
        """`alpha * left @ right + addend`, summed to the shape of the operand at `position`, and laid out like it."""
        spec, shape = self.specs[position], self._matrix_shape(position)
        if left.ndim > 2 or right.ndim > 2:
            left, right = self._folded(left, right, shape)
        own = {"a": left, "b": right}
        if is_turned := spec.is_turned and addend is None:
            own = {"a": self.framework.swap(right), "b": self.framework.swap(left)}
        if (alpha := self.own("alpha")) is not None:
            own["alpha"] = alpha
        if addend is not None:
            own["bias"] = addend.reshape(shape)
        # The rows of b's gradient are not those of the batch.
        options = self.call.with_options("precision", *["batch_invariant"] * (position == 0 and not is_turned))
        dtype = self.dtype(position) if self.recording.product.kind != "complex" else None
        call = Call("gemm", tuple(own), options, out_dtypes=(dtype,))
        (result,) = self.framework.run(call, list(own.values()), turned)
        result = self.framework.swap(result) if is_turned else result
        return result if result.shape == spec.shape else result.reshape(spec.shape)

    def _folded(self, left: Any, right: Any, shape: Shape) -> tuple[Any, Any]:
        """Operands whose product is `left @ right` summed to `shape`. The batch axes to sum over become part of K."""
        rank = max(left.ndim, right.ndim)
        wanted, batch = _padded(shape, rank), range(rank - 2)
        summed = [axis for axis in batch if wanted[axis] == 1 and _padded(left.shape, rank)[axis] != 1]
        if not summed:
            return left, right
        order = [*(axis for axis in batch if axis not in summed), *summed, rank - 2, rank - 1]

        def with_longer_rows(x: Any) -> Any:
            extents = _padded(x.shape, rank)
            rows = math.prod([extents[axis] for axis in summed]) * extents[-2]
            kept = [1 if axis in summed else extents[axis] for axis in batch]
            return self.framework.permute(x.reshape(extents), order).reshape(*kept, rows, extents[-1])

        return self.framework.swap(with_longer_rows(self.framework.swap(left))), with_longer_rows(right)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)
