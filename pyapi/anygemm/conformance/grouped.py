"""Stages of grouped products. Inputs are small integers, so every sum is exact in any order."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from anygemm import epilogue as ep
from anygemm.operations.grouped import grouped_gemm
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, I8, I32, I64, DType

from .accuracy import Array, require_equal, wide
from .guarded import COLUMNS, DENSE, ROWS, Guarded, Layout
from .subject import Subject, sample


def _config(subject: Subject, dtype: DType | None = None, **overrides: Any) -> Config:
    config = subject.config(dtype or subject.dtype, dtype or subject.dtype)
    return replace(config, **overrides)


def _routed(acc: Any, weight: Any, scale: Any) -> Any:
    return acc * weight + scale * ep.group + ep.row


def _filled(subject: Subject, values: Any, dtype: DType = F32, layout: Layout = ROWS) -> Guarded:
    return Guarded(np.asarray(values).astype(dtype.numpy), layout, subject.device)


def _wild(generator: np.random.Generator, indices: Array, limit: int) -> tuple[Array, Array]:
    """With some replaced by what must be skipped; and which are left."""
    kept = generator.random(len(indices)) < 0.85
    return np.where(kept, indices, generator.choice([-1, -2, limit, 2**31, 2**32, -(2**40)], len(indices))), kept


def _groups_of_rows(ends: Array, rows: int) -> Array:
    """As the device reads ends that fall back or overrun. Rows after the last get one past the last group."""
    return np.searchsorted(np.maximum.accumulate(np.clip(ends, 0, rows)), np.arange(rows), side="right")


def stacked(subject: Subject) -> None:
    """Uneven, empty and impossible offsets, with and without gathered rows."""
    put, generator = subject.put, np.random.default_rng(4)
    for k, ends, filled in ((8, [2, 5], 5), (8, [0, 0], 0), (8, [], 0), (0, [3, 8], 0)):
        out, what = subject.room((8, 8)), f"{subject}, K of {k} and offsets {ends}"
        operands = put(np.ones((8, k))), put(np.ones((len(ends), k, 8)))
        grouped_gemm(*operands, offsets=put(ends, I32), out=out.array, config=_config(subject))
        require_equal(out.read(what), 8 * (np.arange(8) < filled)[:, None], what)

    for sensible in (False, True, True, True):
        _routed_stack(subject, generator, (ROWS, COLUMNS), gathers=False, sensible=sensible)
        _routed_stack(subject, generator, (COLUMNS, ROWS), gathers=False, sensible=sensible)
        _routed_stack(subject, generator, (ROWS, ROWS), gathers=True, sensible=sensible)
        _routed_stack(
            subject, generator, (Layout(multiple=2, extra=1, offset=1), DENSE), gathers=True, sensible=sensible
        )


def _routed_stack(
    subject: Subject, generator: np.random.Generator, layouts: tuple[Layout, Layout], gathers: bool, sensible: bool
) -> None:
    put, (groups, rows, n, k) = subject.put, (int(generator.integers(2, most)) for most in (9, 700, 150, 25))
    n, k = 2 * n + 1, 8 * k + (layouts != (ROWS, ROWS))
    ends = np.sort(generator.integers(0, rows + 1, groups)) if sensible else generator.integers(-rows, 2 * rows, groups)
    a, b = sample(generator, (rows, k), subject.dtype, True), sample(generator, (groups, k, n), subject.dtype, True)
    bias, weight, scale = (sample(generator, shape, F32, True) for shape in ((groups, n), (rows, 1), (groups,)))
    picks, kept = _wild(generator, generator.integers(0, rows, rows), rows) if gathers else (np.arange(rows), True)

    group, expected = _groups_of_rows(ends, rows), np.zeros((rows, n))
    for row in np.flatnonzero(kept & (group < groups)):
        g = group[row]
        expected[row] = (wide(a[picks[row]]) @ wide(b[g]) + bias[g]) * weight[row] + scale[g] * g + row
    out, what = subject.room((rows, n)), f"{subject}, stacked {rows}x{n}x{k}, offsets {ends}, gather {gathers}"
    grouped_gemm(
        put(a, layout=layouts[0]),
        put(b, layout=layouts[1]),
        offsets=put(ends, I64),
        gather=put(picks, I64) if gathers else None,
        bias=put(bias, F32),
        epilogue=_routed,
        epilogue_inputs={"weight": put(weight, F32), "scale": ep.per_group(put(scale, F32))},
        out=out.array,
        config=_config(subject, repack=(False, False)),
    )
    require_equal(out.read(what), expected, what)


def _sizes(generator: np.random.Generator, count: int, most: int) -> list[list[int]]:
    """With an M, an N and a K of 0 among them."""
    sizes = generator.integers(1, most, (count, 3))
    sizes[[1, 2, 3], [0, 1, 2]] = 0
    return [*sizes.tolist()]


def listed(subject: Subject) -> None:
    """Groups of any sizes, each with its own `out`: aligned, at odd addresses, and in mixed orders."""
    put, config, generator = subject.put, _config(subject), np.random.default_rng(5)

    def layout(kind: str) -> Layout:
        odd = Layout(multiple=1, offset=int(generator.integers(8)), reversed=bool(generator.integers(2)))
        return {"aligned": ROWS, "odd": odd, "mixed": replace(odd, column_major=bool(generator.integers(2)))}[kind]

    for kind, most in product(("aligned", "odd", "mixed"), (12, 300)):
        sizes = _sizes(generator, 12, most)
        a, b = ([sample(generator, (x[i], x[j]), subject.dtype, True) for x in sizes] for i, j in ((0, 2), (2, 1)))
        bias = [sample(generator, (n,), F32, True) for _, n, _ in sizes]
        weight = [sample(generator, (m, 1), F32, True) for m, _, _ in sizes]
        outs = [subject.room((m, n), F32, layout(kind)) for m, n, _ in sizes]
        grouped_gemm(
            [put(x, layout=layout(kind)) for x in a],
            [put(x, layout=layout(kind)) for x in b],
            bias=[put(x, F32) for x in bias],
            epilogue=_routed,
            epilogue_inputs={"weight": [put(x, F32) for x in weight], "scale": 2},
            out=[each.array for each in outs],
            config=config,
        )
        for g, out in enumerate(outs):
            what = f"{subject}, {kind} lists, group {g} of sizes {sizes}"
            expected = (wide(a[g]) @ wide(b[g]) + bias[g]) * weight[g] + 2 * g + np.arange(len(a[g]))[:, None]
            require_equal(out.read(what), expected, what)


def _accumulations(subject: Subject, dtype: DType) -> list[str]:
    return ["atomic", "ordered"] if dtype.name in subject.device.target.atomic_adds else ["ordered"]


def scatter(subject: Subject) -> None:
    """Rows, and rows and columns, stored and added, against `numpy.add.at`."""
    put, generator = subject.put, np.random.default_rng(6)
    for accumulation in _accumulations(subject, F32):
        config = _config(subject, accumulation=accumulation)
        out, what = _filled(subject, [[10], [10]]), f"{subject}, {accumulation}, two groups onto one row"
        lists = [put(np.ones((2, 1)))] * 2, [put(np.ones((1, 1)))] * 2
        grouped_gemm(*lists, scatter=[put([0, 0], I64)] * 2, out=out.array, accumulate=True, config=config)
        require_equal(out.read(what), [[14], [10]], what)

        out, what = _filled(subject, np.zeros((1, 8))), f"{subject}, {accumulation}, 4096 rows onto one"
        indices = {"offsets": put([4096], I32), "scatter": put(np.zeros(4096), I32)}
        operands = put(np.ones((4096, 1)), BF16), put(np.ones((1, 1, 8)), BF16)
        grouped_gemm(
            *operands,
            **indices,
            out=out.array,
            accumulate=True,
            config=_config(subject, BF16, accumulation=accumulation),
        )
        require_equal(out.read(what), 4096, what)

    for how, by_columns, _ in product([None, *_accumulations(subject, F32)], (False, True), range(2)):
        _scattered_lists(subject, generator, how, by_columns)
        if by_columns == (how is None):
            _scattered_stack(subject, generator, how, by_columns)


def _destinations(generator: np.random.Generator, count: int, limit: int, repeats: bool) -> tuple[Array, Array]:
    return _wild(generator, generator.choice(limit, count, replace=repeats), limit)


def _put_at(total: Array, rows: tuple[Array, Array], cols: tuple[Array, Array], values: Array, adds: bool) -> None:
    where, kept = np.ix_(rows[0][rows[1]], cols[0][cols[1]]), values[np.ix_(rows[1], cols[1])]
    if adds:
        np.add.at(total, where, kept)
    else:
        total[where] = kept


def _scattered_lists(subject: Subject, generator: np.random.Generator, how: str | None, by_columns: bool) -> None:
    put, sizes = subject.put, _sizes(generator, 9, 170)
    height = 100 if how else 9 * 170
    a, b = ([sample(generator, (x[i], x[j]), subject.dtype, True) for x in sizes] for i, j in ((0, 2), (2, 1)))
    expected = wide(sample(generator, (height, 171), F32, True))
    out = _filled(subject, expected, F32, DENSE if by_columns else ROWS)
    every_row = _destinations(generator, sum(m for m, _, _ in sizes), height, bool(how))
    rows = list(zip(*(np.split(each, np.cumsum([m for m, _, _ in sizes[:-1]])) for each in every_row), strict=True))
    cols = [
        _destinations(generator, n, 171, bool(how)) if by_columns else (np.arange(n), np.ones(n, bool))
        for _, n, _ in sizes
    ]
    for x, y, row, col in zip(a, b, rows, cols, strict=True):
        _put_at(expected, row, col, wide(x) @ wide(y), bool(how))
    places = [
        (put(row[0], I64), put(col[0], I64)) if by_columns else put(row[0], I64)
        for row, col in zip(rows, cols, strict=True)
    ]
    operands = ([put(x, layout=DENSE) for x in each] for each in (a, b))
    grouped_gemm(
        *operands, scatter=places, accumulate=bool(how), out=out.array, config=_config(subject, accumulation=how)
    )
    what = f"{subject}, lists of sizes {sizes}, accumulation {how}, columns {by_columns}"
    require_equal(out.read(what), expected, what)


def _scattered_stack(subject: Subject, generator: np.random.Generator, how: str | None, by_columns: bool) -> None:
    put, (rows, n, k) = subject.put, (int(generator.integers(2, most)) for most in (600, 200, 20))
    height, width, ends = 50 if how else 2 * rows, n + 5 * by_columns, np.sort(generator.integers(0, rows, 5))
    a, b = sample(generator, (77, 8 * k), subject.dtype, True), sample(generator, (5, 8 * k, n), subject.dtype, True)
    expected = wide(sample(generator, (height, width), F32, True))
    out = _filled(subject, expected)
    (picks, picked), (to, kept) = (
        _destinations(generator, rows, 77, True),
        _destinations(generator, rows, height, bool(how)),
    )
    cols = _destinations(generator, n, width, False) if by_columns else (np.arange(n), np.ones(n, bool))
    group = _groups_of_rows(ends, rows)
    values = np.einsum("rk,rkn->rn", wide(a)[np.where(picked, picks, 0)], wide(b)[np.minimum(group, 4)])
    _put_at(expected, (to, kept & picked & (group < 5)), cols, values, bool(how))
    grouped_gemm(
        put(a),
        put(b),
        offsets=put(ends, I32),
        gather=put(picks, I64),
        scatter=(put(to, I64), put(cols[0], I64)) if by_columns else put(to, I64),
        accumulate=bool(how),
        out=out.array,
        config=_config(subject, accumulation=how, repack=(False, False)),
    )
    what = f"{subject}, stacked {rows}x{n}x{8 * k}, offsets {ends.tolist()}, accumulation {how}, columns {by_columns}"
    require_equal(out.read(what), expected, what)


def accumulation(subject: Subject) -> None:
    """Each type that can be added to; and with `deterministic`, the bits of adding in order."""
    put, generator = subject.put, np.random.default_rng(7)
    ends, rows = np.array([90, 91, 300]), generator.integers(0, 40, 300)
    group, indices = _groups_of_rows(ends, 300), {"offsets": put(ends, I32), "scatter": put(rows, I32)}
    for operands, result, layout in ((F64, F64, ROWS), (I8, I32, ROWS), (F16, F16, DENSE), (BF16, BF16, ROWS)):
        if not subject.kernel(operands, operands):
            continue
        a, b = (generator.integers(-1, 2, shape) for shape in ((300, 16), (3, 16, 75)))
        expected, out = np.zeros((40, 75)), _filled(subject, np.zeros((40, 75)), result, layout)
        np.add.at(expected, rows, np.einsum("rk,rkn->rn", a, b[group]))
        config = _config(subject, operands, accumulation=_accumulations(subject, result)[0])
        grouped_gemm(put(a, operands), put(b, operands), **indices, accumulate=True, out=out.array, config=config)
        require_equal(out.read(f"{subject}, adding to {result}"), expected, f"{subject}, adding to {result}")

    arrays = [put(sample(generator, shape, subject.dtype, False)) for shape in ((300, 16), (3, 16, 75))]
    products, out, what = subject.room((300, 75)), _filled(subject, np.zeros((40, 75))), f"{subject}, adding in order"
    grouped_gemm(*arrays, offsets=indices["offsets"], out=products.array, config=_config(subject))
    grouped_gemm(*arrays, **indices, accumulate=True, deterministic=True, out=out.array, config=_config(subject))
    in_order = np.zeros((40, 75), np.float32)
    np.add.at(in_order, rows, products.read(what))
    require_equal(out.read(what), in_order, what)
