"""`gemm` by blocks. Partial products are summed in the accumulator's type, and the epilogue runs once, on the sum."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from anygemm.arrays.placement import DeviceLike
from anygemm.operations import gemm as matmul
from anygemm.operations.fused import Epilogue, traced
from anygemm.planning.plans import Plan
from anygemm_builder.epilogue.tracing import IDENTITY, Trace, replay
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType

from .chunks import ANY_DEVICE, chunked, matrix, spec_of, starts


@dataclass(frozen=True)
class _Blocks:
    """The tasks. It holds the epilogue's trace, which pickles whatever the function was."""

    alpha: complex
    beta: complex
    trace: Trace
    accumulator: DType
    out_dtypes: tuple[DType, ...]
    axes: tuple[str | None, ...]
    """For `c`, `bias` and each input of the epilogue: the axes of the result that it has; None if it is no array."""
    placement: dict[str, Any]

    def partial(self, a: Any, b: Any) -> Any:
        return matmul.gemm(a, b, out_dtype=self.accumulator, **self.placement)[:, None, :]

    def finish(self, total: Any, a: Any, b: Any, row: Any, col: Any, *extras: Any) -> Any:
        """From the sum of the partial products, and operands with no K; or else from the operands alone."""
        c, bias, *inputs = (x[:, None] if axes == "i" else x for x, axes in zip(extras, self.axes, strict=True))
        named: dict[str, Any] = {op: int(start[0]) for op, start in (("row", row), ("col", col)) if self.trace.uses(op)}
        named |= {f"input{position}": each for position, each in enumerate(inputs)}
        linear: dict[str, Any] = {"alpha": self.alpha, "c": c, "beta": self.beta}
        if total is not None:
            # A beta of 0 would not read the sum, and so lose its NaNs.
            linear = {"c": total, "beta": self.alpha} if self.alpha else {"c": total * self.alpha}
            named |= {"c": c, "beta": self.beta} if self.beta and self.trace.uses("acc") else {}

        def epilogue(acc: Any, row: Any = 0, col: Any = 0, c: Any = None, beta: Any = 0, **inputs: Any) -> Any:
            return replay(self.trace, acc if c is None else acc + beta * c, [*inputs.values()], (row, col))

        out_dtype = self.out_dtypes if self.trace.returns_tuple else self.out_dtypes[0]
        fusion = {"bias": bias, "epilogue": epilogue, "epilogue_inputs": named, "out_dtype": out_dtype}
        return matmul.gemm(a, b, **linear, **fusion, **self.placement)


def _along(array: Any, chunks: Mapping[str, Any]) -> tuple[Any, str]:
    """An array that broadcasts against the result, without the axes on which it does; and the names of the others."""
    axes = "".join(name for name, extent in zip("ij"[2 - array.ndim :], array.shape, strict=True) if extent != 1)
    return array.squeeze().rechunk(tuple(chunks[name] for name in axes)), axes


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
    config: Config | None = None,
    precision: str = "ieee",
) -> Any:
    """`anygemm.gemm` for two matrices, as a Dask array that is chunked as the rows of `a` and the columns of `b` are.

    `epilogue.row` and `epilogue.col` count over the whole result. The last four arguments apply on each worker.
    """
    a, b = matrix("a", a), matrix("b", b)
    trace = traced(epilogue, epilogue_inputs, lambda: (a.shape[0], b.shape[1])) or IDENTITY
    given = [("c", c), ("bias", bias), *(epilogue_inputs or {}).items()]
    extras = [each if each is None or np.isscalar(each) else chunked(name, each) for name, each in given]
    specs = [spec_of(name, x) if isinstance(x, da.Array) else x for (name, _), x in zip(given, extras, strict=True)]
    fusion = {
        "c": specs[0],
        "alpha": alpha,
        "beta": beta,
        "bias": specs[1],
        "epilogue": epilogue,
        "out_dtype": out_dtype,
    }
    fusion["epilogue_inputs"] = dict(zip(epilogue_inputs or {}, specs[2:], strict=True)) or None
    problem = Plan(
        matmul.gemm, (spec_of("a", a), spec_of("b", b)), fusion | {"precision": precision}, ANY_DEVICE
    ).problem

    b, chunks = b.rechunk({0: a.chunks[1]}), {"i": a.chunks[0], "j": b.chunks[1]}
    indexed = [_along(each, chunks) if isinstance(each, da.Array) else (each, None) for each in extras]
    blocks = _Blocks(
        alpha,
        int(c is not None) if beta is None else beta,
        trace,
        problem.accumulator,
        tuple(each.dtype for each in problem.outputs),
        tuple(axes for _, axes in indexed),
        {"backend": backend, "device": device, "config": config, "precision": precision},
    )

    total: tuple[Any, str | None] = None, None
    if a.numblocks[1] > 1:
        wide = problem.accumulator.numpy
        meta = np.empty((0, 0, 0), wide)
        parts = da.blockwise(blocks.partial, "ikj", a, "ik", b, "kj", adjust_chunks={"k": 1}, meta=meta)
        total, a, b = (parts.sum(1, dtype=wide), "ij"), a.blocks[:, :1][:, :0], b.blocks[:1][:0]
    operands = (*total, a, "ik", b, "kj", starts(chunks["i"]), "i", starts(chunks["j"]), "j")
    metas = [np.empty((0, 0), dtype.numpy) for dtype in blocks.out_dtypes]
    results = da.blockwise(
        blocks.finish, "ij", *operands, *(x for pair in indexed for x in pair),
        concatenate=True, align_arrays=False, adjust_chunks=chunks, meta=metas[0],
    )  # fmt: skip
    if not trace.returns_tuple:
        return results
    return tuple(results.map_blocks(operator.getitem, index, meta=meta) for index, meta in enumerate(metas))
