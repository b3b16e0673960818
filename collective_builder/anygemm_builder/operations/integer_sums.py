"""Finds what an epilogue does with an integer sum, and which accumulator holds all of that sum."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anygemm_builder.epilogue.graph import BITWISE
from anygemm_builder.epilogue.tracing import Trace
from anygemm_builder.model.dtypes import F64, I32, I64, U64, DType

_NEED_EVERY_DIGIT = (*BITWISE, "floor_divide", "remainder", "fmod", "cast", "astype")


class SumUses(NamedTuple):
    as_float: bool
    """Whether any float depends on the sum."""
    as_integer: bool
    """Whether its low digits matter: it is stored or cast as an integer, or goes into `//`, `%` or `&`."""
    highest_integer: int
    """The highest value of any integer type that it is stored as, or cast to."""

    @staticmethod
    def of(trace: Trace, step_types: Sequence[DType], out_dtypes: Sequence[DType]) -> "SumUses":
        dependent: set[int] = set()
        integers: set[int] = set()  # the steps that come from the sum through integers alone
        for position, step in enumerate(trace.steps):
            if step.op == "acc" or dependent.intersection(step.args):
                dependent.add(position)
            if step_types[position].is_integer and (step.op == "acc" or integers.intersection(step.args)):
                integers.add(position)

        outputs = list(zip(trace.outputs, out_dtypes, strict=True))
        reached = [step_types[at] for at in dependent] + [dtype for at, dtype in outputs if at in dependent]
        stores = [dtype for at, dtype in outputs if at in integers and dtype.is_integer]
        casts = [step_types[at] for at in integers if trace.steps[at].op in ("cast", "astype")]
        return SumUses(
            as_float=any(dtype.is_inexact for dtype in reached),
            as_integer=bool(stores) or any(trace.steps[at].op in _NEED_EVERY_DIGIT for at in integers),
            highest_integer=max((dtype.highest for dtype in (*stores, *casts)), default=0),
        )


def _magnitude(dtype: DType) -> int:
    return dtype.highest + 1 if dtype.kind == "int" else dtype.highest


def whole_sum_type(a: DType, b: DType, k: int, uses: SumUses, results: Collection[DType]) -> DType:
    """The narrowest accumulator that no sum of `k` products overflows, or a 64-bit integer if it cannot be a float."""
    unsigned = a.kind == b.kind == "uint"
    if unsigned and U64 in results and uses.as_integer:
        return U64
    largest = max(k, 1) * _magnitude(a) * _magnitude(b)
    for dtype in (I32, I64):
        if largest <= dtype.highest:
            return dtype
    if uses.as_float and not uses.as_integer:
        return F64
    return U64 if U64 in (a, b) or (unsigned and I64 not in results) else I64
