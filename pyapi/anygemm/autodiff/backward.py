"""The backward half of a gradient: one pass through the epilogue's derivative, and then the operands' products."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from anygemm_builder.epilogue.differentiation import INPUT, OUTPUT, TIES, Read, Wanted, backward_of
from anygemm_builder.epilogue.tracing import Step, Trace
from anygemm_builder.model.dtypes import F32, F64, DType
from anygemm_builder.model.shapes import Shape

from .calls import SECOND_B, Call, is_number
from .framework import Framework
from .recording import SUMS, Recording, Spec, leaves_of
from .results import product_shape

_COORDINATES = ("row", "col", "batch", "axis")


class Backward(ABC):
    """One backward pass. Each operation has a subclass, which knows its products."""

    summed_in_kernel: ClassVar[tuple[int, ...]] = (-2, -1)
    """The axes that the operation's reductions take."""

    def __init__(
        self,
        framework: Framework,
        recording: Recording,
        specs: Sequence[Spec],
        numbers: Sequence[Any],
        kept: Sequence[Any],
    ) -> None:
        """`numbers` has None in the place of each array. `kept` are the kept values, and then the kept results."""
        self.framework, self.recording, self.call, self.specs = framework, recording, recording.call, specs
        self.values = list(numbers)
        for position, value in zip(recording.kept_values, kept, strict=False):
            self.values[position] = value
        self.results = dict(zip(recording.kept_results, kept[len(recording.kept_values) :], strict=True))
        self.shape = product_shape(self.call, [each.shape for each in specs])
        self.found: list[Any] = [None] * len(specs)
        """The gradient of each value."""

    @abstractmethod
    def left_gradient(self, gradient: Any, right: int, so_far: Any) -> Any:
        """The gradient of the left operand through the right one at this position, plus `so_far` if there is one."""

    @abstractmethod
    def right_gradient(self, gradient: Any, right: int) -> Any: ...

    @abstractmethod
    def empty_product(self, like: Any, trace: Trace) -> tuple[Call, list[Any]]:
        """A call with the same coordinates and a K of 0, whose epilogue is then all that runs; and its values."""

    def in_order(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """The gradient of each output of the storing call, in the order of the product."""
        return gradients

    def own(self, name: str) -> Any:
        return self.values[self.call.names.index(name)] if name in self.call.names else None

    def dtype(self, position: int) -> DType:
        return cast(DType, self.specs[position].kind)

    def broadcast_shape(self, position: int) -> Shape:
        """The shape in which an addend or an input meets the product."""
        return self.specs[position].shape

    def gradients(self, gradients: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """Takes the gradient of each result, or None. Returns that of each value that is needed and has one."""
        call, gradients = self.call, self.in_order(gradients)
        rights = [1, *([call.names.index(SECOND_B)] if SECOND_B in call.names else [])]
        others = [at for at in range(2, len(needed)) if needed[at] and at not in rights and leaves_of(call, at)]
        sums = [(leaf, right) for leaf, right in zip(SUMS, rights, strict=False) if needed[0] or needed[right]]
        found = self._through_epilogue(gradients, [Wanted((leaf,)) for leaf, _ in sums], others)

        for (_, right), gradient in zip(sums, found, strict=False):
            if gradient is not None:
                gradient = self.framework.cast(gradient, self.recording.product)
                if needed[0]:
                    self.found[0] = self.left_gradient(gradient, right, self.found[0])
                if needed[right]:
                    self.found[right] = self.right_gradient(gradient, right)
        for position, gradient in zip(others, found[len(sums) :], strict=True):
            self.found[position] = None if gradient is None else self.addend_gradient(position, gradient)
        return [
            None if each is None or not needed[at] else self.framework.cast(each, self.dtype(at))
            for at, each in enumerate(self.found)
        ]

    def addend_gradient(self, position: int, gradient: Any) -> Any:
        """Finishes the gradient of an addend or an input. It comes with the rank of the product."""
        gradient = summed_to(gradient, self.broadcast_shape(position)).reshape(self.specs[position].shape)
        return gradient * self.own("beta") if self.call.names[position : position + 1] == ("c",) else gradient

    def wanted(self, position: int, shape: Shape, own: Shape) -> Wanted:
        """What the pass must give for a value of the shape `own`, in a product of this `shape`."""
        axes = tuple(axis for axis in broadcast_axes(own, shape) if axis in self.summed_in_kernel)
        return Wanted(leaves_of(self.call, position), axes)

    def _through_epilogue(self, gradients: Sequence[Any], sums: list[Wanted], others: list[int]) -> list[Any]:
        """The gradient of each of the sums, and of each of the other values. It takes one pass, or none."""
        trace, shapes = self.recording.storing.trace, [self.broadcast_shape(at) for at in others]
        shape = self._as_matrix(shapes)
        shapes = [_with_one_row_axis(each) for each in shapes] if self._is_merged(shape) else shapes
        wanted = [*sums, *(self.wanted(at, shape, own) for at, own in zip(others, shapes, strict=True))]
        given = tuple([at for at, each in enumerate(gradients) if each is not None])
        backward = backward_of(trace, given, tuple(wanted), self.recording.stored)

        results: Sequence[Any] = ()
        if backward.trace.outputs:
            dtypes = [self.recording.product] * len(sums) + [self.pass_type(at, shape) for at in others]
            widest = {at: x for x, at in sorted(zip(dtypes, backward.outputs, strict=True), key=lambda x: x[0].size)}
            arrays = [self._read(each, gradients) for each in backward.reads]
            first = len(self.call.names)
            marked = [
                i for i, x in enumerate(backward.reads) if x.kind == INPUT and first + x.number in self.call.marked
            ]
            out_dtypes = tuple(widest[at] for at in range(len(backward.trace.outputs)))
            results = self._run_pass(backward.trace, arrays, gradients[given[0]], shape, marked, out_dtypes)

        found = []
        for each, place in zip(wanted, backward.outputs, strict=True):
            gradient = gradients[place.number] if isinstance(place, Read) else None if place is None else results[place]
            if gradient is not None and (each.axes or self._is_merged(shape)):
                gradient = gradient.reshape(self._with_axes(each.axes, shape))
            found.append(gradient)
        return found

    def pass_type(self, position: int, shape: Shape) -> DType:
        """A gradient leaves the pass in its value's type, unless it has yet to be summed."""
        dtype, product = self.dtype(position), self.recording.product
        if product.kind == "complex":
            return product
        rest = [x for x in broadcast_axes(self.broadcast_shape(position), self.shape) if x not in self.summed_in_kernel]
        return F32 if rest and not self._is_merged(shape) and dtype is not F64 else dtype

    def _with_axes(self, summed: tuple[int, ...], shape: Shape) -> Shape:
        """The shape of a result of the pass, with the rank of the product."""
        summed = (*range(-len(self.shape), -2), *summed) if self._is_merged(shape) and -2 in summed else summed
        return tuple(1 if axis in summed else self.shape[axis] for axis in range(-len(self.shape), 0))

    def _as_matrix(self, wanted: Sequence[Shape]) -> Shape:
        """The product's shape. Its leading axes are merged if nothing tells them apart, so one sum takes them all."""
        shape, call, steps = self.shape, self.call, self.call.trace.steps
        if len(shape) <= 2 or not wanted:
            return shape
        if any(step.op in (*_COORDINATES, "reduce") and not self.is_last_axis(step) for step in steps):
            return shape
        inputs = (each.shape for each in self.specs[len(call.names) :])
        if all(each[:-1] == shape[:-1] or math.prod(each[:-1]) == 1 for each in (*wanted, *inputs)):
            return math.prod(shape[:-1]), shape[-1]
        return shape

    def _is_merged(self, shape: Shape) -> bool:
        """Only the ranks are compared, as `torch.compile` would specialise on a comparison of extents."""
        return len(shape) != len(self.shape)

    def is_last_axis(self, step: Step) -> bool:
        """Whether a step is the index along the product's last axis."""
        return step.op == "axis" and step.detail == -1

    def _read(self, read: Read, gradients: Sequence[Any]) -> Any:
        if read.kind == INPUT:
            return self.values[len(self.call.names) + read.number]
        trace, first = self.recording.storing.trace, self.recording.first_stored
        if read.kind == TIES:
            array = self._ties(read.number, gradients[read.number])
        else:
            array = self.results[first + read.number] if read.kind == OUTPUT else gradients[read.number]
        if (step := trace.steps[trace.outputs[read.number]]).op != "reduce":
            return array
        axes = tuple(axis - len(self.shape) if axis >= 0 else axis for axis in step.detail[1])
        return array.reshape(self._with_axes(axes, self.shape))

    def _ties(self, output: int, like: Any) -> Any:
        """How many elements reach a `max` or a `min`. A pass of its own counts them."""
        trace, exact = self.recording.storing.trace, self.recording.stored.exact
        step, holder = trace.steps[trace.outputs[output]], {trace.outputs[at]: at for at in exact}
        arrays = [self._read(Read(OUTPUT, holder[at]), ()) for at in (step.args[0], trace.outputs[output])]
        steps = Step("input", (), 0), Step("input", (), 1), Step("equal", (0, 1), None)
        counting = Trace((*steps, Step("reduce", (2,), ("sum", step.detail[1]))), (3,), True)
        wide = self.framework.dtype(arrays[0])  # so that the comparison is made in that type
        return self._run_pass(counting, arrays, like, self.shape, (), (wide,))[0]

    def _run_pass(
        self, trace: Trace, arrays: list[Any], like: Any, shape: Shape, marked: Sequence[int], dtypes: tuple[DType, ...]
    ) -> Sequence[Any]:
        if not self._is_merged(shape):
            call, values = self.empty_product(like, trace)
        else:
            call, values = self.empty_matrices(like, (shape[0], 0), (0, shape[1]))
            arrays = [each if is_number(each) else each.reshape(_with_one_row_axis(each.shape)) for each in arrays]
        inputs, marked = tuple(map(str, range(len(arrays)))), tuple([len(values) + at for at in marked])
        call = Call(call.operation, call.names, call.options, trace, inputs, marked, dtypes)
        return self.framework.run(call, [*values, *arrays])

    def empty_matrices(self, like: Any, a: Shape, b: Shape) -> tuple[Call, list[Any]]:
        return Call("gemm", ("a", "b")), [self.framework.full(like, each, self.recording.product) for each in (a, b)]


def broadcast_axes(own: Shape, shape: Shape) -> list[int]:
    """The axes of `shape` along which an array of the shape `own` is repeated, counted from the end."""
    return [axis for axis in range(-len(shape), 0) if shape[axis] != 1 and (-axis > len(own) or own[axis] == 1)]


def summed_to(array: Any, shape: Shape) -> Any:
    """Sums over the axes that `shape` lacks. The result may need a `reshape`."""
    axes = broadcast_axes(shape, tuple(array.shape))
    return array.sum(tuple(axes)) if axes else array


def _with_one_row_axis(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1] if len(shape) else 1
