"""Checks that memory stays flat over many calls with changing shapes. It needs PyTorch.

python tools/soak.py DEVICE [--calls 100000] [OPERATION ...]

The first half of the calls fills every cache. It fails if memory grows during the second half.
"""

import argparse
import ctypes
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import anygemm as ag
import anygemm.torch as agt
from anygemm.compilation import in_flight

REPEATS = 5
"""The calls with each shape. That is enough to start the search for a better kernel, and its background compile."""
SAMPLES = 10

Ones = Callable[..., Any]
"""Makes an array of ones, given its extents."""


def gemm(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    return ag.gemm(ones(m, k), ones(k, n), device=device)


def epilogue(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    """The function is a new object each time."""
    return ag.gemm(ones(m, k), ones(k, n), epilogue=lambda acc: ag.epilogue.sum(acc), device=device) / n


def packed(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    return ag.gemm(ones(m, k), ag.pack(ones(k, n), device), device=device)


def quantized(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    return ag.gemm(ones(m, 64), ag.quantize(ones(n + 8 * k, 64), "int8").T) * k / 64


def grouped(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    if m % 2:
        return ag.grouped_gemm([ones(m, k)], [ones(k, n)], device=device)[0]
    return ag.grouped_gemm(ones(m, k), ones(2, k, n), offsets=[m // 2, m], device=device)


def nearest(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    return ag.nearest(ones(m, k), ones(n, k), metric="inner_product", device=device).distances


def conv(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    return ag.conv(ones(1, m, k), ones(n, 2, k), device=device) / 2


def training(ones: Ones, m: int, n: int, k: int, device: ag.Device) -> Any:
    place = "cpu" if device.kind == "cpu" else "cuda"
    x, w = (torch.ones(rows, k, device=place, requires_grad=True) for rows in (m, n))
    y = agt.linear(x, w)
    y.backward(torch.ones_like(y))
    return y.detach()


OPERATIONS = {each.__name__: each for each in (gemm, epilogue, packed, quantized, grouped, nearest, conv, training)}
"""Every element of an operation's result is k."""


class Held(NamedTuple):
    python_blocks: int
    resident_kib: int
    device_kib: int

    @staticmethod
    def now(device: ag.Device) -> "Held":
        wait(list(in_flight._running.values()))
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # returns what a compiler has freed
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        free, total = torch.cuda.mem_get_info() if device.kind != "cpu" else (0, 0)
        return Held(sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE") // 1024, (total - free) // 1024)


def soak(device: ag.Device, names: list[str], calls: int) -> list[Held]:
    """Takes turns at the operations, and at NumPy and PyTorch. There are 32,000 shapes to draw from."""
    generator, place = np.random.default_rng(0), "cpu" if device.kind == "cpu" else "cuda"
    libraries: list[Ones] = [lambda *shape: np.ones(shape, np.float32), lambda *shape: torch.ones(shape, device=place)]
    samples, rounds = [], calls // (SAMPLES * REPEATS * len(names))
    for _ in range(SAMPLES):
        for turn in range(rounds):
            for name in names:
                m, n, k = generator.integers((12, 2, 2), (512, 10, 10)).tolist()
                for _ in range(REPEATS):
                    found = OPERATIONS[name](libraries[turn % 2], m, 8 * n, 8 * k, device)
                lowest = found.numpy().min() if isinstance(found, ag.Array) else found.min()
                assert abs(float(lowest) / (8 * k) - 1) < 1e-3, (name, m, 8 * n, 8 * k)
        samples.append(Held.now(device))
        print(f"{len(samples) * rounds * REPEATS * len(names):7} calls: {samples[-1]}", flush=True)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("operations", nargs="*", metavar="operation", help=", ".join(OPERATIONS))
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    if unknown := set(options.operations) - OPERATIONS.keys():
        parser.error(f"there is no operation {min(unknown)!r}; there are {', '.join(OPERATIONS)}")

    device = ag.to_device(np.zeros(1), options.device).device
    samples = soak(device, options.operations or list(OPERATIONS), options.calls)
    full, last = samples[SAMPLES // 2 - 1], samples[-1]
    grown = [name for name, before, after in zip(Held._fields, full, last, strict=True) if after > 1.02 * before]
    print(f"{' and '.join(grown)} grew by more than 2%" if grown else "memory stayed flat")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
