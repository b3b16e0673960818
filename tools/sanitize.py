"""Runs every feature on edge shapes, for a sanitizer to watch. Arrays have their exact size, with no guard bytes.

python tools/sanitize.py                       on cuda:0, under compute-sanitizer's memcheck and racecheck
python tools/sanitize.py DEVICE [FEATURE ...]  just the sweep
"""

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import sanitize_cases as cases

import anygemm as ag
from anygemm import conformance
from anygemm.conformance.quantized import KINDS
from anygemm_builder.model.quantized import FORMATS

Job = tuple[Any, ...]
"""A function of `sanitize_cases`, and its arguments after the device."""

UNIVERSAL = {"mainloop": "universal"}
SM90 = {"mainloop": "sm90", "tile": (128, 128, 64), "repack": (False, False)}
CUDA_KERNELS: list[tuple[str, cases.Fields]] = [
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


def is_hopper(device: ag.Device) -> bool:
    return device.target.architecture == "sm90"


def kernels_and_shapes(device: ag.Device) -> tuple[list[tuple[str, cases.Fields]], list[tuple[int, int, int]]]:
    if device.backend != "cuda":
        return [("f32", UNIVERSAL)], [(67, 45, 71)]
    return [each for each in CUDA_KERNELS if is_hopper(device) or each[1]["mainloop"] != "sm90"], CUDA_SHAPES


def products(device: ag.Device) -> Iterator[Job]:
    for (dtype, config), shape in product(*kernels_and_shapes(device)):
        yield cases.plain, dtype, config, *shape
    yield from ((cases.padded_lines, "f16", config) for config in ({}, UNIVERSAL))
    yield cases.atom, ("complex64", "complex64"), UNIVERSAL, 19
    yield from [(cases.small_products,), (cases.backward_passes,)]
    if device.kind == "cpu":
        yield cases.gram, "f32", {"tile": (64, 64, 32)}, 150, 37
    if is_hopper(device):
        yield from ((cases.gram, "f16", {}, 300, k) for k in (72, 37))
        yield from ((cases.even_shares, *each) for each in product(("stream_k", "triangle"), ("f64_mma", "tf32x3")))


def operations(device: ag.Device) -> Iterator[Job]:
    """The other operations on each mainloop, in the best aligned shape and in the worst."""
    kernels, shapes = kernels_and_shapes(device)
    for (dtype, config), (m, n, k) in product(kernels, shapes[0:3:2]):
        if dtype in ("f32", "f16"):
            fixed = {name: value for name, value in config.items() if name not in ("repack", "cluster")}
            yield cases.grouped, dtype, fixed, m, n, k
            yield cases.search, dtype, fixed, m, n, k
            yield cases.layer, dtype, fixed, (1, m, k), (n, 2, k)


def atoms(device: ag.Device) -> Iterator[Job]:
    """The instructions that the device has, in the first types of each. Those of a CPU also run along K."""
    in_place = {"loaders": ("in_place", "in_place"), "block": (3, 3), "swap": False}
    seen = set()
    for subject in conformance.subjects(device):
        for record in subject.mainloop.records:
            if not record.types or record.takes_codes or set(record.features) - set(device.target.features):
                continue
            a, b, _ = record.types[0]
            if (key := (subject.mainloop.name, record.name, a.size)) not in seen:
                seen.add(key)
                types = a.name, b.name
                config = {"mainloop": subject.mainloop.name, "atom": record.name}
                yield cases.atom, types, config, 67, record.precisions[0]
                if record.dot_type:
                    yield cases.atom, types, config | in_place, 5
    if device.kind == "cpu":
        yield cases.atom, ("f32", "f32"), {"atom": "dot"}, 5


def matrix_units(device: ag.Device) -> Iterator[Job]:
    """The kernels of GPUs' matrix instructions. A CPU runs them in software, if it has enough work-items."""
    for subject in conformance.subjects(device, in_software=True):
        if subject.atom in ("software_mma", "software_wmma_gfx11", "software_dpas8"):
            yield cases.atom, ("f16", "f16"), {"atom": subject.atom}, 37
        if subject.atom == "software_mma":
            yield cases.plain, "int8", {"atom": subject.atom}, 37, 21, 71
            yield cases.padded_lines, "f16", {"atom": subject.atom}
    if is_hopper(device):
        yield cases.padded_lines, "f16", UNIVERSAL | {"atom": "mma"}
    if device.target.max_work_items >= 128:
        config = {"atom": "groups", "tile": (4, 20, 49), "block": (2, 20)}
        yield cases.layer, "f16", config, (1, 9, 11, 18), (60, 3, 3, 6), 2
        yield cases.layer_with_channels_first, "f16", config, (1, 5, 7, 18), (60, 3, 3, 6)


def new_sizes(device: ag.Device) -> Iterator[Job]:
    yield from [(cases.new_lengths,), (cases.packed,), (cases.batch_invariance, "f16")]


def callers(device: ag.Device) -> Iterator[Job]:
    """The dispatcher and the helper threads."""
    yield from [(cases.threads,), (cases.many_layouts,)]


def groups(device: ag.Device) -> Iterator[Job]:
    yield cases.crowded_stack, 20_001 if device.backend == "cuda" else 2_101
    yield from ((cases.ordered_lists, *each) for each in ((1, False), (3, False), (1, True)))
    yield from [(cases.split_groups,), (cases.grouped_pair,)]


def sinks(device: ag.Device) -> Iterator[Job]:
    configs: list[cases.Fields] = [UNIVERSAL]
    if is_hopper(device):
        configs += [{"mainloop": "sm90", "schedule": each} for each in ("cooperative", "pingpong")]
        configs.append({"mainloop": "sm80"})
    for config in configs:
        yield from [(cases.pair, config), (cases.top_k, config)]
    yield from [(cases.reductions, {}, 24), (cases.reductions, {"split_k": 2}, 264)]
    yield from [(cases.cosine_search,), (cases.functions,), (cases.positions,)]


def quantized(device: ag.Device) -> Iterator[Job]:
    yield from ((cases.quantize, format, {}) for format in FORMATS)
    yield from [(cases.quantize, "int4", {"symmetric": False}), (cases.quantize, "e4m3fn", {"block": (16, 128)})]
    yield from ((cases.checkpoint, kind, 3 if index % 2 else 67) for index, kind in enumerate(KINDS))
    yield from [(cases.quantized, "int4", 32, 5, {}), (cases.quantized_stack_and_pair,)]
    if is_hopper(device):
        yield cases.quantized, "e4m3fn", 128, 130, {}
        yield cases.quantized, "nvfp4", 16, 130, {"mainloop": "sm80"}
        yield cases.quantized, "nf4", 64, 130, {"mainloop": "sm90", "tile": (128, 128, 128)}
        yield cases.quantized, "int8", 128, 5, {"mainloop": "sm90", "tile": (16, 16, 512)}


def convolutions(device: ag.Device) -> Iterator[Job]:
    yield cases.image, "f32", {}, (37, 45), (2, 5), "fill"
    for config in ({"atom": "planes"}, UNIVERSAL):
        yield cases.image, "uint8", config, (19, 23, 3), (3, 4), "mirror"
        yield from ((cases.image, "f32", config, (3, 4), (9, 11), boundary) for boundary in cases.PAD_MODES)
    yield cases.layer, "f32", {"atom": "channels"}, (1, 17, 23, 21), (21, 2, 2, 1)
    yield cases.layer_with_channels_first, "f32", {"mainloop": "universal"}, (2, 7, 9, 6), (10, 3, 3, 3)
    if device.target.max_work_items > 1:
        depthwise = {"atom": "depthwise", "tile": (4, 16, 49), "block": (2, 2)}
        yield cases.layer, "f16", depthwise, (2, 9, 13, 24), (24, 3, 5, 1)
        yield cases.layer_with_channels_first, "f32", depthwise, (1, 9, 9, 20), (20, 3, 3, 1)
    if is_hopper(device):
        yield cases.layer, "f32", {"loaders": ("tma", "tma")}, (1, 1100, 96), (16, 3, 96)
        yield from ((cases.weight_gradient, dtype) for dtype in ("f16", "f32"))


FEATURES: dict[str, Callable[[ag.Device], Iterator[Job]]] = {
    each.__name__: each
    for each in (products, operations, atoms, matrix_units, new_sizes, callers, groups, sinks, quantized, convolutions)
}


def passes(device: ag.Device, job: Job) -> bool:
    case, arguments = job[0], job[1:]
    try:
        case(device, *arguments)
    except Exception:
        print(f"{case.__name__}{arguments} failed:\n{traceback.format_exc(-2)}", file=sys.stderr, flush=True)
        return False
    return True


def sweep(name: str, features: list[str], part: int = 0, parts: int = 1, threads: int = 1) -> bool:
    """Runs one of so many equal parts of the features' jobs, and says whether all passed."""
    device = ag.to_device(np.zeros(1), name).device
    jobs = [job for feature in features or FEATURES for job in FEATURES[feature](device)][part::parts]
    with ThreadPoolExecutor(threads) as pool:
        passed = sum(pool.map(partial(passes, device), jobs))
    print(f"swept {device}: {passed} of {len(jobs)} jobs passed", flush=True)
    return passed == len(jobs)


def start_parts(parts: int, features: list[str], *wrapper: str) -> list[subprocess.Popen[bytes]]:
    command = [*wrapper, sys.executable, __file__, "cuda:0", *features, "--part"]
    return [subprocess.Popen([*command, str(part), str(parts)]) for part in range(parts)]


def under_compute_sanitizer() -> bool:
    """The first sweep fills the kernel cache, as compiling is slow under the sanitizer. Racecheck is the slowest."""
    cores = min(16, len(os.sched_getaffinity(0)))
    passed = sweep("cuda:0", [], threads=cores)
    wrapper = "compute-sanitizer", "--error-exitcode=1", "--print-limit=10", "--show-backtrace=no"
    runs = start_parts(max(1, cores // 4), list(FEATURES), *wrapper, "--tool=memcheck")
    # Racecheck is unreliable while several threads launch. It watches only kernels, and `callers` adds none of its own.
    runs += start_parts(max(1, cores // 2), [x for x in FEATURES if x != "callers"], *wrapper, "--tool=racecheck")
    passed &= {run.wait() for run in runs} == {0}
    print("memcheck and racecheck found nothing" if passed else "a sweep failed")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", nargs="?")
    parser.add_argument("features", nargs="*", metavar="feature", help=", ".join(FEATURES))
    parser.add_argument("--part", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
    options = parser.parse_args()
    if unknown := set(options.features) - FEATURES.keys():
        parser.error(f"there is no feature {min(unknown)!r}; there are {', '.join(FEATURES)}")
    if options.device is None:
        return 0 if under_compute_sanitizer() else 1
    return 0 if sweep(options.device, options.features, *options.part) else 1


if __name__ == "__main__":
    sys.exit(main())
