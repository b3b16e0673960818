"""`gemm`: one product, or a batch of products of one size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import public_operation
from anygemm.planning.request import OPERANDS, Described, Objects, Parsed, Posed, Request, operand
from anygemm.planning.stored import Halves
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument
from anygemm_builder.operations.gemm import Product, gemm_problem

from .fused import Epilogue, FusedOperation, flag, fusion_of, parsed, shape_of
from .pairs import SECONDS, Paired, halves, seconds_of


@public_operation
def gemm(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: complex = 1,
    beta: complex | None = None,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: Any = None,
    config: Config | None = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Parsed:
    """Computes `epilogue(alpha * a @ b + beta * c + bias)`, with the shape rules of `numpy.matmul`.

    The first call with new types, layouts or epilogue compiles a kernel, which is then cached on disk.

    Args:
        a, b: Arrays of any supported library and type, with any strides. Either or both may be `Quantized`.
            `b` may be `Packed`. It may also be a `Pair`, and then so may `bias`.
        c, bias: Arrays that broadcast against the result.
        alpha, beta: Numbers. `beta` defaults to 1 if `c` is given; if it is 0, `c` is not read.
        epilogue: The name of an activation, such as "relu", or a function of the accumulator; see `anygemm.epilogue`.
        epilogue_inputs: The function's other arguments, by name: numbers, or arrays that broadcast.
        out: An array to write the result to. If the epilogue returns a tuple, this is a tuple too.
        out_dtype: The type of a new result, such as "bf16" or `np.float32`, or a tuple of types.
        backend: The name of a back end, such as "cuda". With "auto", any of them may be used.
        device: Where to compute on host arrays: "cpu", "gpu", a name such as "cuda:0", or one of `devices()`.
            Arrays that are on a device are multiplied there.
        stream: A stream or queue to run on, in place of the array library's current one.
        config: A `Config` whose fields the kernel must have. The builder chooses those that it leaves out.
        precision: "ieee" keeps every bit of the operands. "tf32" or "tf32x3" allows matrix units for f32. "int8"
            allows a plain operand that meets a quantised one to be rounded to 8 bits.
        batch_invariant: Whether a row of the result must have the same bits whatever M is, and wherever it stands.

    Returns:
        `out`, or a new array of the same kind as the inputs, on their device.

    Example:
        >>> a, b = np.float32([[1, 2], [3, 4]]), np.float32([[1, 0], [1, -1]])
        >>> ag.gemm(a, b)
        array([[ 3., -2.],
               [ 7., -4.]], dtype=float32)
        >>> ag.gemm(a, b, bias=np.float32([0, 3]), epilogue="relu")
        array([[3., 1.],
               [7., 0.]], dtype=float32)
    """
    if c is not None or beta is not None:
        beta = _nonzero_beta(c, beta)
    if isinstance(b, Halves):
        (b, second), (bias, second_bias) = halves(b), halves(bias)
        own = a, b, alpha, beta, c, bias, second, second_bias
        fusion, settings = (epilogue, epilogue_inputs, out, out_dtype), (backend, device, config, precision)
        paired = gemm_operation(flag("batch_invariant", batch_invariant), PairedGemm)
        return parsed(paired, own, partial(_result_shape, a, b), fusion, settings, stream)
    operation = GEMM if batch_invariant is False else gemm_operation(flag("batch_invariant", batch_invariant))
    if epilogue is None and epilogue_inputs is None and type(out) is not tuple:  # the commonest call, kept quick
        fields = (operation, None, (), (out_dtype,), backend, device, config, precision)
        return fields, (a, b, alpha, beta, c, bias, out), stream
    fusion, settings = (epilogue, epilogue_inputs, out, out_dtype), (backend, device, config, precision)
    return parsed(operation, (a, b, alpha, beta, c, bias), partial(_result_shape, a, b), fusion, settings, stream)


def _result_shape(a: object, b: object) -> tuple[int, ...]:
    return Product.of(shape_of(a), shape_of(b)).shape


def _nonzero_beta(c: object, beta: Any) -> Any:
    """The factor of `c`, or None if it is zero, so that `c` is not read."""
    if beta is None:
        return 1
    if not np.isscalar(beta) and not isinstance(beta, np.generic):
        return beta  # to be refused with the other arguments
    if beta != 0 and c is None:
        raise ArgumentError(f"beta is {beta!r}, but there is no c to scale; to add to what out holds, pass c=out")
    return None if beta == 0 else beta


class Gemm(FusedOperation):
    """The operation behind `gemm`."""

    names: ClassVar[tuple[str, ...]] = ("a", "b", "alpha", "beta", "c", "bias")
    quantized_operands: ClassVar[tuple[int, ...]] = (0, 1)
    rows_may_vary = same_when_bare = True

    def __init__(self, batch_invariant: bool) -> None:
        self.batch_invariant = batch_invariant

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        a, b, alpha, beta, c, bias, *_ = described
        if isinstance(a, ScalarArgument) or isinstance(b, ScalarArgument):
            name = "a" if isinstance(a, ScalarArgument) else "b"
            raise ShapeError(
                f"{name} is a number, but an operand needs at least one axis; to scale by a number, use alpha"
            )
        if not isinstance(alpha, ScalarArgument) or isinstance(beta, ArrayArgument):
            name = "beta" if isinstance(alpha, ScalarArgument) else "alpha"
            raise ArgumentTypeError(f"{name} must be a number; to scale by an array, pass that in epilogue_inputs")
        fusion, outs = fusion_of(request, described, bias)
        fusion = replace(fusion, alpha=alpha, beta=beta, c=c)
        operands = self.as_multiplied(operand("a", a), operand("b", b))
        if second := seconds_of(self, described)[0]:
            second = self.as_multiplied(operand("a", a), second)[1]
        return Posed(*gemm_problem(*operands, fusion, outs, request.precision, aliased, self.batch_invariant, second))

    def as_multiplied(self, a: ArrayArgument, b: ArrayArgument) -> tuple[ArrayArgument, ArrayArgument]:
        """The operands as the kernel multiplies them. The operations in `linear` transpose one here."""
        return a, b

    def rebind(self, request: Request, planned: Objects, *args: Any, **keywords: Any) -> Objects:
        if len(args) == OPERANDS and len(keywords) == 1 and request.trace is None:
            out = keywords.get("out")
            if out is not None and type(out) is not tuple:  # the commonest call
                return (*args, *planned[OPERANDS:-1], out)
        objects = list(super().rebind(request, planned, *args, **keywords))
        if (beta := keywords.get("beta")) is not None:
            objects[self.names.index("beta")] = _nonzero_beta(keywords.get("c"), beta)
        return tuple(objects)

    def keywords(self, request: Request, objects: Objects) -> dict[str, Any]:
        keywords = super().keywords(request, objects)
        if self.batch_invariant:
            keywords["batch_invariant"] = True
        return keywords | {"beta": 0} if keywords["beta"] is None else keywords


class PairedGemm(Paired, Gemm):
    """The operation behind `gemm` when `b` is a Pair."""

    names = (*Gemm.names, *SECONDS)
    quantized_operands = (*Gemm.quantized_operands, len(Gemm.names))


@cache
def gemm_operation(batch_invariant: bool, kind: type[Gemm] = Gemm) -> Gemm:
    """The one instance of an operation with these options. Requests compare them by identity, which is quick."""
    return kind(batch_invariant)


GEMM = gemm_operation(False)
