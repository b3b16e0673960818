"""The shapes and types of a call's results. Extents may be symbolic, so no problem is posed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from anygemm_builder.model.dtypes import I64, DType
from anygemm_builder.model.shapes import Shape
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.operations.conv.arguments import ConvOptions, check_ranks, conv_axes
from anygemm_builder.operations.fusion import Fusion, fuse
from anygemm_builder.operations.gemm import Product
from anygemm_builder.operations.grouped.stacked import stacked_extents
from anygemm_builder.problem.geometry import Axis

from .calls import SECOND_BIAS, Call

Kind = DType | type
"""The type of a value: an array's elements, or one of Python's numbers."""


def axes_of(call: Call, x: Shape, w: Shape) -> tuple[Axis, ...]:
    """A convolution's dimensions of space."""
    options = ConvOptions(*map(call.option, ("stride", "padding", "dilation", "groups", "channel_axis")))
    check_ranks(x, w, options.channel_axis == 1)
    space = slice(2, None) if options.channel_axis == 1 else slice(1, -1)
    return conv_axes(x[space], w[space], options)


def product_shape(call: Call, shapes: Sequence[Shape]) -> Shape:
    """The shape of the sums that the epilogue is given. `shapes` are those of the call's values."""
    a, b = shapes[:2]
    if call.operation == "gemm":
        return Product.of(a, b).shape
    if call.operation == "conv":
        space = [axis.outputs for axis in axes_of(call, a, b)]
        return (a[0], b[0], *space) if call.option("channel_axis") == 1 else (a[0], *space, b[0])
    if call.operation == "segment_products":
        return shapes[2][0], a[1], b[1]
    _, rows, cols, _ = stacked_extents(a, b)
    return (*shapes[call.names.index("gather")][:1], cols) if "gather" in call.names else (rows, cols)


def result_shapes(call: Call, shapes: Sequence[Shape]) -> list[Shape]:
    if call.outs:
        return list(shapes[-call.outs :])
    return Fusion(trace=call.trace).shapes(product_shape(call, shapes))


@lru_cache(maxsize=1024)
def result_types(call: Call, kinds: tuple[Kind, ...]) -> tuple[DType, ...]:
    described: list[Any] = [
        ArrayArgument(at, TensorSpec((), kind)) if isinstance(kind, DType) else ScalarArgument(at, kind)
        for at, kind in enumerate(kinds)
    ]
    if call.outs:
        return tuple(each.spec.dtype for each in described[-call.outs :])
    own = dict(zip(call.names, described, strict=False))
    factors: dict[str, Any] = {x: ScalarArgument(call.names.index(x), float) for x in ("alpha", "beta") if x in own}
    fusion = Fusion(
        c=own.get("c"),
        bias=own.get("bias"),
        **factors,
        second_bias=own.get(SECOND_BIAS),
        trace=call.trace,
        inputs=dict(zip(call.inputs, described[len(own) :], strict=True)),
        out_dtypes=call.out_dtypes,
    )
    a, b = (each.spec.dtype for each in described[:2])
    return fuse(a, b, 1, fusion.with_types_of(()), lambda graph, _: graph.add("row", I64)).result_dtypes
