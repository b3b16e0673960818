"""Runs every operation on edge shapes, for a sanitizer to watch. Arrays have their exact size, with no guard bytes.

python tools/sanitize.py          on the first CUDA device, under compute-sanitizer's memcheck and racecheck
python tools/sanitize.py DEVICE   just the sweep
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import anygemm as ag
from anygemm.operations.segments import segment_products
from anygemm_builder.model.dtypes import as_dtype

SM90 = {"mainloop": "sm90", "tile": (128, 128, 64), "repack": (False, False)}
CUDA_KERNELS: list[tuple[str, dict[str, Any]]] = [
    ("f32", {"mainloop": "universal", "tile": (64, 64, 16)}),
    ("f16", {"mainloop": "sm80", "tile": (128, 128, 64), "repack": (False, False)}),
    ("f16", SM90 | {"schedule": "cooperative", "cluster": (1, 1)}),
    ("f16", SM90 | {"schedule": "pingpong", "cluster": (2, 1), "repack": (True, True)}),
    ("f32", {"mainloop": "sm90", "tile": (128, 32, 32)}),
    ("complex128", {"mainloop": "sm90", "tile": (16, 8, 64)}),
    ("f64", {"mainloop": "sm80", "tile": (64, 64, 32)}),
    ("int8", {"mainloop": "sm90", "tile": (64, 64, 128)}),
]
# The first three are aligned for TMA, for narrow asynchronous copies, and for neither.
# The last has several tiles for each block.
CUDA_SHAPES = [(136, 72, 200), (130, 126, 66), (127, 129, 135), (1, 3, 5), (2184, 2056, 8)]
SM90_QUANTIZED: list[tuple[str, int, int, dict[str, Any]]] = [
    ("e4m3fn", 128, 130, {}),
    ("nvfp4", 16, 130, {"mainloop": "sm80"}),
    ("nf4", 64, 130, {"mainloop": "sm90", "tile": (128, 128, 128)}),
    ("int8", 128, 5, {"mainloop": "sm90", "tile": (16, 16, 512)}),
]


def plain(device: ag.Device, dtype: Any, config: dict[str, Any], m: int, n: int, k: int) -> None:
    generator = np.random.default_rng(0)
    for arranged, split_k in ((np.ascontiguousarray, 1), (np.asfortranarray, 2)):
        a, b, bias = (arranged(generator.integers(-2, 3, each).astype(dtype)) for each in ((m, k), (k, n), (n,)))
        result = ag.gemm(a, b, bias=bias, device=device, config=ag.Config(**config, split_k=split_k))
        np.testing.assert_array_equal(result, a.astype(complex) @ b + bias, err_msg=f"{m}x{n}x{k}, {config}")


def others(device: ag.Device, dtype: Any, config: dict[str, Any], m: int, n: int, k: int) -> None:
    generator = np.random.default_rng(1)
    fixed = {name: value for name, value in config.items() if name not in ("repack", "cluster")}
    where: dict[str, Any] = {"device": device, "config": ag.Config(**fixed)}
    a, b = (generator.integers(-2, 3, each).astype(dtype) for each in ((m, k), (2, k, n)))
    rows, expected = generator.integers(0, m, m), a.astype(float) @ b[1]
    lists = [[ag.to_device(each, device)] for each in (a, b[1])]
    np.testing.assert_array_equal(ag.grouped_gemm(*lists, **where)[0].numpy(), expected)
    for deterministic in (False, True):
        out = np.zeros((m, n), np.float32)
        indices: dict[str, Any] = {"offsets": [0, m], "gather": rows, "scatter": rows}
        ag.grouped_gemm(a, b, **indices, out=out, accumulate=True, deterministic=deterministic, **where)
        np.testing.assert_array_equal(out, expected * np.bincount(rows, minlength=m)[:, None])
    points = np.ascontiguousarray(b[1].T)
    distances = np.linalg.norm(a.astype(float)[:, None] - points.astype(float), axis=-1)
    np.testing.assert_allclose(ag.nearest(a, points, **where).distances, distances.min(1), rtol=1e-6)
    found = ag.conv(a[None], np.ascontiguousarray(b.transpose(2, 0, 1)), padding=1, **where)
    np.testing.assert_array_equal(found[0, 0], expected[0])


def fused(device: ag.Device, config: dict[str, Any]) -> None:
    """A pair with reductions each way, and a search whose pools fill."""
    generator = np.random.default_rng(5)
    a, b = (generator.integers(-2, 3, each).astype(np.float16) for each in ((137, 24), (2, 24, 648)))
    where: dict[str, Any] = {"device": device, "config": ag.Config(**config)}

    def epilogue(first: Any, second: Any) -> Any:
        return first - second, ag.epilogue.sum(first * second), ag.epilogue.argmax(second, -2)

    expected = ag.epilogue.evaluate(epilogue, *(a.astype(float) @ b))
    for found, each in zip(ag.gemm(a, ag.Pair(*b), epilogue=epilogue, **where), expected, strict=True):
        np.testing.assert_array_equal(found, each)
    for x in (a, a[:2]):
        best = np.sort(x.astype(float) @ b[0])[:, ::-1][:, :9]
        np.testing.assert_array_equal(ag.nearest(x, b[0].T, k=9, metric="inner_product", **where).distances, best)


def even_shares(device: ag.Device) -> None:
    """Stream-K, alone and over a triangle, and windows that TMA loads."""
    values = np.random.default_rng(6).integers(-2, 3, (1100, 96)).astype(np.float32)
    x = ag.to_device(values, device)
    for schedule, atom in product(("stream_k", "triangle"), ("f64_mma", "tf32x3")):
        config = ag.Config(schedule=schedule, atom=atom, tile=(64, 64, 32), split_k=1)
        np.testing.assert_array_equal(ag.gemm(x, x.T, precision="tf32x3", config=config).numpy(), values @ values.T)
    w, config = values[:48].reshape(16, 3, 96), ag.Config(loaders=("tma", "tma"))
    found = ag.conv(values[None], w, config=config, device=device)
    np.testing.assert_array_equal(found[0], np.einsum("pct,ftc->pf", sliding_window_view(values, 3, axis=0), w))


def backward_passes(device: ag.Device) -> None:
    """Several staged outputs; a pass with no K that sums columns; and products over each group's own K."""
    a, b = np.random.default_rng(7).integers(-2, 3, (2, 137, 72)).astype(np.float16)
    x = a.astype(float) @ b[:40].T
    found = ag.gemm(a, b[:40].T, epilogue=lambda acc: (acc, -acc, acc + 1), device=device)
    np.testing.assert_array_equal(found, (x, -x, x + 1))
    found = ag.gemm(a[:, :0], b[:0], bias=a, epilogue=lambda acc: (acc, ag.epilogue.sum(acc, -2)), device=device)
    np.testing.assert_array_equal(found[1], a.sum(0))
    found = segment_products(a, b, offsets=[5, 5, 130], device=device)
    np.testing.assert_array_equal(found[2], a[5:130].astype(float).T @ b[5:130])


def stencils(device: ag.Device) -> None:
    x = np.random.default_rng(2).integers(-2, 3, (1, 37, 45, 21)).astype(np.float32)
    found = ag.convolve2d(x[0, 0].copy(), np.ones((2, 5), np.float32), device=device)
    windows = sliding_window_view(np.pad(x[0, 0], ((1, 1), (4, 4))), (2, 5))
    np.testing.assert_array_equal(found, windows.sum((-2, -1)))
    depthwise: dict[str, Any] = {"groups": 21, "padding": 1, "config": ag.Config(atom="channels")}
    found = ag.conv(x, np.ones((21, 2, 2, 1), np.float32), **depthwise, device=device)
    windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (2, 2), axis=(1, 2))
    np.testing.assert_array_equal(found, windows.sum((-2, -1)))


def new_lengths(device: ag.Device) -> None:
    """Plain calls, whose kernels are planned for more rows than there are. The second weight is packed."""
    generator = np.random.default_rng(3)
    w = generator.integers(-2, 3, (136, 72)).astype(np.float16)
    for m, b in product((300, 257, 258, 40, 33, 1), (w.T, ag.pack(w, device).T)):
        a, c = (generator.integers(-2, 3, (m, width)).astype(np.float16) for width in (72, 136))
        found = ag.gemm(a, b, c=c, device=device)
        np.testing.assert_array_equal(found, a.astype(float) @ w.T + c, err_msg=f"{m} rows")


def quantized(device: ag.Device, format: str, block: int, m: int, config: dict[str, Any]) -> None:
    """Quantises on the device, and multiplies with the codes along K, across it, and on both sides."""
    generator = np.random.default_rng(4)
    x, w, y = (generator.standard_normal(each).astype(np.float16) for each in ((m, 601), (72, 601), (m, 72)))
    a, b = (ag.quantize(ag.to_device(each, device), format, block=block) for each in (x, w))
    left, right = (each.dequantize().numpy() for each in (a, b))
    cases = [(x, b.T, x @ right.T), (y, b, y @ right), (a, b.T, left @ right.T)]
    for first, second, expected in cases[: 1 if config else None]:
        found = ag.gemm(first, second, config=ag.Config(**config), precision="int8", out_dtype="f32")
        np.testing.assert_allclose(found, expected, atol=2, err_msg=f"{m} rows, {format}, {config}")


def sweep(name: str, threads: int | None = 1) -> None:
    device = ag.to_device(np.zeros(1), name).device
    kernels, shapes = [("f32", {"mainloop": "universal"})], [(67, 45, 71)]
    if device.backend == "cuda":
        kernels = [
            each for each in CUDA_KERNELS if device.target.architecture == "sm90" or each[1]["mainloop"] != "sm90"
        ]
        shapes = CUDA_SHAPES
    jobs = [partial(stencils, device), partial(new_lengths, device), partial(quantized, device, "int4", 32, 5, {})]
    jobs += [partial(fused, device, {"mainloop": "universal"}), partial(backward_passes, device)]
    if device.target.architecture == "sm90":
        jobs.append(partial(even_shares, device))
        jobs += [partial(quantized, device, *each) for each in SM90_QUANTIZED]
        jobs += [partial(fused, device, {"mainloop": "sm90", "schedule": each}) for each in ("cooperative", "pingpong")]
    for (dtype, config), shape in product(kernels, shapes):
        arguments = (device, as_dtype(dtype).numpy, config, *shape)
        jobs.append(partial(plain, *arguments))
        if dtype in ("f32", "f16") and shape in shapes[0:3:2]:  # the best aligned shape, and the worst
            jobs.append(partial(others, *arguments))
    with ThreadPoolExecutor(threads) as pool:
        for running in [pool.submit(job) for job in jobs]:
            running.result()
    print("swept", device)


def under_compute_sanitizer() -> int:
    sweep("cuda:0", os.cpu_count())  # fills the kernel cache, as compiling is slow under the sanitizer
    command = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=10", "--show-backtrace=no"]
    runs = [
        subprocess.Popen([*command, f"--tool={tool}", sys.executable, __file__, "cuda:0"])
        for tool in ("memcheck", "racecheck")
    ]
    return max([abs(run.wait()) for run in runs])


if __name__ == "__main__":
    if sys.argv[1:]:
        sweep(sys.argv[1])
    else:
        sys.exit(under_compute_sanitizer())
