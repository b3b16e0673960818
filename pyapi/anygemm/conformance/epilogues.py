"""Checks of epilogues. The accumulators are exact here, and the references do not use the tracer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm import epilogue as ep
from anygemm import gemm
from anygemm_builder.model.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, F64, I8, I32, U8, DType

from .accuracy import Array, limits, require, require_equal, wide
from .guarded import COLUMNS, ROWS
from .subject import Subject, sample


def _require_close(found: Array, expected: Array, tolerance: Any, what: str) -> None:
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype)
        same = (found == rounded) | (np.isnan(found) & np.isnan(expected))
        require(same | (abs(wide(found) - expected) <= tolerance), found, expected, what)


def known_cases(subject: Subject) -> None:
    put, room = subject.put, subject.room
    sigmoid, tanh = 1 / (1 + math.exp(-1)), math.tanh(1)
    for shape, axis, layout in (((2, 130), -1, ROWS), ((130, 2), -2, ROWS), ((2, 130), -1, COLUMNS)):
        a, b, bias = put(np.zeros((shape[0], 8))), put(np.ones((8, shape[1]))), put(np.ones(shape[1]), F32)

        def gates(acc: Any, split: Any, axis: int = axis) -> Any:
            return ep.regions(acc, [split], [ep.sigmoid, ep.tanh], axis=axis)

        for split in (3, 0, 64, 129, 1000):
            out, what = room(shape, F32, layout), f"regions at {split} along axis {axis} of {shape}, {layout}"
            keywords = {"bias": bias, "epilogue": gates, "epilogue_inputs": {"split": split}}
            gemm(a, b, out=out.array, config=subject.config(), **keywords)
            _require_close(out.read(what), np.where(np.indices(shape)[axis] < split, sigmoid, tanh), 3e-7, what)

    halves, ones = put(np.repeat([[1, -1]], 4096, axis=1)), put(np.ones((8192, 8)))
    once = {"bias": put(np.ones(8), F32), "epilogue": "relu", "config": subject.config(split_k=4)}
    subject.expect("ReLU after a split K", 1, halves, ones, room((1, 8)), **once)

    a, b = put(np.ones((4, 3))), put(np.ones((3, 4)))
    reuses = [(lambda acc: acc, 3), (lambda acc: acc * acc, 9), (lambda acc: (t := acc + 1) + t, 8)]
    for function, expected in reuses:
        subject.expect("a value that is used twice", expected, a, b, room((4, 4)), epilogue=function)

    def scaled(acc: Any) -> Any:
        return acc * captured

    for captured in (2, 5):
        subject.expect("a captured variable that changed", 3 * captured, a, b, room((4, 4)), epilogue=scaled)
    _inputs_and_coordinates(subject)
    _stores(subject)


def _inputs_and_coordinates(subject: Subject) -> None:
    generator, (count, m, n, k) = np.random.default_rng(4), (3, 77, 141, 24)
    a, b = sample(generator, (count, m, k), subject.dtype), sample(generator, (k, n), subject.dtype)
    shapes = {"rows": ((m, 1), F16), "cols": ((n,), I8), "whole": ((count, m, n), BF16), "keep": ((m, n), BOOL)}
    values = {name: sample(generator, shape, dtype) for name, (shape, dtype) in shapes.items()}

    def function(acc: Any, rows: Any, cols: Any, whole: Any, keep: Any, shift: Any) -> Any:
        return ep.where(keep, whole, acc * rows * cols) + shift, ep.batch * 1_000_000 + ep.row * 1000 + ep.col

    scaled = wide(a) @ wide(b) * wide(values["rows"]) * values["cols"]
    expected = np.where(values["keep"], wide(values["whole"]), scaled) + 0.5
    batch, row, col = np.indices((count, m, n))
    for layout in (ROWS, COLUMNS):
        inputs = {name: subject.put(values[name], dtype) for name, (_, dtype) in shapes.items()} | {"shift": 0.5}
        outs = subject.room((count, m, n), F32, layout), subject.room((count, m, n), I32)
        arrays, config = tuple(out.array for out in outs), subject.config()
        gemm(subject.put(a), subject.put(b), epilogue=function, epilogue_inputs=inputs, out=arrays, config=config)
        outs[0].require(expected, f"epilogue inputs, {layout}")
        outs[1].require(batch * 1_000_000 + row * 1000 + col, f"coordinates, {layout}")


def _through(subject: Subject, function: Any, x: Array, dtype: DType, out_types: tuple[DType, ...]) -> list[Array]:
    """Passes any values through an epilogue, as the `c` of a product of zeros."""
    rows, cols = x.shape
    a, b = subject.put(np.zeros((rows, 16))), subject.put(np.zeros((16, cols)))
    outs = [subject.room(x.shape, each) for each in out_types]
    gemm(a, b, c=subject.put(x, dtype), epilogue=function, out=tuple(y.array for y in outs), config=subject.config())
    return [out.read(f"an epilogue on {dtype}") for out in outs]


def _whole_range(dtype: DType) -> Array:
    info, generator = np.finfo(dtype.numpy), np.random.default_rng(5)
    special = [0, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 1, 0.5]
    everywhere = np.exp2(generator.uniform(info.minexp - 10, info.maxexp - 1, 1016))
    moderate, large = np.linspace(0, 12, 2048), np.linspace(12, 0.8 * info.maxexp, 1024)
    magnitudes = np.concatenate([special, everywhere, moderate, large])
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy).reshape(64, 128)


def _stores(subject: Subject) -> None:
    x = np.concatenate([_whole_range(F32), np.arange(-512, 512, dtype=np.float32).reshape(8, 128) / 2])
    types = (F16, BF16, E4M3, E5M2, I8, U8, I32)
    for dtype, found in zip(types, _through(subject, lambda acc: (acc,) * len(types), x, F32, types), strict=True):
        expected = x
        if dtype.is_integer:
            expected = np.clip(np.nan_to_num(np.rint(wide(x))), np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        with np.errstate(all="ignore"):
            require_equal(found, expected, f"a store as {dtype}")


def _references(x: Array) -> dict[str, tuple[Array, Any]]:
    """Gives each function's value, and the argument of any exponential inside it, whose rounding error it inherits."""
    erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
    inner = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)

    def gated(weight: Array) -> Array:
        return np.where(weight == 0, 0, x * weight)

    return {
        "relu": (np.where(x < 0, 0, x), 0),
        "leaky_relu": (np.where(x < 0, 0.01 * x, x), 0),
        "sigmoid": (1 / (1 + np.exp(-x)), x),
        "silu": (gated(1 / (1 + np.exp(-x))), x),
        "gelu": (gated(erfc(-x / math.sqrt(2)) / 2), x * abs(x)),
        "gelu_tanh": (gated(1 / (1 + np.exp(-inner))), 2 * inner),
        "tanh": (np.tanh(x), 0),
        "erf": (erf(x), 0),
        "exp": (np.exp(x), 0),
        "log": (np.log(x), 0),
        "sqrt": (np.sqrt(x), 0),
    }


def activations(subject: Subject) -> None:
    """Each function must be within a few units in the last place, from the smallest float to the largest."""
    for dtype in (F32, F64) if subject.device.target.f64 and subject.mainloop.name == "universal" else (F32,):
        x = _whole_range(dtype)
        with np.errstate(all="ignore"):
            references = _references(wide(x))
        functions = [getattr(ep, name) for name in references]

        def each_function(acc: Any, functions: Any = functions) -> Any:
            return tuple(function(acc) for function in functions)

        results = _through(subject, each_function, x, dtype, (dtype,) * len(functions))
        for found, (name, (expected, exponent)) in zip(results, references.items(), strict=True):
            amplified = 8 + 2 * np.clip(np.nan_to_num(-np.asarray(exponent)), 0, 800)
            flushed = 4000 * float(np.finfo(dtype.numpy).tiny) if np.ndim(exponent) else limits(dtype)[1]
            tolerance = np.nan_to_num(amplified * limits(dtype)[0] * abs(expected), posinf=0) + flushed
            _require_close(found, expected, tolerance, f"{name} in {dtype}")


_FORMS: list[Callable[[Any, dict[str, Any], Any, Any], Any]] = [
    lambda xp, leaves, x, y: x + y,
    lambda xp, leaves, x, y: x - y * 0.5,
    lambda xp, leaves, x, y: xp.tanh(x) * xp.clip(y, -1, 1),
    lambda xp, leaves, x, y: x / (1 + y * y),
    lambda xp, leaves, x, y: xp.minimum(x, y) + xp.maximum(-x, 0),
    lambda xp, leaves, x, y: xp.exp(-abs(x)) + xp.log(1 + abs(y)),
    lambda xp, leaves, x, y: xp.sqrt(1 + x**2) - y,
    lambda xp, leaves, x, y: xp.where((leaves["x"] + leaves["acc"] > 1) & ~(leaves["col"] % 3 == 1), x, y),
    lambda xp, leaves, x, y: xp.where((leaves["col"] < 70) | (leaves["row"] // 8 == 2), xp.tanh(x), y),
]
"""Ways to join two expressions, written for `ep` or NumPy as `xp`. None amplifies an error, or branches on one."""


def _random_expression(xp: Any, leaves: dict[str, Any], generator: np.random.Generator, depth: int = 3) -> Any:
    if depth == 0:
        name = generator.choice(["acc", "acc", "x", "row", "col", "number"])
        return generator.integers(-8, 9).item() / 4 if name == "number" else leaves[name] / 64
    x, y = (_random_expression(xp, leaves, generator, depth - 1) for _ in range(2))
    return _FORMS[generator.integers(len(_FORMS))](xp, leaves, x, y)


def random_expressions(subject: Subject) -> None:
    """One seed builds the same three expressions twice: as an epilogue, and in NumPy."""
    generator, (m, n, k) = np.random.default_rng(6), (67, 139, 16)
    a, b, x = (sample(generator, shape, subject.dtype) for shape in ((m, k), (k, n), (m, n)))

    def expressions(xp: Any, **leaves: Any) -> tuple[Any, ...]:
        choices = np.random.default_rng(seed)
        return tuple(_random_expression(xp, leaves, choices) + leaves["x"] for _ in range(3))

    for seed in range(3):
        results = gemm(
            subject.put(a),
            subject.put(b),
            epilogue=lambda acc, x: expressions(ep, acc=acc, x=x, row=ep.row, col=ep.col),
            epilogue_inputs={"x": subject.put(x)},
            out_dtype=F32,
            config=subject.config(),
        )
        row, col = np.indices((m, n))
        references = expressions(np, acc=wide(a) @ wide(b), x=wide(x), row=row, col=col)
        for result, expected in zip(results, references, strict=True):
            _require_close(result.numpy(), expected, 1e-5, f"random expressions {seed}")
