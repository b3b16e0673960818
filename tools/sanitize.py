"""Every operation on edge shapes, for a sanitizer to watch. Arrays have their exact size, with no guard bytes.

python tools/sanitize.py          on the first CUDA device, under compute-sanitizer's memcheck and racecheck
python tools/sanitize.py DEVICE   just the sweep
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

import anygemm as ag
from anygemm_builder.model.dtypes import as_dtype

SM90 = {"mainloop": "sm90", "tile": (128, 128, 64), "repack": (False, False)}
CUDA_KERNELS = [
    ("f32", {"mainloop": "universal", "tile": (64, 64, 16)}),
    ("f16", {"mainloop": "sm80", "tile": (128, 128, 64), "repack": (False, False)}),
    ("f16", SM90 | {"schedule": "cooperative", "cluster": (1, 1)}),
    ("f16", SM90 | {"schedule": "pingpong", "cluster": (2, 1), "repack": (True, True)}),
    ("f64", {"mainloop": "sm80", "tile": (64, 64, 32)}),
    ("int8", {"mainloop": "sm90", "tile": (64, 64, 128)}),
]
# Aligned for TMA, for narrow asynchronous copies, and for neither. The last has several tiles for each block.
CUDA_SHAPES = [(136, 72, 200), (130, 126, 66), (127, 129, 135), (1, 3, 5), (2184, 2056, 8)]


def plain(device, dtype, config, m, n, k):
    generator = np.random.default_rng(0)
    for order in "CF":
        a, b, bias = (generator.integers(-2, 3, each).astype(dtype, order=order) for each in ((m, k), (k, n), (n,)))
        result = ag.gemm(a, b, bias=bias, device=device, config=ag.Config(**config, split_k=1 + (order == "F")))
        np.testing.assert_array_equal(result, a.astype(float) @ b + bias, err_msg=f"{m}x{n}x{k}, {config}")


def others(device, dtype, config, m, n, k):
    generator, free = np.random.default_rng(1), config.keys() - {"repack", "cluster"}
    where = {"device": device, "config": ag.Config(**{name: config[name] for name in free})}
    a, b = (generator.integers(-2, 3, each).astype(dtype) for each in ((m, k), (2, k, n)))
    rows, expected = generator.integers(0, m, m), a.astype(float) @ b[1]
    lists = [[ag.to_device(each, device)] for each in (a, b[1])]
    np.testing.assert_array_equal(ag.grouped_gemm(*lists, **where)[0].numpy(), expected)
    for deterministic in (False, True):
        out, indices = np.zeros((m, n), np.float32), {"offsets": [0, m], "gather": rows, "scatter": rows}
        ag.grouped_gemm(a, b, **indices, out=out, accumulate=True, deterministic=deterministic, **where)
        np.testing.assert_array_equal(out, expected * np.bincount(rows, minlength=m)[:, None])
    assert (ag.nearest(a, a, **where).distances == 0).all()
    found = ag.conv(a[None], np.ascontiguousarray(b.transpose(2, 0, 1)), padding=1, **where)
    np.testing.assert_array_equal(found[0, 0], expected[0])


def stencils(device):
    x = np.random.default_rng(2).integers(-2, 3, (1, 37, 45, 21)).astype(np.float32)
    assert ag.convolve2d(x[0, 0].copy(), np.ones((2, 5), np.float32), device=device).sum() == 10 * x[0, 0].sum()
    depthwise = {"groups": 21, "padding": 1, "config": ag.Config(atom="channels")}
    assert ag.conv(x, np.ones((21, 2, 2, 1), np.float32), **depthwise, device=device).sum() == 4 * x.sum()


def sweep(name, threads=1):
    device = ag.to_device(np.zeros(1), name).device
    kernels, shapes = [("f32", {"mainloop": "universal"})], [(67, 45, 71)]
    if device.backend == "cuda":
        kernels = [
            each for each in CUDA_KERNELS if device.target.architecture == "sm90" or each[1]["mainloop"] != "sm90"
        ]
        shapes = CUDA_SHAPES
    jobs = [(stencils, device)]
    for (index, (dtype, config)), shape in product(enumerate(kernels), shapes):
        wanted = [plain] + [others] * (index < 4 and shape in shapes[:3:2])
        jobs += [(each, device, as_dtype(dtype).numpy, config, *shape) for each in wanted]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job: job[0](*job[1:]), jobs))
    print("swept", device)


def under_compute_sanitizer():
    sweep("cuda:0", os.cpu_count())  # fills the kernel cache, as compiling is slow under the sanitizer
    command = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=10", "--show-backtrace=no"]
    runs = [
        subprocess.Popen([*command, f"--tool={tool}", sys.executable, __file__, "cuda:0"])
        for tool in ("memcheck", "racecheck")
    ]
    return max([abs(run.wait()) for run in runs])


if __name__ == "__main__":
    sys.exit(sweep(sys.argv[1]) if sys.argv[1:] else under_compute_sanitizer())
