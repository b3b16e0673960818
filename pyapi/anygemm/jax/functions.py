"""The public functions, which take JAX arrays and anything that `jax.numpy.asarray` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from anygemm import ArgumentTypeError, Neighbours, Pair, Quantized
from anygemm.autodiff import signatures
from anygemm.autodiff.calls import Arguments, Call, call_of, is_number
from anygemm.operations.convolution import Padding, Steps
from anygemm.operations.fused import Epilogue
from anygemm.operations.nearest import METRIC_NAMES, read_k
from anygemm.operations.pairs import MISPLACED
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.operations.gemm import Product

from .primitives import JAX


def _array(name: str, given: Any) -> Any:
    if isinstance(given, Quantized):
        raise ArgumentTypeError(
            f"{name} is quantised, which anygemm.jax does not take; pass its dequantize(), or use a plain operation "
            "outside jit"
        )
    if isinstance(given, Pair):
        raise ArgumentTypeError(f"{name} {MISPLACED}")
    is_empty_list = isinstance(given, list) and not given  # of indices, which JAX would make floats
    try:
        return jnp.asarray(given, int if is_empty_list else None)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is a {type(given).__name__}, which JAX does not take as an array") from error


def _described(
    operation: str, given: Arguments, options: Mapping[str, Any], epilogue: Epilogue, out_dtype: Any
) -> Call:
    """Describes a call, and converts its values to JAX arrays in place, except for numbers after the operands.

    A 64-bit result type is narrowed, as anywhere in JAX.
    """
    names = [*given.names, *(f"epilogue input {name!r}" for name in given.inputs), *["out"] * given.outs]
    for at, (name, each) in enumerate(zip(names, given.values, strict=True)):
        given.values[at] = each if at > 1 and is_number(each) else _array(name, each)
    call = call_of(operation, given, options, epilogue, out_dtype)
    dtypes = tuple(each and as_dtype(jax.dtypes.canonicalize_dtype(each.numpy)) for each in call.out_dtypes)
    return call._replace(out_dtypes=dtypes)


def _returned(call: Call, results: Sequence[Any]) -> Any:
    return tuple(results) if call.trace.returns_tuple else results[0]


def gemm(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float | None = None,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `epilogue(alpha * a @ b + beta * c + bias)`, with a gradient for every floating-point array.

    Args:
        a, b, c, bias, epilogue, epilogue_inputs, out_dtype, precision, batch_invariant: As for `anygemm.gemm`.
        alpha, beta: Real numbers that are not traced. Pass a traced factor in `epilogue_inputs`.

    Example:
        >>> x, w = jnp.ones((2, 2)), jnp.array([[1.0, 0.0], [1.0, -1.0]])
        >>> jax.jit(ag.jax.gemm)(x, w).tolist()
        [[2.0, -1.0], [2.0, -1.0]]
    """
    given = signatures.gemm_arguments(a, b, c, alpha, beta, bias, epilogue_inputs)
    call = _described(
        "gemm", given, signatures.settings(precision, batch_invariant=batch_invariant), epilogue, out_dtype
    )
    Product.of(given.values[0].shape, given.values[1].shape)  # so that an error shows the shapes as they were given
    added = () if call.trace.uses("axis", "reduce") else signatures.with_matrices(given)
    return _returned(call, [each.squeeze(added) for each in JAX.run(call, given.values)])


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    gather: Any = None,
    scatter: Any = None,
    accumulate: bool = False,
    deterministic: bool = False,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `out[scatter] = epilogue(a[gather] @ b + bias)` for a stack of groups, with gradients.

    Args:
        a, b, offsets: A (T, K) array, a (G, K, N) array or Pair, and the row where each group ends.
        out: What `scatter` and `accumulate` start from. The result is a new array, for which XLA may reuse this one.
        gather, scatter, accumulate, deterministic, bias, epilogue, epilogue_inputs, out_dtype, precision,
            batch_invariant: As for `anygemm.grouped_gemm`. An index that is out of range skips its row.

    Example:
        >>> tokens, experts = jnp.ones((3, 2)), jnp.stack([jnp.eye(2), 5 * jnp.eye(2)])
        >>> ag.jax.grouped_gemm(tokens, experts, offsets=jnp.array([2, 3])).tolist()
        [[1.0, 1.0], [1.0, 1.0], [5.0, 5.0]]
    """
    own = {"a": a, "b": b, "offsets": offsets, "gather": gather, "scatter": scatter, "bias": bias}
    given = signatures.grouped_arguments(own, epilogue_inputs, out, accumulate)
    flags = {"accumulate": accumulate, "deterministic": deterministic, "batch_invariant": batch_invariant}
    call = _described("grouped_gemm", given, signatures.settings(precision, **flags), epilogue, out_dtype)
    return _returned(call, JAX.run(call, given.values))


def conv(
    x: Any,
    w: Any,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    channel_axis: int = -1,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out_dtype: Any = None,
    precision: str = "ieee",
) -> Any:
    """Computes `epilogue(correlate(x, w) + bias)`, with a gradient for every floating-point array.

    Args:
        x, w: (N, *space, C) and (K, *taps, C / groups). For weights of (*taps, C, K), pass `jnp.moveaxis(w, -1, 0)`.
            `x` may be one image without an axis of images, as under `vmap`.
        stride, padding, dilation, groups, channel_axis, bias, epilogue, epilogue_inputs, out_dtype, precision: As for
            `anygemm.conv`.

    Example:
        >>> images, filters = jnp.ones((1, 8, 8, 3)), jnp.ones((16, 3, 3, 3))
        >>> ag.jax.conv(images, filters, stride=2, padding=1, bias=jnp.zeros(16), epilogue="relu").shape
        (1, 4, 4, 16)
    """
    options = signatures.conv_settings(stride, padding, dilation, groups, channel_axis) | signatures.settings(precision)
    given = signatures.conv_arguments(x, w, bias, epilogue_inputs)
    call = _described("conv", given, options, epilogue, out_dtype)
    images, filters, *others = given.values
    if images.ndim == filters.ndim - 1:
        return _returned(call, [each[0] for each in JAX.run(call, [images[None], filters, *others])])
    return _returned(call, JAX.run(call, given.values))


def nearest(x: Any, y: Any, *, k: int | None = None, metric: str = "euclidean", precision: str = "ieee") -> Neighbours:
    """For each row of `x`, finds the nearest row of `y`, or the `k` nearest. It has no gradient.

    Args:
        x, y, k, metric, precision: As for `anygemm.nearest`.

    Example:
        >>> points, centres = jnp.array([[0.0, 0.0], [9.0, 9.0]]), jnp.array([[9.0, 8.0], [3.0, 4.0]])
        >>> jax.jit(ag.jax.nearest)(points, centres).indices.tolist()
        [1, 0]
    """
    options = {"k": k if k is None else read_k(k), "metric": METRIC_NAMES.read(metric)} | signatures.settings(precision)
    call = Call("nearest", ("x", "y"), tuple(options.items()), out_dtypes=(None, None))
    return Neighbours(*JAX.run(call, [_array("x", x), _array("y", y)]))
