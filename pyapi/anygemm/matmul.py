"""`gemm`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygemm_builder.config import Config
from anygemm_builder.dtypes import as_dtype
from anygemm_builder.errors import ArgumentError, ArgumentTypeError, EpilogueError, ShapeError
from anygemm_builder.fusion import Fusion
from anygemm_builder.matmul import Product, gemm_problem
from anygemm_builder.problem import Problem
from anygemm_builder.tensors import ArrayArgument, ScalarArgument, TensorSpec
from anygemm_builder.tracing import IDENTITY

from .dispatch import dispatch
from .fused import Epilogue, per_output, shape_of, traced
from .placement import DeviceLike
from .request import Described, Operation, Parsed, Request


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
        *_parse(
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


def _parse(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    stream: object = None,
    config: Config | None = None,
    precision: str = "ieee",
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
    operands = 2
    parse = staticmethod(_parse)

    def problem(
        self, request: Request, described: Sequence[Described], aliased: bool
    ) -> tuple[Problem, Sequence[TensorSpec]]:
        a, b, alpha, beta, c, bias, *rest = described
        if not isinstance(a, ArrayArgument) or not isinstance(b, ArrayArgument):
            name, given = ("b", b) if isinstance(a, ArrayArgument) else ("a", a)
            if given is None:
                raise ArgumentTypeError(f"{name} is None, not an array")
            raise ShapeError(
                f"{name} is a number, but an operand needs at least one axis; to scale by a number, use alpha"
            )
        if not isinstance(alpha, ScalarArgument) or isinstance(beta, ArrayArgument):
            name = "beta" if isinstance(alpha, ScalarArgument) else "alpha"
            raise ArgumentTypeError(f"{name} must be a number; to scale by an array, pass that in epilogue_inputs")
        inputs = {}
        for name, given in zip(request.input_names, rest, strict=False):
            if given is None:
                raise EpilogueError(f"epilogue input {name!r} is None; it must be an array or a number")
            inputs[name] = given
        out_dtypes = [None if dtype is None else as_dtype(dtype, "out_dtype") for dtype in request.out_dtypes]
        first_out = len(described) - len(out_dtypes)
        outs = [out if isinstance(out, ArrayArgument) else p for p, out in enumerate(described) if p >= first_out]
        fusion = Fusion(alpha, beta, c, bias, request.trace or IDENTITY, inputs, out_dtypes)
        return gemm_problem(a, b, fusion, outs, request.precision, aliased)

    def rebind(
        self,
        request: Request,
        planned: tuple[object, ...],
        *operands: Any,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        epilogue_inputs: Mapping[str, Any] | None = None,
        out: Any = None,
        **fixed_by_plan: Any,
    ) -> tuple[object, ...]:
        if fixed_by_plan:
            raise ArgumentTypeError(f"a plan's call takes only arrays, numbers and stream, not {min(fixed_by_plan)}")
        named = tuple(each for each in (a, b) if each is not None)
        if len(operands) + len(named) != 2:
            raise ArgumentTypeError("a plan is called with a and b, and then keywords")
        a, b = operands + named
        if not isinstance(epilogue_inputs, Mapping | None):
            raise ArgumentTypeError("epilogue_inputs must be a dict")
        alpha = planned[2] if alpha is None else alpha
        beta = planned[3] if beta is None else _nonzero_beta(c, beta)
        fixed = (a, b, alpha, beta, planned[4] if c is None else c, planned[5] if bias is None else bias)
        if request.trace is None and epilogue_inputs is None and type(out) is not tuple:
            return (*fixed, out)
        inputs = dict(zip(request.input_names, planned[6:], strict=False)) | dict(epilogue_inputs or {})
        if len(inputs) != len(request.input_names):
            raise EpilogueError(
                f"the plan's epilogue has the inputs {request.input_names}, but the call gives {tuple(inputs)}"
            )
        return (*fixed, *inputs.values(), *per_output("out", out, request.trace))


GEMM = Gemm()
