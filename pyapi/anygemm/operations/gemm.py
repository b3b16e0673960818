"""`gemm`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.planning.dispatch import dispatch
from anygemm.planning.request import OPERANDS, Described, Operation, Parsed, Request, named_arguments, operand
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.model.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.operations.gemm import Product, gemm_problem
from anygemm_builder.problem.problem import Problem

from .fused import Epilogue, fusion_of, per_output, rebound, shape_of, traced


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
) -> Any:
    """Computes `epilogue(alpha * a @ b + beta * c + bias)`, with the shape rules of `numpy.matmul`.

    Args:
        a, b: Arrays of any supported library and type, with any strides.
        c, bias: Arrays that broadcast against the result.
        alpha, beta: Numbers. `beta` defaults to 1 if `c` is given; if it is 0, `c` is not read.
        epilogue: The name of an activation, or a function of the accumulator; see `anygemm.epilogue`.
        epilogue_inputs: The function's other arguments, by name: numbers, or arrays that broadcast.
        out, out_dtype: Where the result goes, or its type. Tuples, if the epilogue returns one.
        backend, device: Where to compute on host arrays. Device arrays decide for themselves.
        stream: A stream or queue, in place of the array library's current one.
        config: The fields of the kernel's `Config` that the builder may not choose.
        precision: "tf32" or "tf32x3" allows matrix units for f32.

    Returns:
        `out`, or a new array of the same kind as the inputs, on their device.
    """
    return dispatch(
        *parse(
            a,
            b,
            c,
            alpha,
            beta,
            bias,
            epilogue,
            epilogue_inputs,
            out,
            out_dtype,
            backend,
            device,
            stream,
            config,
            precision,
        )
    )


def parse(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    epilogue: Epilogue,
    epilogue_inputs: Mapping[str, Any] | None,
    out: Any,
    out_dtype: Any,
    backend: str,
    device: DeviceLike,
    stream: object,
    config: Config | None,
    precision: str,
) -> Parsed:
    if c is not None or beta is not None:
        beta = _nonzero_beta(c, beta)
    if epilogue is None and epilogue_inputs is None and type(out) is not tuple:
        return (
            (GEMM, None, (), (out_dtype,), backend, device, config, precision),
            (a, b, alpha, beta, c, bias, out),
            stream,
        )
    trace = traced(epilogue, epilogue_inputs, lambda: Product.of(shape_of(a), shape_of(b)).shape)
    inputs = epilogue_inputs or {}
    request = (
        GEMM,
        trace,
        tuple(inputs),
        per_output("out_dtype", out_dtype, trace),
        backend,
        device,
        config,
        precision,
    )
    return request, (a, b, alpha, beta, c, bias, *inputs.values(), *per_output("out", out, trace)), stream


def _nonzero_beta(c: object, beta: Any) -> Any:
    if beta is None:
        return 1
    if not np.isscalar(beta) and not isinstance(beta, np.generic):
        return beta  # to be refused with the other arguments
    if beta != 0 and c is None:
        raise ArgumentError(f"beta is {beta!r}, but there is no c to scale; to add to what out holds, pass c=out")
    return None if beta == 0 else beta


class Gemm(Operation):
    names = ("a", "b", "alpha", "beta", "c", "bias")

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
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
        return gemm_problem(operand("a", a), operand("b", b), fusion, outs, request.precision, aliased)

    def rebind(self, request: Request, planned: tuple[object, ...], *args: Any, **keywords: Any) -> tuple[object, ...]:
        if len(args) == OPERANDS and len(keywords) == 1 and request.trace is None:
            out = keywords.get("out")
            if out is not None and type(out) is not tuple:  # the commonest call
                return (*args, *planned[OPERANDS:-1], out)
        c, beta = keywords.get("c"), keywords.get("beta")
        fixed = named_arguments(self.names, planned, args, keywords)
        fixed[3] = planned[3] if beta is None else _nonzero_beta(c, beta)
        return (*fixed, *rebound(request, planned, **keywords))


GEMM = Gemm()
