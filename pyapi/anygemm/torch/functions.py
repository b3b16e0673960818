"""`gemm`, `grouped_gemm` and `conv` on tensors, with gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm import ArgumentTypeError, Packed, Pair, Quantized
from anygemm.autodiff import signatures
from anygemm.autodiff.calls import is_number
from anygemm.operations.convolution import Padding, Steps
from anygemm.operations.fused import Epilogue, traced
from anygemm_builder.operations.gemm import Product

from . import autocast, quantized
from .checks import check_tensors, refuse_func_grad
from .constants import is_quantized, unpacked
from .custom_op import LIBRARY
from .kinds import PLAIN, kind_of
from .repeats import Repeat
from .running import Running
from .tapes import Turns


def gemm(
    a: Tensor,
    b: Tensor | Packed | Quantized | Pair,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    epilogue: Epilogue = None,
    epilogue_inputs: Mapping[str, Any] | None = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `epilogue(alpha * a @ b + beta * c + bias)`, with a gradient for every tensor.

    Args:
        a, c, bias, epilogue, epilogue_inputs, out_dtype, precision, batch_invariant: As for `anygemm.gemm`.
        b: A tensor or a `Pair`. A `Packed` or a `Quantized` one has no gradient, but passes one to `a`.
        alpha, beta: Real numbers.

    Example:
        >>> x, w = torch.ones(2, 2), torch.tensor([[1.0, 0.0], [1.0, -1.0]], requires_grad=True)
        >>> y = ag.torch.gemm(x, w)
        >>> y.tolist(), y.requires_grad
        ([[2.0, -1.0], [2.0, -1.0]], True)
    """
    settings = alpha, beta, out_dtype, precision, batch_invariant, False
    return product(a, b, bias, c, epilogue, epilogue_inputs, settings)


def product(a: Any, b: Any, bias: Any, c: Any, epilogue: Any, inputs: Any, settings: tuple[Any, ...]) -> Any:
    """The body of `gemm` and of `linear`.

    `settings` is (alpha, beta, out_dtype, precision, batch_invariant, by_rows). With `by_rows`, `b` is (N, K).
    """
    if (repeat := Repeat.of_arguments(settings, (a, b, bias, c), epilogue, inputs)) and repeat.tape:
        return repeat.returned()
    if is_quantized(b):
        return _quantized_product(a, b, bias, c, epilogue, inputs, settings)
    b = unpacked(b)
    alpha, beta, out_dtype, precision, batch_invariant, by_rows = settings
    alpha = 1 if isinstance(alpha, float) and alpha == 1 else alpha
    given = signatures.gemm_arguments(a, b, c, alpha, beta, bias, inputs)
    running = Running("gemm", given, epilogue)
    left, right = given.values[0].shape, given.values[1].shape
    weights = (1, 2) if isinstance(b, Pair) else (1,)  # their positions among the values
    turned = weights if by_rows and len(right) == 2 else ()
    if by_rows:
        signatures.check_layer(a, b)
    elif not (left and right) or left[-1] != right[0 if len(right) == 1 else -2]:
        Product.of(tuple(left), tuple(right))  # raises the error that explains the mismatch
    added = () if running.names_axes else signatures.with_matrices(given)
    options = signatures.settings(precision, batch_invariant=batch_invariant)
    results = running.results(options, out_dtype, repeat, Turns(dict.fromkeys(turned, (1, 0))))
    return running.returned([each.squeeze(added) for each in results] if added else results)


def _quantized_product(a: Any, b: Any, bias: Any, c: Any, epilogue: Any, inputs: Any, settings: tuple[Any, ...]) -> Any:
    """`product` with a quantised `b`.

    It is one kernel, unless PyTorch traces it or needs a gradient. Then all that follows the sums is a second pass.
    """
    alpha, beta, out_dtype, precision, batch_invariant, by_rows = settings
    given = signatures.gemm_arguments(a, b, c, alpha, beta, bias, inputs)
    addends = [each for each in given.values[2:] if isinstance(each, Tensor) and each.is_floating_point()]
    check_tensors({"a": a})
    a = autocast.narrowed(a, a.new_empty(0))[0]
    if kind_of(a, *addends) == PLAIN:
        fusion = {"bias": bias, "epilogue": epilogue, "epilogue_inputs": inputs, "out_dtype": out_dtype}
        b = b.T if by_rows else b
        return ag.gemm(
            a, b, c=c, alpha=alpha, beta=beta, **fusion, precision=precision, batch_invariant=batch_invariant
        )

    if not callable(epilogue):
        traced(epilogue, inputs, lambda: "that of the product", isinstance(b, Pair))  # so that a mistake shows first
    if len(b.shape) != 2:
        raise ArgumentTypeError("b is a quantised stack, but only a quantised matrix can be traced or differentiated")
    if not by_rows:
        Product.of(tuple(a.shape), tuple(b.shape))  # raises if they do not fit together
    weights = [b.first, b.second] if isinstance(b, Pair) else [b]
    biases = [bias.first, bias.second] if isinstance(bias, Pair) else [bias, bias]
    sums = []
    for weight, own in zip(weights, biases, strict=False):
        if not isinstance(weight, Quantized):
            raise ArgumentTypeError("the halves of a Pair must be quantised alike, but only one is quantised")
        fused = own if alpha == 1 and isinstance(own, Tensor) else None
        refuse_func_grad({"input" if by_rows else "a": a, "bias": fused})
        total = quantized.linear(a, weight if by_rows else weight.T, fused, None, precision, batch_invariant, True)
        total = total if alpha == 1 else alpha * total
        sums.append(total if own is fused else total + own)
    # A product with no terms adds nothing to its bias, so it applies just c and the epilogue, with their gradients.
    shapes = (*a.shape[:-1], 0), (0, sums[0].shape[-1])
    left, right = (a.new_empty(shape, dtype=quantized.result_type(a)) for shape in shapes)
    empty, total = (Pair(right, right), Pair(*sums)) if isinstance(b, Pair) else (right, sums[0])
    return product(left, empty, total, c, epilogue, inputs, (1, beta, out_dtype, "ieee", False, False))


def grouped_gemm(
    a: Tensor,
    b: Tensor | Packed | Pair,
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
        a, b, offsets: A (T, K) tensor, a (G, K, N) tensor or Pair, and the row where each group ends.
        out: What `scatter` and `accumulate` write to, in place. Its earlier contents get a gradient too.
        deterministic: Whether the additions of both passes must give the same bits on every run.
        gather, scatter, accumulate, bias, epilogue, epilogue_inputs, out_dtype, precision, batch_invariant: As for
            `anygemm.grouped_gemm`.

    Example:
        >>> tokens, experts = torch.ones(3, 2), torch.stack([torch.eye(2), 5 * torch.eye(2)])
        >>> ag.torch.grouped_gemm(tokens, experts, offsets=torch.tensor([2, 3]).int()).tolist()
        [[1.0, 1.0], [1.0, 1.0], [5.0, 5.0]]
    """
    scatter = tuple([_indices(each) for each in scatter]) if isinstance(scatter, tuple) else _indices(scatter)
    indices = {"offsets": _indices(offsets), "gather": _indices(gather), "scatter": scatter}
    own = {"a": a, "b": unpacked(b), **indices, "bias": bias}
    given = signatures.grouped_arguments(own, epilogue_inputs, out, accumulate)
    flags = {"accumulate": accumulate, "deterministic": deterministic, "batch_invariant": batch_invariant}
    running = Running("grouped_gemm", given, epilogue)
    results = running.results(signatures.settings(precision, **flags), out_dtype, None)
    if given.outs:
        pairs = zip(given.values[-given.outs :], results, strict=True)
        results = [each if each is result else each.copy_(result) for each, result in pairs]
    return running.returned(results)


def _indices(given: Any) -> Any:
    """Copies a list or a NumPy array of indices to a tensor on the host, where they can be checked."""
    if given is None or isinstance(given, Tensor):
        return given
    if not hasattr(given, "__len__"):
        raise ArgumentTypeError(f"offsets, gather and scatter must be tensors or lists of integers, not {given!r}")
    return torch.tensor(given, device="cpu", dtype=None if len(given) else torch.int64)


def conv(
    x: Tensor,
    w: Tensor | Packed,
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
    """Computes `epilogue(correlate(x, w) + bias)`, with a gradient for every tensor.

    Args:
        x, w: As for `anygemm.conv`. As in PyTorch, `x` may be one image without an axis of images.
        channel_axis: 1 for PyTorch's order, in which x is (N, C, *space) and w is (K, C / groups, *taps).
        stride, padding, dilation, groups, bias, epilogue, epilogue_inputs, out_dtype, precision: As for `anygemm.conv`.

    Example:
        >>> images, filters = torch.ones(1, 8, 8, 3), torch.ones(16, 3, 3, 3)  # with the channels last
        >>> ag.torch.conv(images, filters, stride=2, padding=1, bias=torch.zeros(16), epilogue="relu").shape
        torch.Size([1, 4, 4, 16])
    """
    settings = "conv", stride, padding, dilation, groups, channel_axis, out_dtype, precision
    if (repeat := Repeat.of_arguments(settings, (x, w, bias), epilogue, epilogue_inputs)) and repeat.tape:
        return repeat.returned()
    w = unpacked(w)
    options = signatures.conv_settings(stride, padding, dilation, groups, channel_axis) | signatures.settings(precision)
    given = signatures.conv_arguments(x, w, bias, epilogue_inputs)
    running, values = Running("conv", given, epilogue), given.values
    is_one_image, rank = x.ndim == w.ndim - 1, w.ndim
    if is_one_image:
        values[0] = values[0][None]

    # The operator's results are row-major, so tensors that have their channels last in memory are shown as such.
    is_moved = channel_axis == 1 and not running.names_axes and values[0].ndim == rank > 3
    is_moved = is_moved and any(_has_channels_last(each) for each in values[:2])
    turned = []
    if is_moved:
        options["channel_axis"] = -1
        for at, each in enumerate(values):
            if not (is_number(each) or each.ndim > rank or (at == 2 and bias is not None and each.ndim == 1)):
                values[at] = each if each.ndim == rank else each[(None,) * (rank - each.ndim)]
                turned.append(at)
    back = (0, rank - 1, *range(1, rank - 1)) if is_moved else None
    results = running.results(options, out_dtype, repeat, Turns({at: (0, *range(2, rank), 1) for at in turned}, back))
    return running.returned([each[0] for each in results] if is_one_image else results)


def _has_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1) and bool(x.shape[1] > 1) and bool(x.stride(-1) > 1)


def _released_operator(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    epilogue: Any,
    precision: str,
) -> Tensor:
    """Graphs that were exported with release 4b60035 name this operator."""
    return gemm(a, b, c=c, alpha=alpha, beta=beta, bias=bias, epilogue=epilogue, precision=precision)


LIBRARY.define(
    "gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, float alpha, float beta, str? epilogue, str precision) -> Tensor"
)
LIBRARY.impl("gemm", _released_operator, "CompositeImplicitAutograd")
