"""One mainloop on one device, and the means to put a product to it."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from anygemm.backends.protocol import Device
from anygemm.operations.gemm import gemm
from anygemm.planning.plans import Plan
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import BF16, F32, FP8, DType, as_dtype, product_type, promote, widened
from anygemm_builder.model.errors import ArgumentTypeError, ConfigError
from anygemm_builder.model.tensors import TensorSpec

from .accuracy import Array, Failure, Reference, require_equal, wide
from .guarded import ROWS, Guarded, Layout


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    types: tuple[DType, DType] | None = None
    """None for the subject's own."""
    out_type: DType | None = None
    layouts: tuple[Layout, Layout, Layout] = (ROWS, ROWS, ROWS)
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    alpha: complex = 1
    beta: complex = 0
    exact: bool = True
    """Small integers, whose product must match bit for bit; or else normal random numbers."""
    precision: str = "ieee"
    overrides: Config = field(default_factory=Config)
    seed: int = 0

    def __str__(self) -> str:
        usual = Case(0, 0, 0)
        unusual = (
            f"{name}={value}" for name, value in vars(self).items() if len(name) > 1 and value != getattr(usual, name)
        )
        return ", ".join((f"{self.m}x{self.n}x{self.k}", *unusual))


def sample(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType, exact: bool) -> Array:
    def real() -> Array:
        if dtype.kind == "bool":
            return generator.random(shape) < 0.1
        if not dtype.is_inexact and not exact:
            return generator.integers(0, 2**64, shape, np.uint64).astype(dtype.numpy)
        if exact:
            return generator.choice([1, 2, 3] if dtype.kind == "uint" else [-3, -2, -1, 1, 2, 3], shape)
        return generator.standard_normal(shape)

    return (real() + 1j * real() if dtype.kind == "complex" else real()).astype(dtype.numpy)


@dataclass(frozen=True)
class Subject:
    device: Device
    mainloop: str
    atom: str | None
    """Set where a mainloop has several shapes."""

    @property
    def dtype(self) -> DType:
        """The type that most cases use."""
        return F32 if self.kernel(F32, F32) else BF16

    @property
    def is_first(self) -> bool:
        return self == subjects(self.device)[0]

    def kernel(self, a: DType, b: DType, precision: str = "ieee") -> Config | None:
        """One tile and block for these types, so that cases share a few compiled kernels; None if they are refused."""
        return _pinned(self, a, b, precision)

    def config(self, a: DType, b: DType, precision: str = "ieee", overrides: Config | None = None) -> Config:
        kernel = self.kernel(a, b, precision)
        assert kernel is not None
        return replace(kernel, **(overrides.given() if overrides else {}))

    def put(self, values: Any, dtype: DType | None = None, layout: Layout = ROWS) -> Any:
        return Guarded(np.asarray(values).astype((dtype or self.dtype).numpy), layout, self.device).array

    def room(self, shape: tuple[int, ...], dtype: DType = F32, layout: Layout = ROWS) -> Guarded:
        return Guarded(np.empty(shape, dtype.numpy), layout, self.device, poisoned=True)

    def multiply(
        self, a: Any, b: Any, out: Guarded, what: str, overrides: Config | None = None, **keywords: Any
    ) -> Array:
        config = self.config(as_dtype(a.dtype), as_dtype(b.dtype), keywords.get("precision", "ieee"), overrides)
        gemm(a, b, out=out.array, config=config, **keywords)
        return out.read(f"{self}, {what}")

    def expect(self, what: str, expected: Any, a: Any, b: Any, out: Guarded, **keywords: Any) -> None:
        require_equal(self.multiply(a, b, out, what, **keywords), expected, f"{self}, {what}")

    def check(self, case: Case) -> Array:
        try:
            return self._check(case)
        except Failure as failure:
            failure.case = case
            raise

    def _check(self, case: Case) -> Array:
        a_type, b_type = case.types or (self.dtype, self.dtype)
        out_type, generator = case.out_type or product_type(a_type, b_type), np.random.default_rng(case.seed)
        a = sample(generator, (*case.batches[0], case.m, case.k), a_type, case.exact)
        b = sample(generator, (*case.batches[1], case.k, case.n), b_type, case.exact)
        shape = (*np.broadcast_shapes(*case.batches), case.m, case.n)
        c = sample(generator, shape, out_type, case.exact) if case.beta else None

        found = self.multiply(
            self.put(a, a_type, case.layouts[0]),
            self.put(b, b_type, case.layouts[1]),
            self.room(shape, out_type, case.layouts[2]),
            str(case),
            case.overrides,
            c=None if c is None else self.put(c, out_type, case.layouts[2]),
            alpha=case.alpha,
            beta=case.beta,
            precision=case.precision,
        )
        what = f"{self}, {case}, {self.config(a_type, b_type, case.precision)}"
        if not case.exact and not out_type.is_inexact:
            require_equal(found, a.astype(out_type.numpy) @ b.astype(out_type.numpy), what)  # NumPy's sums wrap too
            return found
        reference = Reference.of(a, b, case.alpha, 0 if c is None else case.beta * wide(c))
        if case.exact:
            require_equal(found, reference.value, what)
        else:
            reference.check(
                found, widened(product_type(a_type, b_type)), out_type, what, self._units(a_type, b_type, case)
            )
        return found

    def _units(self, a: DType, b: DType, case: Case) -> str:
        if self.mainloop == "universal":
            return "exact"
        return "fp8" if a in FP8 and b in FP8 else case.precision if promote(a, b) is F32 else "exact"

    def __str__(self) -> str:
        return "-".join(filter(None, (str(self.device), self.mainloop, self.atom)))


@cache
def _pinned(subject: Subject, a: DType, b: DType, precision: str) -> Config | None:
    family = Config(mainloop=subject.mainloop, atom=subject.atom, split_k=1)
    specs = (TensorSpec((2048, 2048), a), TensorSpec((2048, 2048), b))
    try:
        best: Any = Plan(gemm, specs, {"config": family, "device": subject.device, "precision": precision}, None).config
    except (ConfigError, ArgumentTypeError):
        return None
    # A CPU's tile would take large cases to cross its edges.
    rows, cols = (
        side if side <= 256 else 128 // block * block for side, block in zip(best.tile, best.block, strict=False)
    )
    packs = best.loaders if best.loaders == ("pack", "pack") else None
    block = best.block if subject.mainloop == "universal" else None
    return replace(family, tile=(rows, cols, best.tile[2]), block=block, loaders=packs)


def subjects(device: Device) -> list[Subject]:
    mainloops = device.plugin.mainloops(device.target)
    found = [Subject(device, each.name, each.atom_names[0] if each.name == "universal" else None) for each in mainloops]
    return [subject for subject in found if subject.kernel(F32, F32) or subject.kernel(BF16, BF16)]
