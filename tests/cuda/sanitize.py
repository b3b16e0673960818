"""Runs edge shapes on every CUDA mainloop under compute-sanitizer: `python tests/cuda/sanitize.py`.

Arrays are allocated at their exact size, with no guard bytes, so that memcheck sees any access past an edge.
"""

import subprocess
import sys
from itertools import product

import numpy as np

import anygemm as ag
from anygemm_builder.dtypes import as_dtype

SM90 = {"mainloop": "sm90", "tile": (128, 128, 64), "repack": (False, False)}
KERNELS = [
    ("f32", {"mainloop": "universal", "tile": (64, 64, 16)}),
    ("f16", {"mainloop": "sm80", "tile": (128, 128, 64), "repack": (False, False)}),
    ("f64", {"mainloop": "sm80", "tile": (64, 64, 32)}),
    ("f16", SM90 | {"schedule": "cooperative", "cluster": (1, 1)}),
    ("f16", SM90 | {"schedule": "pingpong", "cluster": (2, 1), "repack": (True, True)}),
    ("int8", {"mainloop": "sm90", "tile": (64, 64, 128)}),
]
# Aligned for TMA, for narrow asynchronous copies, and for neither. The last has several tiles for each block.
SHAPES = [(136, 72, 200), (130, 126, 66), (127, 129, 135), (1, 3, 5), (2184, 2056, 8)]


def sweep():
    generator, device = np.random.default_rng(0), ag.devices("cuda")[0]
    for (dtype, fields), (m, n, k), order in product(KERNELS, SHAPES, "CF"):
        if fields["mainloop"] == "sm90" and device.target.architecture != "sm90":
            continue
        shapes = (m, k), (k, n), (n,)
        a, b, bias = (generator.integers(-2, 3, each).astype(as_dtype(dtype).numpy, order=order) for each in shapes)
        config = ag.Config(**fields, split_k=2 if order == "F" else 1)
        result = ag.gemm(a, b, bias=bias, device=device, config=config)
        np.testing.assert_array_equal(result, a.astype(float) @ b + bias, err_msg=f"{m}x{n}x{k}, {config}")

    for (dtype, fields), shape in product(KERNELS[:2] + KERNELS[3:5], SHAPES[:4]):
        if fields["mainloop"] != "sm90" or device.target.architecture == "sm90":
            config = ag.Config(**{name: value for name, value in fields.items() if name not in ("repack", "cluster")})
            other_operations(generator, as_dtype(dtype).numpy, *shape, device=device, config=config)
    image = generator.integers(-2, 3, (67, 131)).astype(np.float32)
    assert ag.convolve2d(image, np.ones((3, 17), np.float32), device=device).sum() == 51 * image.sum()


def other_operations(generator, dtype, m, n, k, **placement):
    a, b = (generator.integers(-2, 3, each).astype(dtype) for each in ((m, k), (2, k, n)))
    rows, product = generator.integers(0, m, m), a.astype(float) @ b[1]
    on_device = [[ag.to_device(each, placement["device"])] for each in (a, b[1])]
    np.testing.assert_array_equal(ag.grouped_gemm(*on_device, **placement)[0].numpy(), product)
    for deterministic in (False, True):
        out, indices = np.zeros((m, n), np.float32), {"offsets": [0, m], "gather": rows, "scatter": rows}
        ag.grouped_gemm(a, b, **indices, out=out, accumulate=True, deterministic=deterministic, **placement)
        np.testing.assert_array_equal(out, product * np.bincount(rows, minlength=m)[:, None])
    assert (ag.nearest(a, a, **placement).distances == 0).all()
    found = ag.conv(a[None], np.ascontiguousarray(b.transpose(2, 0, 1)), padding=1, **placement)
    np.testing.assert_array_equal(found[0, 0], product[0])


def main():
    sweep()  # fills the kernel cache, as compiling is slow under the sanitizer
    command = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=10", "--show-backtrace=no"]
    runs = [
        subprocess.Popen([*command, f"--tool={tool}", sys.executable, __file__, "sweep"])
        for tool in ("memcheck", "racecheck")
    ]
    return max([abs(run.wait()) for run in runs])


if __name__ == "__main__":
    sys.exit(sweep() if sys.argv[1:] == ["sweep"] else main())
