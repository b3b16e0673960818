"""Checks of grouped products. Inputs are small integers, so every sum is exact in any order."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from anygemm import epilogue as ep
from anygemm import grouped_gemm
from anygemm_builder.model.dtypes import BF16, F16, F32, F64, I8, I32, I64, DType

from .accuracy import Array, wide
from .guarded import COLUMNS, DENSE, ROWS, Layout
from .subject import Subject, sample


def _routed(acc: Any, weight: Any, scale: Any) -> Any:
    return acc * weight + scale * ep.group + ep.row


def _indices(generator: Generator, count: int, limit: int, repeats: bool = True) -> Array:
    """Draws indices below `limit`, and replaces some with values out of range, which a kernel must pass over."""
    out_of_range = generator.choice([-1, -2, limit, 2**31, 2**32, -(2**40)], count)
    return np.where(generator.random(count) < 0.85, generator.choice(limit, count, replace=repeats), out_of_range)


def _stacked_product(a: Array, b: Array, ends: Array, picks: Array) -> tuple[Array, Array]:
    """Returns the product of each picked row, and its group. A row that has no group or no source gets group -1."""
    # The device clips the ends to the rows that exist, and takes one that falls back as an empty group.
    rising = np.maximum.accumulate(np.clip(ends, 0, len(picks)))
    groups = np.searchsorted(rising, np.arange(len(picks)), side="right")
    groups[(groups == len(b)) | (picks < 0) | (picks >= len(a))] = -1
    values = np.zeros((len(picks), b.shape[2]))
    for group, matrix in enumerate(b):
        values[groups == group] = wide(a[picks[groups == group]]) @ wide(matrix)
    return values, groups


def _lists(generator: Generator, dtype: DType, most: tuple[int, int, int]) -> tuple[list[Array], list[Array]]:
    """Draws ten pairs of operands whose M, N and K are below `most`. Each of those is 0 in one pair."""
    sizes = generator.integers(1, most, (10, 3))
    sizes[1, 0] = sizes[2, 1] = sizes[3, 2] = 0
    a = [sample(generator, (m, k), dtype) for m, _, k in sizes]
    return a, [sample(generator, (k, n), dtype) for _, n, k in sizes]


def stacked(subject: Subject) -> None:
    """Tries uneven, empty and impossible offsets, with and without gathered rows."""
    put, generator = subject.put, np.random.default_rng(4)
    for k, ends, filled in ((8, [2, 5], 5), (8, [0, 0], 0), (8, [], 0), (0, [3, 8], 0)):
        expected, what = 8 * (np.arange(8) < filled)[:, None], f"K of {k} and offsets {ends}"
        a, b = put(np.ones((8, k))), put(np.ones((len(ends), k, 8)))
        subject.expect(what, expected, a, b, subject.room((8, 8)), grouped_gemm, offsets=put(ends, I32))

    odd = Layout(multiple=2, extra=1, offset=1)
    kernels = [((ROWS, COLUMNS), False), ((COLUMNS, ROWS), False), ((ROWS, ROWS), True), ((odd, DENSE), True)]
    for sensible, (layouts, gathers) in product((False, True, True, True), kernels):
        k = 8 * int(generator.integers(2, 25)) + (0 if layouts == (ROWS, ROWS) else 1)
        _routed_stack(subject, generator, k, layouts, gathers, sensible)


def _routed_stack(
    subject: Subject, generator: Generator, k: int, layouts: Any, gathers: bool, sensible: bool, split_k: int = 1
) -> None:
    put, (count, rows, half_of_n) = subject.put, generator.integers(2, (9, 700, 150)).tolist()
    n = 2 * half_of_n + 1
    ends = np.sort(generator.integers(0, rows + 1, count)) if sensible else generator.integers(-rows, 2 * rows, count)
    a, b = sample(generator, (rows, k), subject.dtype), sample(generator, (count, k, n), subject.dtype)
    bias, weight, scale = (sample(generator, shape, F32) for shape in ((count, n), (rows, 1), (count,)))
    picks = _indices(generator, rows, rows) if gathers else np.arange(rows)

    values, groups = _stacked_product(a, b, ends, picks)
    expected = (values + bias[groups]) * weight + (scale[groups] * groups + np.arange(rows))[:, None]
    expected[groups < 0] = 0
    keywords = {"offsets": put(ends, I64), "gather": put(picks, I64) if gathers else None, "bias": put(bias, F32)}
    keywords["epilogue_inputs"] = {"weight": put(weight, F32), "scale": ep.per_group(put(scale, F32))}
    keywords["config"] = subject.config(repack=(False, False), split_k=split_k)
    operands, out = (put(a, layout=layouts[0]), put(b, layout=layouts[1])), subject.room((rows, n))
    what = f"stacked {rows}x{n}x{k}, offsets {ends}, gather {gathers}"
    subject.expect(what, expected, *operands, out, grouped_gemm, epilogue=_routed, **keywords)


def listed(subject: Subject) -> None:
    """Tries groups of any sizes, each with its own `out`: aligned, at odd addresses, and in mixed orders."""
    generator = np.random.default_rng(5)
    for kind, most in product(("aligned", "odd", "mixed"), (12, 300)):
        _routed_lists(subject, generator, kind, (most, most, most))


def _routed_lists(subject: Subject, generator: Generator, kind: str, most: Any, split_k: int = 1) -> None:
    def layout() -> Layout:
        odd = Layout(multiple=1, offset=int(generator.integers(8)), reversed=bool(generator.integers(2)))
        return {"aligned": ROWS, "odd": odd, "mixed": replace(odd, column_major=bool(generator.integers(2)))}[kind]

    put, (a, b) = subject.put, _lists(generator, subject.dtype, most)
    bias, weight = [sample(generator, y.shape[1:], F32) for y in b], [sample(generator, (len(x), 1), F32) for x in a]
    outs = [subject.room((len(x), y.shape[1]), F32, layout()) for x, y in zip(a, b, strict=True)]
    grouped_gemm(
        [put(x, layout=layout()) for x in a],
        [put(y, layout=layout()) for y in b],
        bias=[put(x, F32) for x in bias],
        epilogue=_routed,
        epilogue_inputs={"weight": [put(x, F32) for x in weight], "scale": 2},
        out=[each.array for each in outs],
        config=subject.config(split_k=split_k),
    )
    for g, out in enumerate(outs):
        expected = (wide(a[g]) @ wide(b[g]) + bias[g]) * weight[g] + 2 * g + np.arange(len(a[g]))[:, None]
        out.require(expected, f"{kind} lists, group {g} of {a[g].shape} by {b[g].shape}, split_k={split_k}")


def split_k(subject: Subject) -> None:
    """Cuts K in both forms. The epilogue must run once, and a list's shorter groups leave some slices empty."""
    generator, slab = np.random.default_rng(14), subject.config().tile[2]
    for splits in (2, 3):
        _routed_stack(subject, generator, 5 * slab + 8, (ROWS, ROWS), gathers=True, sensible=True, split_k=splits)
        _routed_lists(subject, generator, "aligned", (150, 150, 8 * slab), splits)


def _accumulations(subject: Subject, dtype: DType) -> list[str]:
    return ["atomic", "ordered"] if dtype.name in subject.device.target.atomic_adds else ["ordered"]


def scatter(subject: Subject) -> None:
    """Adds rows that meet in one place, from lists and from a stack."""
    put = subject.put
    for how in _accumulations(subject, F32):
        a, b, out = [put(np.ones((2, 1)))] * 2, [put(np.ones((1, 1)))] * 2, subject.filled([[10], [10]])
        keywords = {"scatter": [put([0, 0], I64)] * 2, "config": subject.config(accumulation=how), "accumulate": True}
        subject.expect("two groups onto one row", [[14], [10]], a, b, out, grouped_gemm, **keywords)

        a, b, out = put(np.ones((4096, 1)), BF16), put(np.ones((1, 1, 8)), BF16), subject.filled(np.zeros((1, 8)))
        keywords |= {"scatter": put(np.zeros(4096), I32), "config": subject.config(BF16, accumulation=how)}
        subject.expect("4096 rows onto one", 4096, a, b, out, grouped_gemm, offsets=put([4096], I32), **keywords)


def random_scatters(subject: Subject) -> None:
    """Scatters rows, or rows and columns, and either stores or adds them."""
    generator = np.random.default_rng(6)
    for adding, by_columns, _ in product([None, *_accumulations(subject, F32)], (False, True), range(2)):
        _scattered_lists(subject, generator, adding, by_columns)
        if by_columns == (adding is None):  # these two combinations use every path of a stack
            _scattered_stack(subject, generator, adding, by_columns)


def _scatter_into(total: Array, rows: Array, cols: Array, values: Array, adding: str | None) -> None:
    """The reference for a scatter. It passes over indices that are out of range."""
    kept_rows, kept_cols = (rows >= 0) & (rows < total.shape[0]), (cols >= 0) & (cols < total.shape[1])
    where = np.ix_(rows[kept_rows], cols[kept_cols])
    if not adding:
        total[where] = 0
    np.add.at(total, where, values[np.ix_(kept_rows, kept_cols)])


def _scattered_lists(subject: Subject, generator: Generator, adding: str | None, by_columns: bool) -> None:
    put, (a, b) = subject.put, _lists(generator, subject.dtype, (170, 170, 170))
    expected = wide(sample(generator, (100 if adding else 1700, 171), F32))
    out, places = subject.filled(expected, F32, DENSE if by_columns else ROWS), []
    ends = np.cumsum([len(x) for x in a])
    every_row = _indices(generator, ends[-1], len(expected), repeats=bool(adding))
    for x, y, rows in zip(a, b, np.split(every_row, ends[:-1]), strict=True):
        cols = _indices(generator, y.shape[1], 171, repeats=bool(adding)) if by_columns else np.arange(y.shape[1])
        _scatter_into(expected, rows, cols, wide(x) @ wide(y), adding)
        places.append((put(rows, I64), put(cols, I64)) if by_columns else put(rows, I64))
    keywords = {"scatter": places, "accumulate": bool(adding), "config": subject.config(accumulation=adding)}
    operands = [put(x, layout=DENSE) for x in a], [put(y, layout=DENSE) for y in b]
    subject.expect(f"scattered lists, columns {by_columns}", expected, *operands, out, grouped_gemm, **keywords)


def _scattered_stack(subject: Subject, generator: Generator, adding: str | None, by_columns: bool) -> None:
    put, (m, n, eighth_of_k) = subject.put, generator.integers(2, (600, 200, 20)).tolist()
    k, ends = 8 * eighth_of_k, np.sort(generator.integers(0, m, 5))
    a, b = sample(generator, (77, k), subject.dtype), sample(generator, (5, k, n), subject.dtype)
    expected = wide(sample(generator, (50 if adding else 2 * m, n + 5 if by_columns else n), F32))
    out, picks = subject.filled(expected), _indices(generator, m, 77)
    rows = _indices(generator, m, len(expected), repeats=bool(adding))
    cols = _indices(generator, n, n + 5, repeats=False) if by_columns else np.arange(n)
    values, groups = _stacked_product(a, b, ends, picks)
    _scatter_into(expected, np.where(groups < 0, -1, rows), cols, values, adding)
    keywords = {"offsets": put(ends, I32), "gather": put(picks, I64), "accumulate": bool(adding)}
    keywords["scatter"] = (put(rows, I64), put(cols, I64)) if by_columns else put(rows, I64)
    keywords["config"] = subject.config(accumulation=adding, repack=(False, False))
    what = f"a scattered stack of {m}x{n}x{k}, offsets {ends}, columns {by_columns}"
    subject.expect(what, expected, put(a), put(b), out, grouped_gemm, **keywords)


def accumulation(subject: Subject) -> None:
    """Adds to each type that can be added to. With `deterministic`, the bits must be those of adding in order."""
    put, generator = subject.put, np.random.default_rng(7)
    ends, rows, shapes = np.array([90, 91, 300]), generator.integers(0, 40, 300), ((300, 16), (3, 16, 75))
    keywords = {"offsets": put(ends, I32), "scatter": put(rows, I32), "accumulate": True}
    for dtype, result, layout in ((F64, F64, ROWS), (I8, I32, ROWS), (F16, F16, DENSE), (BF16, BF16, ROWS)):
        if subject.takes(dtype):
            a, b = (generator.integers(-1, 2, shape) for shape in shapes)
            expected, out = np.zeros((40, 75)), subject.filled(np.zeros((40, 75)), result, layout)
            np.add.at(expected, rows, _stacked_product(a, b, ends, np.arange(300))[0])
            config, what = subject.config(dtype, accumulation=_accumulations(subject, result)[0]), f"adding to {result}"
            subject.expect(what, expected, put(a, dtype), put(b, dtype), out, grouped_gemm, config=config, **keywords)

    a, b = (put(sample(generator, shape, subject.dtype, exact=False)) for shape in shapes)
    products, out = subject.room((300, 75)), subject.filled(np.zeros((40, 75)))
    grouped_gemm(a, b, offsets=keywords["offsets"], out=products.array, config=subject.config())
    in_order = np.zeros((40, 75), np.float32)
    np.add.at(in_order, rows, products.read("the products to add"))
    subject.expect("adding in order", in_order, a, b, out, grouped_gemm, deterministic=True, **keywords)


def crowded(subject: Subject) -> None:
    """Adds many rows in order, of which half go to one destination. Any other order would give other bits."""
    generator = np.random.default_rng(15)
    rows = min(90_000, 3000 * subject.device.target.compute_units)  # a large GPU merges its sorted runs twice
    for dtype, result in ((subject.dtype, F32), (BF16, BF16)):
        if subject.takes(dtype):
            _crowded_stack(subject, generator, rows, dtype, result)
    for arrays in (1, 3):
        _crowded_lists(subject, generator, arrays)


def _crowded_indices(generator: Generator, count: int, limit: int) -> Array:
    return np.where(generator.random(count) < 0.5, limit // 2, _indices(generator, count, limit))


def _uneven_rows(generator: Generator, m: int, k: int) -> Array:
    """Rows of very different sizes. Their products with small integers are exact, but sums of those are not."""
    return wide(sample(generator, (m, k), F32) * 2.0 ** generator.integers(-12, 12, (m, 1)))


def _crowded_stack(subject: Subject, generator: Generator, m: int, dtype: DType, result: DType) -> None:
    put, a, b = subject.put, _uneven_rows(generator, m, 16), sample(generator, (3, 16, 75), F32)
    ends, rows = np.array([m // 3, m - 100, 5]), _crowded_indices(generator, m, 300)
    values, groups = _stacked_product(a, b, ends, np.arange(m))
    expected = sample(generator, (300, 75), result)
    out = subject.filled(expected, result)
    _scatter_into(expected, np.where(groups < 0, -1, rows), np.arange(75), values.astype(result.numpy), "ordered")
    keywords = {"offsets": put(ends, I32), "scatter": put(np.clip(rows, -2, 300), I32), "accumulate": True}
    keywords["config"] = subject.config(dtype, accumulation="ordered")
    what = f"a crowded stack of {m} rows of {result}"
    subject.expect(what, expected, put(a, dtype), put(b, dtype), out, grouped_gemm, **keywords)


def _crowded_lists(subject: Subject, generator: Generator, arrays: int) -> None:
    """The groups take turns at so many arrays. One group is far wider than the others."""
    put, sizes = subject.put, [*generator.integers(0, (300, 30), (40, 2)), (5, 171)]
    a, b = [_uneven_rows(generator, m, 3) for m, _ in sizes], [sample(generator, (3, n), F32) for _, n in sizes]
    rows = [_crowded_indices(generator, m, 500) for m, _ in sizes]
    expected = sample(generator, (arrays, 500, 171), F32)
    outs = [subject.filled(each) for each in expected]
    for g, (x, y) in enumerate(zip(a, b, strict=True)):
        _scatter_into(expected[g % arrays], rows[g], np.arange(y.shape[1]), (x @ y).astype(np.float32), "ordered")
    grouped_gemm(
        [put(x, layout=DENSE) for x in a],
        [put(y, layout=DENSE) for y in b],
        scatter=[put(each, I64) for each in rows],
        out=outs[0].array if arrays == 1 else [outs[g % arrays].array for g in range(len(a))],
        accumulate=True,
        config=subject.config(accumulation="ordered"),
    )
    for out, each in zip(outs, expected, strict=True):
        out.require(each, f"crowded lists that add to {arrays} arrays")
