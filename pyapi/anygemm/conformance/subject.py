"""One mainloop on one device, and the means to run an operation with it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from anygemm import ArgumentTypeError, CollectiveBuilder, Config, Device, Plan, Target, TensorSpec, gemm
from anygemm.plugin import DType, Mainloop, Problem, as_dtype
from anygemm_builder.model.dtypes import BF16, F16, F32

from .accuracy import Array
from .guarded import ROWS, Guarded, Layout


class Skipped(Exception):
    """A check cannot run on this subject. The message says why."""


def sample(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType, exact: bool = True) -> Array:
    """Draws small integers, whose sums are exact; or else normal floats, or integers from the type's whole range."""

    def real() -> Array:
        if dtype.kind == "bool":
            return generator.random(shape) < 0.1
        if exact:
            return generator.choice([1, 2, 3] if dtype.kind == "uint" else [-3, -2, -1, 1, 2, 3], shape)
        return generator.standard_normal(shape) if dtype.is_inexact else generator.integers(0, 2**64, shape, np.uint64)

    return (real() + 1j * real() if dtype.kind == "complex" else real()).astype(dtype.numpy)


@cache
def large_product(a: DType, b: DType, precision: str = "ieee", b_along_k: bool = False) -> Problem:
    b_spec = TensorSpec((2048, 2048), b, byte_strides=(b.size, 2048 * b.size) if b_along_k else None)
    return Plan(gemm, (TensorSpec((2048, 2048), a), b_spec), {"precision": precision}, Target()).problem


@cache
def pinned(device: Device, mainloop: Mainloop, atom: str | None, problem: Problem) -> Config | str:
    """Fixes the best tile and block for a problem, so that many cases share one kernel. A refusal gives its reason."""
    family = Config(mainloop=mainloop.name, atom=atom, split_k=1)
    try:
        best: Any = CollectiveBuilder(device.target, [mainloop]).candidates(problem, family)[0]
    except ArgumentTypeError as error:
        return str(error)
    if best.refusal:
        return str(best.refusal)
    tile, block, loaders = best.config.tile, best.config.block, best.config.loaders
    # A CPU's tile is cut down, so that small cases cross its edges.
    rows, cols = (tile[axis] if tile[axis] <= 256 else 128 // block[axis] * block[axis] for axis in (0, 1))
    config = replace(family, tile=(rows, cols, tile[2]), loaders=loaders if loaders == ("pack", "pack") else None)
    return replace(config, block=block) if mainloop.name == "universal" else config


@dataclass(frozen=True)
class Subject:
    device: Device
    mainloop: Mainloop
    atom: str | None
    """The atom that most checks use, wherever it takes their types. None leaves the choice to the builder."""
    atoms: tuple[str, ...]
    """The atoms that are tested in every type. A device's first subject also has those of `stencil`."""

    @cached_property
    def dtype(self) -> DType:
        """The type that most cases use: if possible, one that the subject's atom takes."""
        for atom in (self.atom, None):
            for dtype in (F32, BF16, F16):
                if isinstance(pinned(self.device, self.mainloop, atom, large_product(dtype, dtype)), Config):
                    return dtype
        raise Skipped(f"{self.mainloop.name} takes none of f32, bf16 and f16")

    @property
    def is_first(self) -> bool:
        """Whether it is its device's first subject, which also tests the kernels that use no mainloop of its own."""
        return len(self.atoms) > len(self.mainloop.atom_names)

    @property
    def family(self) -> Config:
        """The least config that asks for the subject's mainloop."""
        return Config(mainloop=self.mainloop.name, atom=self.atom if self.mainloop.on_request else None)

    def config(self, a: DType | None = None, b: DType | None = None, precision: str = "ieee", **fields: Any) -> Any:
        """The pinned config for these types, with `fields` changed. It raises `Skipped` if no atom takes them."""
        problem = large_product(a or self.dtype, b or a or self.dtype, precision)
        for atom in (self.atom, *self.mainloop.atom_names):
            if isinstance(found := pinned(self.device, self.mainloop, atom, problem), Config):
                return replace(found, **fields)
        raise Skipped(found)

    def takes(self, dtype: DType, precision: str = "ieee") -> bool:
        return isinstance(pinned(self.device, self.mainloop, None, large_product(dtype, dtype, precision)), Config)

    def filled(self, values: Any, dtype: DType = F32, layout: Layout = ROWS) -> Guarded:
        """Makes a result array that starts with these values."""
        return Guarded(np.asarray(values).astype(dtype.numpy), layout, self.device)

    def room(self, shape: tuple[int, ...], dtype: DType = F32, layout: Layout = ROWS) -> Guarded:
        """Makes a result array that starts as poison."""
        return Guarded(np.empty(shape, dtype.numpy), layout, self.device, poisoned=True)

    def put(self, values: Any, dtype: DType | None = None, layout: Layout = ROWS) -> Any:
        """Copies an input to the device."""
        return self.filled(values, dtype or self.dtype, layout).array

    def expect(self, what: str, expected: Any, a: Any, b: Any, out: Guarded, run: Any = gemm, **keywords: Any) -> None:
        """Runs an operation into `out`, by default with the pinned config, and requires exactly `expected`."""
        if "config" not in keywords:
            types = [as_dtype((each[0] if isinstance(each, list) else each).dtype) for each in (a, b)]
            keywords["config"] = self.config(types[0], types[1], keywords.get("precision", "ieee"))
        run(a, b, out=out.array, **keywords)
        out.require(expected, f"{what}, {keywords['config']}")

    def __str__(self) -> str:
        return "-".join(filter(None, (str(self.device), self.mainloop.name, self.atom)))
