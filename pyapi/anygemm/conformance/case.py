"""A product that is described by a few numbers, so that it can be generated, and shrunk when it fails."""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np

from anygemm import Config, ConfigError, Plan, gemm
from anygemm_builder.model.dtypes import DType, product_type, widened

from .accuracy import Array, Failure, Reference, atom_of, require_equal, wide
from .guarded import ROWS, Layout
from .subject import Subject, sample


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    types: tuple[DType, DType] | None = None
    """The types of A and B. None means the subject's usual type."""
    out_type: DType | None = None
    layouts: tuple[Layout, Layout, Layout] = (ROWS, ROWS, ROWS)
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    alpha: complex = 1
    beta: complex = 0
    exact: bool = True
    """Whether the operands are small integers, whose product must match bit for bit."""
    precision: str = "ieee"
    seed: int = 0
    config: Config | None = field(default=None, repr=False)
    """None means the subject's pinned config."""

    def __str__(self) -> str:
        shown = [each for each in fields(self)[3:] if each.repr and getattr(self, each.name) != each.default]
        return ", ".join([f"{self.m}x{self.n}x{self.k}", *(f"{x.name}={getattr(self, x.name)}" for x in shown)])

    def check(self, subject: Subject) -> Array:
        """Runs the product and returns its result. It raises `Failure` if that is wrong."""
        a_type, b_type = self.types or (subject.dtype, subject.dtype)
        out_type, generator = self.out_type or product_type(a_type, b_type), np.random.default_rng(self.seed)
        a = sample(generator, (*self.batches[0], self.m, self.k), a_type, self.exact)
        b = sample(generator, (*self.batches[1], self.k, self.n), b_type, self.exact)
        shape = (*np.broadcast_shapes(*self.batches), self.m, self.n)
        c = sample(generator, shape, out_type, self.exact) if self.beta else 0

        operands = subject.put(a, a_type, self.layouts[0]), subject.put(b, b_type, self.layouts[1])
        out = subject.room(shape, out_type, self.layouts[2])
        keywords: dict[str, Any] = {"alpha": self.alpha, "beta": self.beta, "precision": self.precision}
        keywords |= {"out": out.array, "config": self.config or subject.config(a_type, b_type, self.precision)}
        keywords["c"] = subject.put(c, out_type, self.layouts[2]) if self.beta else None
        gemm(*operands, **keywords)

        plan, what = partial(Plan, gemm, operands, keywords, None), f"{self}, {keywords['config']}"
        try:
            found, reference = out.read(what), Reference.of(a, b, self.alpha, self.beta * wide(c))
            if self.exact:
                require_equal(found, reference.value, what)
            elif out_type.is_inexact:
                reference.check(found, widened(product_type(a_type, b_type)), out_type, what, atom_of(plan()).error)
            else:  # NumPy's integer sums wrap as ours do
                require_equal(found, a.astype(out_type.numpy) @ b.astype(out_type.numpy), what)
        except Failure as failure:
            failure.case, failure.plan = self, plan()
            raise
        return found


def shrunk(subject: Subject, failure: Failure) -> Failure:
    """Takes away a failing case's options, and then its size, for as long as it still fails."""

    def still_fails(**changes: Any) -> bool:
        nonlocal failure
        try:
            replace(failure.case, **changes).check(subject)
        except Failure as smaller:
            failure = smaller
            return True
        except ConfigError:
            pass  # the case's config does not take the simpler product
        return False

    for name in ("exact", "batches", "alpha", "beta", "layouts", "out_type", "types"):
        if getattr(failure.case, name) != getattr(Case, name):
            still_fails(**{name: getattr(Case, name)})
    for name in "kmn":
        step = getattr(failure.case, name) - 1
        while step:
            smaller = getattr(failure.case, name) - step
            if smaller < 1 or not still_fails(**{name: smaller}):
                step //= 2
    return failure
