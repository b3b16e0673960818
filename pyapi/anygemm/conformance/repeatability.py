"""Checks of what a mainloop promises about the bits of its sums, and of operands that are packed once."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from anygemm import CollectiveBuilder, Config, ConfigError, Plan, TensorSpec, gemm, pack
from anygemm_builder.selection.stand_ins import order_of

from .accuracy import Array, require_equal
from .guarded import COLUMNS, ROWS
from .subject import Skipped, Subject, sample


def _product(subject: Subject, a: Array, b: object, config: Config, batch_invariant: bool = False) -> Array:
    """The sums in f32, which keeps more of their bits than a narrow result would."""
    out = subject.room((a.shape[0], b.shape[1]))  # type: ignore[attr-defined]
    gemm(subject.put(a), b, out=out.array, config=config, batch_invariant=batch_invariant)
    return out.read(f"a product of {a.shape[0]} rows, {config}")


def packed(subject: Subject) -> None:
    """Multiplies twice by a packed operand, so that the second call reads what the first derived from it."""
    generator, config = np.random.default_rng(0), Config(mainloop=subject.mainloop.name, atom=subject.atom)
    a, b = (sample(generator, shape, subject.dtype) for shape in ((2, 77, 403), (403, 131)))
    for layout in (ROWS, COLUMNS):
        constant = pack(subject.put(b, layout=layout))
        for rows in a:
            expected = rows.astype(np.float64) @ b.astype(np.float64)
            require_equal(_product(subject, rows, constant, config), expected, f"a packed operand, {config}")


def equal_orders(subject: Subject) -> None:
    """Runs general configs whose `sum_order` is equal. They stand in for each other, so their bits must be equal."""
    generator = np.random.default_rng(1)
    a, b = (sample(generator, shape, subject.dtype, exact=False) for shape in ((40, 1000), (1000, 264)))
    on_device = subject.put(b, layout=COLUMNS)
    problem = Plan(gemm, (subject.put(a), on_device), {"out": subject.room((40, 264)).array}, None).problem
    by_order: dict[Hashable, list[Config]] = {}
    for candidate in CollectiveBuilder(subject.device.target, [subject.mainloop]).general_candidates(problem):
        by_order.setdefault(order_of(candidate, problem), []).append(candidate.config)

    configs = max(by_order.values(), key=len, default=[])
    if len(configs) < 2:
        raise Skipped("no two of its general configs have the same order")
    most = 3 if subject.device.kind == "cpu" else 8  # each is a compile
    first, *others = (configs[index] for index in np.unique(np.linspace(0, len(configs) - 1, most).astype(int)))
    expected = _product(subject, a, on_device, first)
    for config in others:
        require_equal(_product(subject, a, on_device, config), expected, f"{config}, beside {first}")


def stream_k(subject: Subject) -> None:
    """Shares out a few more tiles than there are compute units. That must not change the bits."""
    config, spec = subject.config(swap=False), TensorSpec((256, 256), subject.dtype)
    shared = replace(config, schedule="stream_k")
    try:
        Plan(gemm, (spec, spec), {"config": shared, "device": subject.device}, None)
    except ConfigError:
        raise Skipped(f"{subject.mainloop.name} has no schedule stream_k") from None
    generator, (rows, cols, slab) = np.random.default_rng(3), config.tile
    m, n, k = rows * (subject.device.target.compute_units // 2 + 3) - 5, cols + 8, 11 * slab + 8
    a, b = (sample(generator, shape, subject.dtype, exact=False) for shape in ((m, k), (k, n)))
    found, expected = (_product(subject, a, subject.put(b), each) for each in (shared, config))
    require_equal(found, expected, f"{shared}, beside whole tiles")


def batch_invariance(subject: Subject) -> None:
    """Requires the same bits of a row, wherever it stands in a product of 1 to 4096 rows."""
    if not subject.mainloop.batch_invariant:
        raise Skipped(f"{subject.mainloop.name} does not offer batch_invariant")
    generator, config = np.random.default_rng(2), subject.family
    a, b = (sample(generator, shape, subject.dtype, exact=False) for shape in ((4096, 1000), (1000, 136)))
    for layout in (ROWS, COLUMNS):
        on_device = subject.put(b, layout=layout)
        whole = _product(subject, a, on_device, config, batch_invariant=True)
        for m in (1, 2, 7, 33, 130, 1001):
            rows = slice(3 * m, 4 * m)
            found = _product(subject, a[rows], on_device, config, batch_invariant=True)
            require_equal(found, whole[rows], f"{m} rows alone and among 4096, with batch_invariant, {config}")
