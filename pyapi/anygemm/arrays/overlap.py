"""Which of the many arrays in a call share memory. Sorting keeps this from comparing every pair."""

from collections.abc import Iterable, Sequence

import numpy as np

from anygemm_builder.operations.grouped.lists import first
from anygemm_builder.operations.grouped.tilings import Integers

from .lists import ArrayList

Spans = tuple[Integers, Integers]
"""Ranges of memory: the first byte of each, and the byte past its last."""


def spans_of(lists: Iterable[ArrayList]) -> Spans:
    """The spans of the entries that are not empty."""
    low, high = np.concatenate([np.empty((2, 0), np.int64), *(each.spans for each in lists)], axis=1)
    return low[low < high], high[low < high]


def merged(spans: Spans) -> Spans:
    """The same bytes, in rising spans that do not overlap."""
    order = np.argsort(spans[0])
    low, reach = spans[0][order], np.maximum.accumulate(spans[1][order])
    starts = np.ones(len(low), bool)
    starts[1:] = low[1:] >= reach[:-1]
    return low[starts], reach[np.roll(starts, -1)]


def may_meet(some: Spans, others: Spans) -> bool:
    low, high = merged(some)
    return bool((np.searchsorted(high, others[0], side="right") < np.searchsorted(low, others[1])).any())


def _clash(spans: Spans) -> tuple[int, int] | None:
    """The positions of two spans that overlap, if any do."""
    order = np.argsort(spans[0])
    at = first(spans[0][order[1:]] < spans[1][order[:-1]])
    return None if at is None else (int(order[at]), int(order[at + 1]))


def _pieces(arrays: ArrayList, groups: Integers) -> tuple[Integers, Integers, Integers]:
    """Each run of adjacent elements in these entries: its group, and its span."""
    size, low = arrays.layouts.dtype.size, arrays.spans[0][groups]
    length = np.full_like(low, size)
    axes = [(arrays.layouts.rows, abs(arrays.row_bytes)), (arrays.layouts.cols, abs(arrays.col_bytes))]
    for extents, strides in axes:
        adjacent = strides[groups] == size
        length = np.where(adjacent, length * extents[groups], length)
        counts = np.where(adjacent, 1, extents[groups])
        steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        groups, low, length = (np.repeat(each, counts) for each in (groups, low, length))
        low += steps * strides[groups]
    return groups, low, low + length


def shared_elements(lists: Sequence[ArrayList]) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Two entries, each as (list, group), that share an element. Within a list, equal views do not count."""
    low, high = np.concatenate([np.stack(each.spans)[:, each.distinct] for each in lists], 1)
    if _clash((low, high)) is None:
        return None
    # Blocks of one matrix interleave without touching.
    pieces = [_pieces(each, each.distinct) for each in lists]
    groups, low, high = np.concatenate(pieces, 1)
    owners = np.repeat(np.arange(len(lists)), [len(each[0]) for each in pieces])
    if (pair := _clash((low, high))) is None:
        return None
    one, other = sorted((int(owners[at]), int(groups[at])) for at in pair)
    return one, other
