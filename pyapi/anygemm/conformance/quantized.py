"""Checks of products with quantised operands. The weights are worked out here, apart from any kernel or layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygemm import CollectiveBuilder, Config, Device, Plan, Quantized, gemm, grouped_gemm, pack, quantize
from anygemm.plugin import DType, slice_count
from anygemm_builder.model.dtypes import BF16, E4M3, E5M2, E8M0, F16, F32, U8
from anygemm_builder.model.quantized import ELEMENTS, FORMATS

from .accuracy import Array, limits, require, require_equal, wide
from .guarded import COLUMNS
from .subject import Skipped, Subject, sample

_TABLE = (-9, -7, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 11, 13)


@dataclass(frozen=True)
class Kind:
    """A kind of quantised array. Its weights are small and have few bits, so that their products are exact."""

    element: str
    block: tuple[int, int] = (1, 32)
    scale: DType = F32
    zero: DType | None = None
    offset: DType | None = None
    global_scale: float | None = None
    reordered: bool = False

    def draw(self, device: Device, shape: tuple[int, ...], seed: int = 0) -> tuple[Any, Array]:
        """Makes one on a device, and returns its weights too."""
        generator, (*batch, rows, cols) = np.random.default_rng(seed), shape
        codes, values = self._codes(generator, shape)
        block_of_row, block_of_col = np.arange(rows) // self.block[0], np.arange(cols) // self.block[1]
        g_idx = generator.permutation(block_of_col) if self.reordered else None
        grid = (*batch, block_of_row[-1] + 1, block_of_col[-1] + 1)
        planes = {"scale": generator.choice([0.5, 1, 2], grid).astype(self.scale.numpy)}
        for name, dtype in (("zero", self.zero), ("offset", self.offset)):
            if dtype:
                planes[name] = generator.integers(0, 16, grid).astype(dtype.numpy)

        def spread(name: str) -> Any:
            if name not in planes:
                return 0
            return wide(planes[name])[..., block_of_row, :][..., block_of_col if g_idx is None else g_idx]

        weights = (values - spread("zero")) * spread("scale") * (self.global_scale or 1) + spread("offset")
        options: dict[str, Any] = {
            "block": self.block,
            "global_scale": self.global_scale,
            "g_idx": g_idx,
            "shape": shape,
        }
        array = Quantized(codes, element=_TABLE if self.element == "table" else self.element, **planes, **options)
        return pack(array, device), weights

    def _codes(self, generator: np.random.Generator, shape: tuple[int, ...]) -> tuple[Array, Array]:
        if self.element in ("table", "e2m1"):
            codes = generator.integers(0, 16, shape)
            return codes, np.array(_TABLE if self.element == "table" else ELEMENTS["e2m1"].table)[codes]
        if self.element in ("e4m3fn", "e5m2"):
            values = generator.integers(-6, 7, shape)
            return values.astype((E4M3 if self.element == "e4m3fn" else E5M2).numpy), values
        count = 1 << ELEMENTS[self.element].bits
        values = generator.integers(0, count, shape) - count // 2 * self.element.startswith("int")
        return values, values


_GPTQ = Kind("uint4", (1, 128), F16, zero=U8)
KINDS = (
    Kind("int4"),
    Kind("uint4", (1, 32), F16, offset=F16),
    Kind("uint8", (1, 64), BF16, zero=F32),
    Kind("int8", (1, 16)),
    Kind("table", (1, 64)),
    Kind("e2m1", (1, 16), E4M3, global_scale=0.25),
    Kind("e4m3fn", (128, 128)),
    Kind("e5m2", (1, 32), E8M0),
    Kind("int4", (3, 7)),
    replace(_GPTQ, reordered=True),
)


def require_close(found: Array, a: Array, b: Array, dtype: DType, precision: str, what: str) -> None:
    """The documented bound: the usual one, two roundings of each weight to `dtype`, and perhaps `a` in 8 bits."""
    a, b, eps = wide(a), wide(b), limits(dtype)[0]
    expected, magnitude = a @ b, abs(a) @ abs(b)
    bound = ((a.shape[-1] + 8) * limits(F32)[0] + eps) * magnitude + eps * abs(expected)
    allowed = 4 * a.shape[-1] ** 0.5 * limits(F32)[0] + 2 * eps
    if precision == "int8":
        bound, allowed = bound + abs(a).max(-1, keepdims=True) / 254 * abs(b).sum(-2), allowed + 0.01
    error = abs(wide(found) - expected)
    require(error <= bound, found, expected, what)
    require(np.linalg.norm(error) <= allowed * np.linalg.norm(expected), found, expected, f"{what}, as a whole")


def _configs(subject: Subject, operation: Any, *operands: Any, **keywords: Any) -> Iterator[Config]:
    """The best config of each kind that the subject's mainloop has for a call, the best first."""
    problem, seen = Plan(operation, operands, keywords, None).problem, set()
    candidates: list[Any] = CollectiveBuilder(subject.device.target, [subject.mainloop]).candidates(problem)
    if candidates[0].refusal:
        raise Skipped(candidates[0].refusal)
    for config in (each.config for each in candidates if not each.refusal):
        kind = config.atom, config.loaders[1], config.swap, slice_count(problem.k, config.tile[2], config.split_k) > 1
        kind += (config.store, min(64, config.tile[0])) if subject.device.kind == "gpu" else ()
        if kind not in seen:
            seen.add(kind)
            yield config


def _expect(subject: Subject, what: object, expected: Array, a: Any, b: Any, run: Any = gemm, **keywords: Any) -> None:
    out = subject.room(expected.shape)
    config = next(_configs(subject, run, a, b, out=out.array, **keywords))
    subject.expect(f"{expected.shape} with {what}", expected, a, b, out, run, config=config, **keywords)


def _activations(subject: Subject, *shape: int) -> Array:
    return sample(np.random.default_rng(1), shape, subject.dtype)


def zeros_and_edges(subject: Subject) -> None:
    """Multiplies by 4-bit weights with zeros, on extents that end inside a tile, a block and a word."""
    for m, n, k in ((5, 141, 603), (5, 16, 129), (5, 1, 131), (133, 141, 603)):
        x, (q, w) = _activations(subject, m, k), _GPTQ.draw(subject.device, (n, k))
        _expect(subject, _GPTQ, wide(x) @ w.T, subject.put(x), q.T)
    _rounded(subject, _GPTQ, "int8")


def formats(subject: Subject) -> None:
    """Takes each kind of code, and each kind of factor."""
    for index, kind in enumerate(KINDS):
        x, (q, w) = _activations(subject, (3, 133)[index % 2], 603), kind.draw(subject.device, (141, 603))
        _expect(subject, kind, wide(x) @ w.T, subject.put(x), q.T)


def candidates(subject: Subject) -> None:
    """Runs the best config of each kind. The best is also run on bf16, and where the activations may be rounded."""
    _rounded(subject, _GPTQ, "ieee", every_kind=True)
    _rounded(subject, Kind("uint8", (1, 32), zero=U8, offset=F32), "int8")
    if subject.takes(BF16):
        _rounded(subject, Kind("int8", (1, 64)), "ieee", dtype=BF16, m=301)


def _rounded(
    subject: Subject, kind: Kind, precision: str, every_kind: bool = False, dtype: DType | None = None, m: int = 21
) -> None:
    """Multiplies activations whose products are not exact."""
    dtype, (q, w) = dtype or subject.dtype, kind.draw(subject.device, (88, 2251))
    x = sample(np.random.default_rng(2), (m, 2251), dtype, exact=False)
    operands, out = (subject.put(x, dtype), q.T), subject.room((m, 88))
    configs = list(_configs(subject, gemm, *operands, out=out.array, precision=precision))
    for config in configs if every_kind else configs[:1]:
        gemm(*operands, out=out.array, precision=precision, config=config)
        require_close(out.read(str(config)), x, w.T, dtype, precision, f"{kind}, {config}")


def positions(subject: Subject) -> None:
    """Has the quantised operand as `a`, and has its blocks run across K, on either side."""
    q, w = _GPTQ.draw(subject.device, (77, 269))
    x, y = _activations(subject, 269, 37), _activations(subject, 37, 77)
    _expect(subject, "q @ x", w @ wide(x), q, subject.put(x, layout=COLUMNS))
    _expect(subject, "y @ q", wide(y) @ w, subject.put(y), q)
    _expect(subject, "q.T @ y.T", w.T @ wide(y).T, q.T, subject.put(y.T))


def both(subject: Subject) -> None:
    """Has two quantised operands: with scales for blocks, with scales for rows, and of different kinds."""
    for left, right in (
        (Kind("e4m3fn", (1, 128)), Kind("e4m3fn", (128, 128))),
        (Kind("int8", (1, 128)), Kind("int8", (1, 128), F16)),
        (Kind("int8", (1, 1000)), Kind("int8", (1, 1000))),
        (Kind("e4m3fn", (1, 32), E8M0), Kind("e2m1", (1, 32), E8M0)),
    ):
        (a, x), (b, w) = left.draw(subject.device, (133, 397), seed=1), right.draw(subject.device, (269, 397))
        _expect(subject, (left, right), x @ w.T, a, b.T)


def stacks(subject: Subject) -> None:
    """Multiplies a batch with an epilogue, and a stack of experts with gathered rows."""
    (q, w), x, bias = _GPTQ.draw(subject.device, (3, 45, 269)), _activations(subject, 3, 19, 269), np.arange(45)
    fused = {"bias": subject.put(bias, F32), "epilogue": "relu"}
    _expect(subject, "a batch", np.maximum(wide(x) @ w.swapaxes(1, 2) + bias, 0), subject.put(x), q.T, **fused)
    ends, picks = np.array([40, 40, 57]), np.random.default_rng(3).integers(0, 19, 57)
    expected = np.einsum("tk,tnk->tn", wide(x[0])[picks], w[np.searchsorted(ends, np.arange(57), "right")])
    _expect(subject, "experts", expected, subject.put(x[0]), q.T, grouped_gemm, offsets=ends, gather=picks)


def conversions(subject: Subject) -> None:
    """Quantises on the device. Each value must get the nearest weight that its block's scale allows."""
    if not subject.is_first:
        raise Skipped("it uses no mainloop, so only a device's first subject has it")
    values = sample(np.random.default_rng(4), (2, 37, 301), BF16, exact=False)
    for format in FORMATS:
        q = quantize(subject.put(values, BF16), format)
        parts, found = q.arguments(), q.dequantize().numpy()
        scale = np.repeat(parts["scale"].astype(np.float32), parts["block"][1] or 301, -1)[..., :301]
        scale = scale * parts["global_scale"][:, None, None] if "global_scale" in parts else scale
        choices = _values_of(parts["element"]) * scale[..., None]
        nearest = abs(wide(choices) - wide(values)[..., None]).min(-1)
        require_equal(
            (choices == found[..., None]).any(-1), True, f"whether each {format} weight is a code times a scale"
        )
        require(abs(found - wide(values)) <= nearest + 2e-5 * scale, found, wide(values), f"quantising to {format}")
        require(abs(found - wide(values)) <= 0.26 * abs(wide(values)).max(), found, wide(values), f"{format}'s scales")


def _values_of(name: str) -> Array:
    element = ELEMENTS[name]
    if element.is_integer:
        return np.arange(-element.largest, element.largest + 1, dtype=np.float32)
    every = np.array(element.table or np.arange(256, dtype=np.uint8).view(E4M3.numpy), np.float32)
    return every[np.isfinite(every)]
