"""`gemm` by blocks. Partial products are summed in the accumulator's type, and the epilogue runs once, on the sum."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

import anygemm as ag
from anygemm.arrays.placement import DeviceLike
from anygemm.operations.fused import Epilogue, traced
from anygemm_builder.epilogue.expression import Expr
from anygemm_builder.epilogue.tracing import IDENTITY, Step, Trace, replay
from anygemm_builder.model.dtypes import DType
from anygemm_builder.operations.gemm import Product

from .chunks import ANY_DEVICE, chunked, spec_of, starts

_K = -1
"""Dask's label for the axis that is summed over. The label of an axis of the result is its number."""


@dataclass(frozen=True)
class _Blocks:
    """The tasks that workers run. They carry the epilogue as a trace, which pickles even if its function does not."""

    product: Product
    alpha: complex
    beta: complex
    trace: Trace
    accumulator: DType
    out_dtypes: tuple[DType, ...]
    placement: dict[str, Any]

    def partial(self, a: Any, b: Any) -> Any:
        """Multiplies one chunk of K. The result has a first axis of length 1, which stands for that chunk."""
        return ag.gemm(a, b, out_dtype=self.accumulator, **self.placement)[None]

    def finish(self, total: Any, a: list[Any], b: list[Any], c: Any, bias: Any, *rest: Any) -> Any:
        """Computes a block of the result. If K is in chunks, `total` is their sum, and `a` and `b` have a K of 0.

        `a` and `b` are lists of one chunk. `rest` is where the block starts on each axis, then the epilogue's inputs.
        """
        rank = len(self.product.shape)
        counted = sorted({axis for step in self.trace.steps for axis in self._counted_axes(step)})
        named: dict[str, Any] = {f"start{axis}": int(rest[axis][0]) for axis in counted}
        named |= {f"input{position}": each for position, each in enumerate(rest[rank:])}
        linear: dict[str, Any] = {"alpha": self.alpha, "c": c, "beta": self.beta}
        if total is not None:
            # The sum takes the place of c, so the caller's c is added in the epilogue. An alpha of 0 is multiplied
            # in here, because a beta of 0 would skip the sum and lose its NaNs.
            linear = {"c": total, "beta": self.alpha} if self.alpha else {"c": total * self.alpha}
            if self.beta and self.trace.uses("acc"):
                named |= {"c": c, "beta": self.beta}

        def epilogue(acc: Any, c: Any = None, beta: Any = 0, **given: Any) -> Any:
            acc = acc if c is None else acc + beta * c
            inputs = [each for name, each in given.items() if name.startswith("input")]
            return replay(self.trace, acc, inputs, lambda step: self._coordinate(step, given))

        out_dtype = self.out_dtypes if self.trace.returns_tuple else self.out_dtypes[0]
        fusion = {"bias": bias, "epilogue": epilogue, "epilogue_inputs": named, "out_dtype": out_dtype}
        return ag.gemm(a[0], b[0], **linear, **fusion, **self.placement)

    def _counted_axes(self, step: Step) -> Sequence[int]:
        """The axes of the result over which a step counts. Only the steps that are indices have any."""
        batch, rows, cols = _labels(self.product)
        if step.op == "axis":
            return [step.detail % len(self.product.shape)]
        return {"batch": batch, "row": rows, "col": cols}.get(step.op, [])

    def _coordinate(self, step: Step, given: Mapping[str, Any]) -> Expr:
        """An index that counts over the whole result, from those that count over the block."""
        index = None
        for axis in self._counted_axes(step):
            along = Expr("axis", detail=axis) + given[f"start{axis}"]
            index = along if index is None else index * self.product.shape[axis] + along
        return Expr(step.op) if index is None else index


def _labels(product: Product) -> tuple[list[int], list[int], list[int]]:
    """The result's batch axes, its axis of rows and its axis of columns. A vector operand leaves a list empty."""
    axes = list(range(len(product.shape)))
    batch = len(product.batch)
    return axes[:batch], axes[batch : batch + product.has_rows], axes[batch + product.has_rows :]


def _lined_up(array: Any, labels: Sequence[int], chunks: Mapping[int, tuple[int, ...]]) -> tuple[Any, Sequence[int]]:
    """Chunks an array as the result is, apart from its broadcast axes. Also returns the labels that it has."""
    labels = labels[len(labels) - array.ndim :]  # axes are matched from the right
    wanted = [(1,) if extent == 1 else chunks[label] for label, extent in zip(labels, array.shape, strict=True)]
    return array.rechunk(tuple(wanted)), labels


def _without_k(array: Any, labels: Sequence[int]) -> Any:
    """An operand with one chunk along K, which is empty."""
    before = (slice(None),) * labels.index(_K)
    return array.blocks[(*before, slice(1))][(*before, slice(0))]


def _sum(parts: Any, axis: object, keepdims: bool, **_: object) -> Any:
    """Adds partial products with their own library. Dask's sum would join them with NumPy first."""
    total = reduce(operator.add, parts) if isinstance(parts, list) else parts
    return total if keepdims else total[0, ...]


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
    out_dtype: Any = None,
    backend: str = "auto",
    device: DeviceLike = None,
    config: ag.Config | None = None,
    precision: str = "ieee",
    batch_invariant: bool = False,
) -> Any:
    """Computes `anygemm.gemm` lazily, on Dask arrays.

    Args:
        a, b: Dask arrays, or anything that Dask can make one of. Neither may be a `Pair` or `Quantized`.
        c, alpha, beta, bias, epilogue_inputs, out_dtype: As for `anygemm.gemm`.
        epilogue: As for `anygemm.gemm`, but with no reductions. `ep.row` and `ep.col` count over the whole result.
        backend, device, config, precision, batch_invariant: As for `anygemm.gemm`. They apply on each worker.

    Returns:
        A Dask array, chunked as `a` is, and as `b` is on the axes that `a` lacks. Its chunks are of the operands' kind.

    Example:
        >>> a = da.ones((4, 2), dtype=np.float32, chunks=2)
        >>> product = ag.dask.gemm(a, np.float32([[1, 0], [1, -1]]))
        >>> product.chunks  # nothing runs until product.compute()
        ((2, 2), (2,))
    """
    a, b = chunked("a", a), chunked("b", b)
    product = Product.of(a.shape, b.shape)
    trace = traced(epilogue, epilogue_inputs, lambda: product.shape) or IDENTITY
    if trace.uses("reduce"):
        raise ag.EpilogueError("anygemm.dask.gemm does not take reductions; reduce the Dask array that it returns")
    given = [("c", c), ("bias", bias), *(epilogue_inputs or {}).items()]
    extras = [each if each is None or np.isscalar(each) else chunked(name, each) for name, each in given]
    specs = [spec_of(name, x) if isinstance(x, da.Array) else x for (name, _), x in zip(given, extras, strict=True)]
    c_spec, bias_spec, *input_specs = specs
    keywords = {"c": c_spec, "alpha": alpha, "beta": beta, "bias": bias_spec, "out_dtype": out_dtype}
    keywords |= {"epilogue": epilogue, "precision": precision, "batch_invariant": batch_invariant}
    keywords["epilogue_inputs"] = dict(zip(epilogue_inputs or {}, input_specs, strict=True)) or None
    problem = ag.Plan(ag.gemm, (spec_of("a", a), spec_of("b", b)), keywords, ANY_DEVICE).problem

    batch, rows, cols = _labels(product)
    result, a_labels, b_labels = [*batch, *rows, *cols], [*batch, *rows, _K], [*batch, _K, *cols]
    chunks = dict.fromkeys([*result, _K], (1,))
    for array, labels in ((b, b_labels), (a, a_labels)):
        chunks |= {label: own for label, own in zip(labels[::-1], array.chunks[::-1], strict=False) if own != (1,)}
    (a, a_axes), (b, b_axes) = _lined_up(a, a_labels, chunks), _lined_up(b, b_labels, chunks)
    like = b._meta if isinstance(a._meta, np.ndarray) else a._meta
    like = np.empty(0) if isinstance(like, np.ndarray) else like  # a subclass of NumPy's is not handed on

    beta = int(c is not None) if beta is None else beta
    placement = {"backend": backend, "device": device, "config": config, "precision": precision}
    placement["batch_invariant"] = batch_invariant
    out_dtypes = tuple(each.dtype for each in problem.outputs)
    blocks = _Blocks(product, alpha, beta, trace, problem.accumulator, out_dtypes, placement)

    total: tuple[Any, Sequence[int] | None] = None, None
    if len(chunks[_K]) > 1:
        wide = problem.accumulator.numpy
        meta = meta_from_array(like, len(result) + 1, wide)
        sizes = chunks | {_K: (1,) * len(chunks[_K])}
        parts = da.blockwise(
            blocks.partial, [_K, *result], a, a_axes, b, b_axes, align_arrays=False, adjust_chunks=sizes, meta=meta
        )
        total = da.reduction(parts, _sum, _sum, axis=0, dtype=wide, concatenate=False, name="sum", meta=meta), result
        a, b = _without_k(a, a_axes), _without_k(b, b_axes)

    indexed = [_lined_up(each, result, chunks) if isinstance(each, da.Array) else (each, None) for each in extras]
    origin = [(starts(chunks[axis]), [axis]) for axis in result]
    pairs = [total, (a, a_axes), (b, b_axes), *indexed[:2], *origin, *indexed[2:]]
    metas = [meta_from_array(like, len(result), dtype.numpy) for dtype in out_dtypes]
    results = da.blockwise(
        blocks.finish, result, *chain(*pairs), align_arrays=False, adjust_chunks=chunks, meta=metas[0]
    )
    if not trace.returns_tuple:
        return results
    return tuple(results.map_blocks(operator.getitem, index, meta=meta) for index, meta in enumerate(metas))
