"""`gemm` by blocks. Partial products are summed in the accumulator's type, and the epilogue runs once, on the sum."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

import anygemm as ag
from anygemm.arrays.placement import DeviceLike
from anygemm.operations.fused import Epilogue, traced
from anygemm_builder.epilogue.tracing import IDENTITY, Trace, replay
from anygemm_builder.model.dtypes import DType

from .chunks import ANY_DEVICE, chunked, matrix, spec_of, starts


@dataclass(frozen=True)
class _Blocks:
    """The tasks that workers run. They carry the epilogue as a trace, which pickles even if its function does not."""

    alpha: complex
    beta: complex
    trace: Trace
    accumulator: DType
    out_dtypes: tuple[DType, ...]
    axes: tuple[str | None, ...]
    """Which of the result's axes, "i" and "j", `c`, `bias` and each epilogue input have. A number has None."""
    placement: dict[str, Any]

    def partial(self, a: Any, b: Any) -> Any:
        return ag.gemm(a, b, out_dtype=self.accumulator, **self.placement)[:, None, :]

    def finish(self, total: Any, a: Any, b: Any, row: Any, col: Any, *extras: Any) -> Any:
        """Computes a block of the result. If K is in chunks, `total` is their sum, and `a` and `b` have a K of 0."""
        c, bias, *inputs = (x[:, None] if axes == "i" else x for x, axes in zip(extras, self.axes, strict=True))
        origin = {"row": int(row[0]), "col": int(col[0])}
        named: dict[str, Any] = {op: start for op, start in origin.items() if self.trace.uses(op)}
        named |= {f"input{position}": each for position, each in enumerate(inputs)}
        linear: dict[str, Any] = {"alpha": self.alpha, "c": c, "beta": self.beta}
        if total is not None:
            # The sum takes the place of c, so the caller's c is added in the epilogue. An alpha of 0 is multiplied
            # in here, because a beta of 0 would skip the sum and lose its NaNs.
            linear = {"c": total, "beta": self.alpha} if self.alpha else {"c": total * self.alpha}
            if self.beta and self.trace.uses("acc"):
                named |= {"c": c, "beta": self.beta}

        def epilogue(acc: Any, row: Any = 0, col: Any = 0, c: Any = None, beta: Any = 0, **inputs: Any) -> Any:
            acc = acc if c is None else acc + beta * c
            return replay(self.trace, acc, list(inputs.values()), {"row": row, "col": col})

        out_dtype = self.out_dtypes if self.trace.returns_tuple else self.out_dtypes[0]
        fusion = {"bias": bias, "epilogue": epilogue, "epilogue_inputs": named, "out_dtype": out_dtype}
        return ag.gemm(a, b, **linear, **fusion, **self.placement)


def _along(array: Any, chunks: Mapping[str, Any]) -> tuple[Any, str]:
    """Drops an array's broadcast axes, and chunks the others as the result's. Also returns their names."""
    names = "ij"[2 - array.ndim :]  # axes are matched from the right
    axes = "".join(name for name, extent in zip(names, array.shape, strict=True) if extent != 1)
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
    config: ag.Config | None = None,
    precision: str = "ieee",
) -> Any:
    """Computes `anygemm.gemm` of two matrices lazily. The result is chunked as `a`'s rows and `b`'s columns are.

    `epilogue.row` and `epilogue.col` count over the whole result. The last four arguments apply on each worker.
    """
    a, b = matrix("a", a), matrix("b", b)
    trace = traced(epilogue, epilogue_inputs, lambda: (a.shape[0], b.shape[1])) or IDENTITY
    given = [("c", c), ("bias", bias), *(epilogue_inputs or {}).items()]
    extras = [each if each is None or np.isscalar(each) else chunked(name, each) for name, each in given]
    specs = [spec_of(name, x) if isinstance(x, da.Array) else x for (name, _), x in zip(given, extras, strict=True)]
    c_spec, bias_spec, *input_specs = specs
    keywords = {"c": c_spec, "alpha": alpha, "beta": beta, "bias": bias_spec, "out_dtype": out_dtype}
    keywords |= {"epilogue": epilogue, "precision": precision}
    keywords["epilogue_inputs"] = dict(zip(epilogue_inputs or {}, input_specs, strict=True)) or None
    problem = ag.Plan(ag.gemm, (spec_of("a", a), spec_of("b", b)), keywords, ANY_DEVICE).problem

    b = b.rechunk({0: a.chunks[1]})
    chunks = {"i": a.chunks[0], "j": b.chunks[1]}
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
        total = parts.sum(1, dtype=wide), "ij"
        a, b = a.blocks[:, :1][:, :0], b.blocks[:1][:0]  # one chunk with a K of 0, which leaves only the epilogue to do
    operands = [*total, a, "ik", b, "kj", starts(chunks["i"]), "i", starts(chunks["j"]), "j"]
    for extra, axes in indexed:
        operands += [extra, axes]
    metas = [np.empty((0, 0), dtype.numpy) for dtype in blocks.out_dtypes]
    results = da.blockwise(
        blocks.finish, "ij", *operands, concatenate=True, align_arrays=False, adjust_chunks=chunks, meta=metas[0]
    )
    if not trace.returns_tuple:
        return results
    return tuple(results.map_blocks(operator.getitem, index, meta=meta) for index, meta in enumerate(metas))
