"""Measures `sm90` kernels on a GPU, and fits the coefficients of their cost model to the timings.

python tools/fit_sm90.py measure timings.json    on an SM90 GPU
python tools/fit_sm90.py fit timings.json        on any machine; --write puts the result into sm90_cost.py

The file holds problems, configs and times, but nothing that the model works out. So the model's formulas can be
changed and fitted again without a GPU.
"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

import anygemm as ag
from anygemm.bench.contest import Workload
from anygemm.bench.convolution import Layer
from anygemm.bench.fused import Gated
from anygemm.bench.grouped import Experts
from anygemm.bench.products import EPILOGUES, LAYOUTS, Product
from anygemm.compilation import kernels
from anygemm.planning import scratch
from anygemm.planning.tuning import Stopwatch
from anygemm.plugin import Choice, Problem, as_dtype
from anygemm_builder.selection.builder import CollectiveBuilder
from anygemm_cuda.mainloops import sm90_cost
from anygemm_cuda.mainloops.sm90 import Sm90
from anygemm_cuda.mainloops.sm90_cost import Coefficients, Demands
from anygemm_cuda.mainloops.sm90_floats import Sm90Split, Sm90Wide

Shape = dict[str, Any]
"""The arguments of a workload, with the type by name."""

CALLS = 7
HELD_OUT = 4
"""One shape in this many is left out of the fit, and judges it."""
FORGIVEN = 0.6
"""How much of an error does not count if all of a shape's configs share it, as it cannot mislead the choice."""
PULL = 0.05
"""How hard each coefficient is held to its present value. This matters only where the timings say little."""


def _any_product(generator: np.random.Generator, dtypes: list[str], most_flops: float) -> Shape:
    """Extents are spread evenly on a logarithmic scale. Most are multiples of 8, and the rest of 64."""
    multiple, powers = generator.choice([8, 8, 64]), generator.uniform(4, 14, 3)
    powers -= max(0, powers.sum() - np.log2(most_flops)) / 3
    m, n, k = (multiple * np.ceil(np.exp2(powers) / multiple).astype(int)).tolist()
    layout = str(generator.choice(list(LAYOUTS)))
    return {"m": m, "n": n, "k": k, "dtype": str(generator.choice(dtypes)), "layout": layout}


def _sixteen_bits(generator: np.random.Generator) -> Shape:
    epilogue = str(generator.choice(EPILOGUES)) if generator.random() < 0.2 else None
    return _any_product(generator, ["bf16"], 2**40) | {"epilogue": epilogue}


def _linear_layer(generator: np.random.Generator) -> Shape:
    """A model's widths are round, and its number of tokens is not."""
    tokens = round(2 ** generator.uniform(7, 14))
    inputs, outputs = (128 * round(2 ** generator.uniform(2.5, 6.7)) for _ in range(2))
    layout = str(generator.choice(["nt", "nn", "tn"]))
    m, k = (inputs, tokens) if layout == "tn" else (tokens, inputs)
    return {"m": m, "n": outputs, "k": k, "dtype": "bf16", "layout": layout}


def _gate_or_experts(generator: np.random.Generator) -> Shape:
    n, k = (128 * round(2 ** generator.uniform(2, 5)) for _ in range(2))
    if generator.random() < 0.5:
        return {"gated": True, "m": round(2 ** generator.uniform(8, 14)), "n": n, "k": k, "dtype": "bf16"}
    groups, rows = int(generator.choice([8, 16, 64])), 8 * round(2 ** generator.uniform(3, 7))
    return {"groups": groups, "m": rows, "n": n, "k": k, "dtype": "bf16"}


def _wide_floats(generator: np.random.Generator) -> Shape:
    """One extent may be 1, or very long. The others need not be aligned."""
    shape = _any_product(generator, ["f32", "f32", "f64", "f64", "complex64", "complex128"], 2**33)
    odd, kind = str(generator.choice(["m", "n", "k"])), generator.integers(4)
    if kind == 0:
        return shape | {odd: 1 if odd != "k" else shape["k"] + 1}
    if kind == 1:
        short = {name: round(2 ** generator.uniform(4, 8)) for name in "mnk"}
        return shape | short | {odd: round(2 ** generator.uniform(13, 17))}
    return shape


def _convolution(generator: np.random.Generator) -> Shape:
    stage = int(generator.integers(4))
    channels, filters = (int(generator.choice([24, 32, 64, 64, 96, 128, 256])) << stage for _ in range(2))
    layer = {"images": int(generator.choice([16, 32, 64])), "side": 56 >> stage, "channels": channels}
    layer |= {"filters": filters, "taps": int(generator.choice([1, 3])), "stride": int(generator.choice([1, 1, 2]))}
    return layer | {"dtype": "bf16", "channels_first": bool(generator.integers(2))}


def random_shapes(count: int, seed: int) -> list[Shape]:
    generator = np.random.default_rng(seed)
    kinds = cycle([_convolution, _gate_or_experts, _linear_layer, *[_sixteen_bits, _linear_layer, _wide_floats] * 2])
    return [draw(generator) for draw in islice(kinds, count)]


def workload_of(shape: Shape) -> Workload:
    arguments: dict[str, Any] = shape | {"dtype": as_dtype(shape["dtype"])}
    if "taps" in shape:
        return Layer(**arguments)
    if arguments.pop("gated", False):
        return Gated(**arguments)
    return Experts(**arguments) if "groups" in shape else Product(**arguments)


def time_configs(shape: Shape, device: ag.Device, count: int) -> list[dict[str, Any]]:
    """Times a shape's best configs, and as many again from further down the list, as tuning would."""
    plan = workload_of(shape).plan(device)
    builder = ag.CollectiveBuilder(device.target)
    scored = [each for each in builder.candidates(plan.problem, ag.Config(mainloop="sm90")) if each.score is not None]
    best, rest = scored[: count // 2], scored[count // 2 : 4 * count]
    chosen = best + rest[:: max(1, len(rest) // (count - len(best)))][: count - len(best)]
    with ThreadPoolExecutor(count) as pool:
        schedules = [builder.schedule(plan.problem, each) for each in chosen]
        programs = list(pool.map(partial(kernels.program, device), schedules))
    stopwatch = Stopwatch(device, scratch.arguments_like(plan._blueprint, plan._expected.numbers, device))
    return [
        {"config": candidate.config.given(), "seconds": stopwatch.seconds(program, CALLS)}
        for candidate, program in zip(chosen, programs, strict=True)
    ]


def measure(file: Path, shapes: int, configs: int, seed: int) -> None:
    """Saves after each shape, so a run that is cut short still gives timings."""
    devices = [each for each in ag.devices("cuda") if each.target.architecture == "sm90"]
    if not devices:
        raise SystemExit("measuring needs an SM90 GPU; `anygemm devices` says what is here")
    document: dict[str, Any] = {"target": asdict(devices[0].target), "shapes": []}
    for shape in random_shapes(shapes, seed):
        document["shapes"].append({"shape": shape, "timings": time_configs(shape, devices[0], configs)})
        file.write_text(json.dumps(document))


class DemandsOnly(Sm90):
    """Notes a config's demands and says that it takes no time, so the builder's score is that of the other passes."""

    last: ClassVar[Demands]

    def seconds(self, config: Choice, problem: Problem, target: ag.Target) -> float:
        DemandsOnly.last = self.demands(config, problem, target)
        return 0


class SplitDemandsOnly(Sm90Split, DemandsOnly):
    pass


class WideDemandsOnly(Sm90Wide, DemandsOnly):
    pass


@dataclass
class Timings:
    """Each array has an entry for every timed config, and so has each field of `demands`."""

    shape_numbers: NDArray[Any]
    seconds: NDArray[Any]
    other_passes: NDArray[Any]
    demands: Demands
    clock_hz: NDArray[Any]

    @classmethod
    def read(cls, files: list[Path]) -> "Timings":
        rows, numbers = [], count()
        for document in (json.loads(file.read_text()) for file in files):
            target = ag.Target(**document["target"])
            builder = CollectiveBuilder(target, [DemandsOnly(), SplitDemandsOnly(), WideDemandsOnly()])
            for entry, number in zip(document["shapes"], numbers, strict=False):
                problem = workload_of(entry["shape"]).plan(None, "sm90").problem
                for timing in entry["timings"]:
                    if candidate := builder.accepts(problem, ag.Config(**timing["config"])):
                        rows.append((number, timing["seconds"], candidate.score, target.clock_hz, *DemandsOnly.last))
        shape_numbers, seconds, other_passes, clock_hz, *demands = np.array(rows, float).T
        return cls(shape_numbers, seconds, other_passes, Demands(*demands), clock_hz)

    def errors(self, coefficients: Coefficients) -> NDArray[Any]:
        """The logarithm of each predicted time over the measured one."""
        predicted = self.other_passes + sm90_cost.cycles(self.demands, coefficients) / self.clock_hz
        return np.asarray(np.log(predicted / self.seconds))

    def fastest_of_shape(self) -> NDArray[Any]:
        return np.array([self.seconds[self.shape_numbers == number].min() for number in self.shape_numbers])

    @property
    def held_out(self) -> NDArray[Any]:
        return np.asarray(self.shape_numbers % HELD_OUT == HELD_OUT - 1)


def fit(timings: Timings) -> Coefficients:
    """Least squares on the logarithm of the time. Fast configs weigh most, as the builder chooses among those."""
    weights = (timings.fastest_of_shape() / timings.seconds) ** 2 * ~timings.held_out
    numbers = timings.shape_numbers.astype(int)

    def scaled(log_factors: NDArray[Any]) -> Coefficients:
        return Coefficients(*(np.array(Coefficients()) * np.exp(log_factors)).tolist())

    def residuals(log_factors: NDArray[Any]) -> NDArray[Any]:
        errors = timings.errors(scaled(log_factors))
        shared = np.bincount(numbers, weights * errors) / np.maximum(np.bincount(numbers, weights), 1e-9)
        return np.concatenate([weights * (errors - FORGIVEN * shared[numbers]), PULL * log_factors])

    return scaled(least_squares(residuals, np.zeros(len(Coefficients._fields)), bounds=(-3, 1.5)).x)


def judge(timings: Timings, coefficients: Coefficients, among: NDArray[Any]) -> str:
    errors = timings.errors(coefficients)
    predicted = timings.seconds * np.exp(errors)
    losses = []
    for number in np.unique(timings.shape_numbers[among]):
        own = timings.shape_numbers == number
        losses.append(timings.seconds[own][predicted[own].argmin()] / timings.seconds[own].min())
    return (
        f"median error {np.median(abs(errors[among])):.1%}; "
        f"its choice takes {np.exp(np.log(losses).mean()):.3f} of the best time, at worst {max(losses):.2f}"
    )


def with_defaults(source: str, coefficients: Coefficients) -> str:
    """The text of sm90_cost.py with these coefficients."""
    for name, value in coefficients._asdict().items():
        source = re.sub(rf"(?m)^(    {name}: float = ).*$", rf"\g<1>{float(f'{value:.3g}'):g}", source)
    return source


def report(files: list[Path], write: bool) -> None:
    timings = Timings.read(files)
    present, fitted = Coefficients(), fit(timings)
    for name, before, after in zip(present._fields, present, fitted, strict=True):
        print(f"{name:16} {before:10.4g} {after:10.4g}")
    for label, among in (("fitted shapes", ~timings.held_out), ("held-out shapes", timings.held_out)):
        if among.any():
            print(f"{label}, {among.sum()} timings")
            print(f"  present: {judge(timings, present, among)}\n  fitted:  {judge(timings, fitted, among)}")
    if write:
        module = Path(sm90_cost.__file__)
        module.write_text(with_defaults(module.read_text(), fitted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("files", type=Path, nargs="+", help="`fit` takes several, such as one from each GPU")
    parser.add_argument("--shapes", type=int, default=160)
    parser.add_argument("--configs", type=int, default=24, help="for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.step == "measure":
        measure(options.files[0], options.shapes, options.configs, options.seed)
    else:
        report(options.files, options.write)
