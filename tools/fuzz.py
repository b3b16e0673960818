"""Runs every operation on random types, extents and layouts, each with a random one of the builder's candidates.

python tools/fuzz.py DEVICE FIRST_SEED COUNT

Nearly every case compiles a kernel, so this is too slow for `make test`. It is at its best on a GPU, which faults on a
misaligned access where a CPU does not. Inputs are small integers, so every result is exact.
"""

import faulthandler
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.conformance.accuracy import Array, require_equal, wide
from anygemm.conformance.convolution import correlate
from anygemm.conformance.guarded import Guarded, Layout
from anygemm.conformance.subject import sample
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.shapes import round_up

BATCH, PATIENCE_SECONDS = 10, 60
FLOATS = ("f32", "f16", "bf16", "bf16", "f64")
RESULTS = {"f64": "f64", "int8": "int32", "complex64": "complex64"}


class Trial:
    def __init__(self, device: ag.Device, seed: int) -> None:
        self.device, self.generator = device, np.random.default_rng(seed)
        self.notes: list[str] = []
        self.operation = self.pick(gemm, stacked, stacked, listed, nearest, conv, conv)
        self.dtype = self.pick(*FLOATS) if self.operation is nearest else self.pick(*FLOATS, "int8", "complex64")
        self.result = RESULTS.get(self.dtype, "f32")

    def pick(self, *choices: Any) -> Any:
        return choices[self.generator.integers(len(choices))]

    def extent(self, most: int) -> int:
        """Draws an extent. It is often 1, which leaves the order open, or a multiple of 16, for the fastest loaders."""
        size = int(self.generator.integers(1, most + 1))
        return int(self.pick(1, min(size, 5), size, size, round_up(size, 16), round_up(size, 16)))

    def layout(self) -> Layout:
        odd = {
            "multiple": self.pick(1, 2, 16),
            "extra": self.pick(0, 1),
            "offset": self.pick(0, 1, 2, 4),
            "step": self.pick(1, 1, 1, 2),
            "reversed": self.pick(False, False, True),
        }
        return Layout(column_major=self.pick(False, False, True), **self.pick({}, {"multiple": 1}, odd))

    def place(self, values: Array, layout: Layout | None = None) -> Guarded:
        layout = layout or self.layout()
        self.notes.append(f"{values.dtype} {values.shape} {layout}")
        return Guarded(values, layout, self.device)

    def array(self, *shape: int, dtype: str | None = None, layout: Layout | None = None) -> tuple[Array, Any]:
        """Makes a random array. Returns its values in float64, and the array on the device."""
        values = sample(self.generator, shape, as_dtype(dtype or self.dtype), exact=True)
        return wide(values), self.place(values, layout).array

    def out(self, *shape: int, layout: Layout | None = None) -> tuple[Array, Guarded]:
        values = sample(self.generator, shape, as_dtype(self.result), exact=True)
        return wide(values), self.place(values, layout)

    def indices(self, count: int, limit: int, repeats: bool = True) -> tuple[Array, Any]:
        values = self.generator.choice(limit, count, repeats)
        return values, self.place(values.astype(np.int32)).array

    def run(self, operation: Callable[..., Any], *operands: Any, **keywords: Any) -> None:
        keywords["precision"] = self.pick("ieee", "ieee", "tf32", "tf32x3")
        problem = ag.plan(operation, *operands, **keywords).problem
        valid = [each.config for each in ag.CollectiveBuilder(self.device.target).candidates(problem) if each.score]
        mainloops = [each.mainloop for each in valid]
        mainloop = self.pick(*mainloops, *dict.fromkeys(mainloops))  # one more chance for each helps the rare ones
        candidate = self.pick(*[each for each in valid if each.mainloop == mainloop])
        config = self.pick(None, candidate, candidate)
        self.notes.append(f"{problem}, {config}")
        operation(*operands, **keywords, config=config)


def weighted(acc: Any, weight: Any) -> Any:
    return acc * weight + ep.row


def gemm(trial: Trial) -> None:
    batch, (m, n, k) = trial.pick((), (), (3,)), (trial.extent(400) for _ in "mnk")
    (a, on_a), (b, on_b) = trial.array(*batch, m, k), trial.array(*trial.pick((), batch), k, n)
    c, on_c = trial.array(*trial.pick((n,), (m, 1), (m, n)), dtype=trial.result)
    _, out = trial.out(*batch, m, n)
    trial.run(ag.gemm, on_a, on_b, c=on_c, out=out.array)
    require_equal(out.read("out"), a @ b + c, "out")


def stacked(trial: Trial) -> None:
    rows, n, k, groups = trial.extent(900), trial.extent(300), trial.extent(200), trial.pick(1, 3, 40)
    (a, on_a), (b, on_b) = trial.array(rows, k), trial.array(groups, k, n)
    weight, on_weight = trial.array(*trial.pick((rows, 1), (rows, n), (n,)), dtype=trial.result)
    ends = np.append(np.sort(trial.generator.integers(0, rows, groups - 1)), rows)
    keywords = {"offsets": trial.place(ends).array, "epilogue": weighted, "epilogue_inputs": {"weight": on_weight}}
    if trial.pick(False, False, True):
        picks, keywords["gather"] = trial.indices(rows, rows)
        a = a[picks]
    products = np.concatenate([x @ y for x, y in zip(np.split(a, ends[:-1]), b, strict=True)])
    expected, out = trial.out(rows, n)
    adds, where = trial.pick(False, True), [np.arange(rows), np.arange(n)]
    if axes := trial.pick(0, 1, 2):
        where[0], keywords["scatter"] = trial.indices(rows, rows, repeats=adds)
        if axes == 2:
            where[1], columns = trial.indices(n, n, repeats=adds)
            keywords["scatter"] = (keywords["scatter"], columns)
    if not adds:
        expected[...] = 0  # the indices are permutations, so every element is overwritten
    np.add.at(expected, np.ix_(*where), products * weight + np.arange(rows)[:, None])
    keywords |= {"accumulate": adds, "deterministic": trial.pick(False, True)}
    trial.run(ag.grouped_gemm, on_a, on_b, out=out.array, **keywords)
    require_equal(out.read("out"), expected, "out")


def listed(trial: Trial) -> None:
    sizes = [[trial.extent(200) for _ in "mnk"] for _ in range(trial.pick(1, 2, 9))]
    layouts = [trial.pick(trial.layout(), trial.layout(), None) for _ in range(3)]
    a, on_a = zip(*(trial.array(m, k, layout=layouts[0]) for m, _, k in sizes), strict=True)
    b, on_b = zip(*(trial.array(k, n, layout=layouts[1]) for _, n, k in sizes), strict=True)
    before, outs = zip(*(trial.out(m, n, layout=layouts[2]) for m, n, _ in sizes), strict=True)
    adds, keywords = trial.pick(False, True), {"deterministic": trial.pick(False, True)}
    if trial.pick(False, False, True):
        picks, given = zip(*(trial.indices(len(x), len(x)) for x in a), strict=True)
        a, keywords["gather"] = tuple(x[each] for x, each in zip(a, picks, strict=True)), list(given)
    trial.run(ag.grouped_gemm, list(on_a), list(on_b), out=[each.array for each in outs], accumulate=adds, **keywords)
    for x, y, old, out in zip(a, b, before, outs, strict=True):
        require_equal(out.read("out"), x @ y + old if adds else x @ y, "out")


def nearest(trial: Trial) -> None:
    k, metric = trial.extent(150), trial.pick("sqeuclidean", "inner_product")
    (x, on_x), (y, on_y) = (trial.array(trial.extent(900), k) for _ in "xy")
    indices = trial.place(np.full(len(x), -2, np.int64))  # never a right answer, so it shows if it is left unwritten
    _, distances = trial.out(len(x))
    trial.run(ag.nearest, on_x, on_y, metric=metric, out=(indices.array, distances.array))
    scores = -x @ y.T if metric == "inner_product" else (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)
    require_equal(indices.read("indices"), scores.argmin(1), "indices")
    require_equal(distances.read("distances"), scores.min(1) * (-1 if metric == "inner_product" else 1), "distances")


def conv(trial: Trial) -> None:
    rank, groups, first = trial.pick(1, 2, 2, 3), trial.pick(1, 1, 1, 2, 16), trial.pick(False, True)
    channels, filters = (trial.extent(64 // groups) for _ in "ck")
    taps = [trial.pick(1, 2, 3) for _ in range(rank)]
    stride = [trial.pick(1, 1, 2) for _ in range(rank)]
    dilation = [trial.pick(1, 1, 2) for _ in range(rank)]
    padding = [(trial.pick(0, 1, 2), trial.pick(0, 1)) for _ in range(rank)]
    sizes = [(t - 1) * d + trial.extent((200, 20, 6)[rank - 1]) for t, d in zip(taps, dilation, strict=True)]

    def ordered(outer: int, *rest: int) -> tuple[int, ...]:
        return (outer, rest[-1], *rest[:-1]) if first else (outer, *rest)

    x, on_x = trial.array(*ordered(trial.pick(1, 3), *sizes, groups * channels))
    w, on_w = trial.array(*ordered(groups * filters, *taps, channels))
    if first:
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
    expected = correlate(x, w, stride, padding, dilation, groups)
    bias, on_bias = trial.array(groups * filters, dtype=trial.result)
    _, out = trial.out(*ordered(*expected.shape))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    trial.run(ag.conv, on_x, on_w, **geometry, channel_axis=1 if first else -1, bias=on_bias, out=out.array)
    require_equal(out.read("out"), np.moveaxis(expected + bias, -1, 1) if first else expected + bias, "out")


def try_here(name: str, seeds: range) -> None:
    device = ag.to_device(np.zeros(1), name).device
    for seed in seeds:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        trial = Trial(device, seed)
        try:
            trial.operation(trial)
        except Exception as error:
            error.add_note("\n  ".join([f"seed {seed}", *trial.notes[-12:]]))
            raise


def passes_apart(name: str, seeds: range) -> bool:
    """Tries the seeds in a new process, because a fault on a GPU leaves its process unusable."""
    line = [sys.executable, "-X", "faulthandler", __file__, name, str(seeds[0]), str(len(seeds))]
    if status := subprocess.run(line).returncode:
        print(f"one of seeds {seeds[0]} to {seeds[-1]} failed, with status {status}", flush=True)
    return status == 0


if __name__ == "__main__":
    name, seeds = sys.argv[1], range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3]))
    if len(seeds) <= BATCH:
        try_here(name, seeds)
        sys.exit()
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        passed = list(pool.map(lambda at: passes_apart(name, seeds[at : at + BATCH]), range(0, len(seeds), BATCH)))
    print(f"{sum(passed)} of {len(passed)} batches passed")
    sys.exit(not all(passed))
