"""Epilogue stages. Accumulators are exact here, and references are written apart from the tracer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm import epilogue as ep
from anygemm.operations.gemm import gemm
from anygemm_builder.model.config import Config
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
            what = f"regions at {split} along axis {axis} of {shape}, {layout}"
            found = subject.multiply(
                a, b, room(shape, F32, layout), what, bias=bias, epilogue=gates, epilogue_inputs={"split": split}
            )
            _require_close(found, np.where(np.indices(shape)[axis] < split, sigmoid, tanh), 3e-7, f"{subject}, {what}")

    halves, ones = put(np.repeat([[1, -1]], 4096, axis=1)), put(np.ones((8192, 8)))
    once = {"bias": put(np.ones(8), F32), "epilogue": "relu", "overrides": Config(split_k=4)}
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
    a, b = sample(generator, (count, m, k), subject.dtype, True), sample(generator, (k, n), subject.dtype, True)
    shapes = {"rows": ((m, 1), F16), "cols": ((n,), I8), "whole": ((count, m, n), BF16), "keep": ((m, n), BOOL)}
    values = {name: sample(generator, shape, dtype, True) for name, (shape, dtype) in shapes.items()}

    def function(acc: Any, rows: Any, cols: Any, whole: Any, keep: Any, shift: Any) -> Any:
        return ep.where(keep, whole, acc * rows * cols) + shift, ep.batch * 1_000_000 + ep.row * 1000 + ep.col

    expected = (
        np.where(values["keep"], wide(values["whole"]), wide(a) @ wide(b) * wide(values["rows"]) * values["cols"]) + 0.5
    )
    for layout in (ROWS, COLUMNS):
        inputs = {name: subject.put(values[name], dtype) for name, (_, dtype) in shapes.items()} | {"shift": 0.5}
        outs = subject.room((count, m, n), F32, layout), subject.room((count, m, n), I32)
        arrays, config = tuple(out.array for out in outs), subject.config(subject.dtype, subject.dtype)
        gemm(subject.put(a), subject.put(b), epilogue=function, epilogue_inputs=inputs, out=arrays, config=config)
        what = f"{subject}, inputs and coordinates, {layout}"
        require_equal(outs[0].read(what), expected, what)
        require_equal(outs[1].read(what), np.tensordot([1_000_000, 1000, 1], np.indices((count, m, n)), 1), what)


def _through(
    subject: Subject, function: Callable[[Any], Any], x: Array, dtype: DType, out_types: tuple[DType, ...]
) -> list[Array]:
    """Passes any values through an epilogue, as the `c` of a product of zeros."""
    rows, cols = x.shape
    a, b = subject.put(np.zeros((rows, 16))), subject.put(np.zeros((16, cols)))
    outs = [subject.room(x.shape, each) for each in out_types]
    config = subject.config(subject.dtype, subject.dtype)
    gemm(a, b, c=subject.put(x, dtype), epilogue=function, out=tuple(out.array for out in outs), config=config)
    return [out.read(str(subject)) for out in outs]


def _whole_range(dtype: DType) -> Array:
    info, generator = np.finfo(dtype.numpy), np.random.default_rng(5)
    special = [0, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 1, 0.5]
    everywhere = np.exp2(generator.uniform(info.minexp - 10, info.maxexp - 1, 1016))
    magnitudes = np.concatenate(
        [special, everywhere, np.linspace(0, 12, 2048), np.linspace(12, 0.8 * info.maxexp, 1024)]
    )
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy).reshape(64, 128)


def _stores(subject: Subject) -> None:
    x = np.concatenate([_whole_range(F32), np.arange(-512, 512, dtype=np.float32).reshape(8, 128) / 2])
    types = (F16, BF16, E4M3, E5M2, I8, U8, I32)
    for dtype, found in zip(types, _through(subject, lambda acc: (acc,) * len(types), x, F32, types), strict=True):
        expected = x
        if dtype.is_integer:
            expected = np.clip(np.nan_to_num(np.rint(wide(x))), np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        with np.errstate(all="ignore"):
            require_equal(found, expected, f"{subject}, a store as {dtype}")


def _references(x: Array) -> dict[str, tuple[Array, Any]]:
    """Each function's value, and the size of the exponent inside it, whose rounding the result inherits."""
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
    """Within a few units in the last place, from the smallest float to the largest."""
    for dtype in (F32, F64) if subject.device.target.f64 and subject.mainloop == "universal" else (F32,):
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
            _require_close(found, expected, tolerance, f"{subject}, {name} in {dtype}")


def _random_tree(generator: np.random.Generator, depth: int) -> Callable[[Any, dict[str, Any]], Any]:
    """A function of a vocabulary (`ep` or NumPy) and the leaves. It neither amplifies errors nor branches on them."""

    def leaf() -> Callable[[Any, dict[str, Any]], Any]:
        name, number = (
            generator.choice(["acc", "acc", "x", "row", "col", "number"]),
            generator.integers(-8, 9).item() / 4,
        )
        return lambda xp, leaves: leaves[name] / 64 if name != "number" else number

    if depth == 0:
        return leaf()
    left, right, first, second = _random_tree(generator, depth - 1), _random_tree(generator, depth - 1), leaf(), leaf()
    forms: list[Callable[[Any, dict[str, Any], Any, Any], Any]] = [
        lambda xp, v, x, y: x + y,
        lambda xp, v, x, y: x - y * 0.5,
        lambda xp, v, x, y: xp.tanh(x) * xp.clip(y, -1, 1),
        lambda xp, v, x, y: x / (1 + y * y),
        lambda xp, v, x, y: xp.minimum(x, y) + xp.maximum(-x, 0),
        lambda xp, v, x, y: xp.exp(-abs(x)) + xp.log(1 + abs(y)),
        lambda xp, v, x, y: xp.sqrt(1 + x**2) - y,
        lambda xp, v, x, y: xp.where((first(xp, v) + v["acc"] / 64 > second(xp, v)) & ~(v["col"] % 3 == 1), x, y),
        lambda xp, v, x, y: xp.where((v["col"] < 70) | (v["row"] // 8 == 2), xp.tanh(x), y),
    ]
    form = forms[generator.integers(len(forms))]
    return lambda xp, leaves: form(xp, leaves, left(xp, leaves), right(xp, leaves))


def random_expressions(subject: Subject) -> None:
    generator, (m, n, k) = np.random.default_rng(6), (67, 139, 16)
    a, b, x = (sample(generator, shape, subject.dtype, True) for shape in ((m, k), (k, n), (m, n)))
    row, col = np.indices((m, n))
    for seed in range(3):
        trees = [_random_tree(generator, 3) for _ in range(3)]

        def function(acc: Any, x: Any, trees: Any = trees) -> Any:
            return tuple(tree(ep, {"acc": acc, "x": x, "row": ep.row, "col": ep.col}) + x for tree in trees)

        config = subject.config(subject.dtype, subject.dtype)
        results = gemm(
            subject.put(a),
            subject.put(b),
            epilogue=function,
            epilogue_inputs={"x": subject.put(x)},
            out_dtype=F32,
            config=config,
        )
        for tree, result in zip(trees, results, strict=True):
            expected = tree(np, {"acc": wide(a) @ wide(b), "x": wide(x), "row": row, "col": col}) + wide(x)
            _require_close(result.numpy(), expected, 1e-5, f"{subject}, random expressions {seed}")
