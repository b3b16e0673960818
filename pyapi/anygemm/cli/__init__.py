"""The `anygemm` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from rich.console import Console
from rich.progress import track

from anygemm import bench, conformance
from anygemm.arrays.placement import device_named
from anygemm.backends import registry
from anygemm.backends.protocol import Device
from anygemm.bench import report
from anygemm.bench.products import EPILOGUES, LAYOUTS
from anygemm.compilation import disk_cache
from anygemm.planning import tuning_store
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import as_dtype
from anygemm_builder.model.errors import ArgumentError, Error
from anygemm_builder.problem.problem import PRECISIONS


def _show(options: argparse.Namespace, facts: object, text: object) -> None:
    print(json.dumps(facts, indent=2) if options.json else text)


def _devices(options: argparse.Namespace) -> None:
    statuses = {name: registry.status(name) for name in registry.names()}
    devices = registry.devices()
    missing = {name: status.problem for name, status in statuses.items() if status.problem}
    facts = [
        {
            "device": str(each),
            "backend": each.backend,
            "kind": each.kind,
            "name": each.name,
            "target": asdict(each.target),
        }
        for each in devices
    ]
    lines = [f"{each!s:8}{each.kind}  {each.name} ({each.target.compute_units} compute units)" for each in devices]
    lines += [f"{name:8}unavailable: {problem}" for name, problem in missing.items()]
    _show(options, {"devices": facts, "unavailable": missing}, "\n".join(lines))


def _shape(text: str) -> tuple[int, ...]:
    parts = text.lower().split("x")
    if len(parts) not in (1, 3) or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; write MxNxK in positive integers, such as 4096x4096x1024"
        )
    return tuple(map(int, parts)) * (3 // len(parts))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _device(options: argparse.Namespace) -> Device:
    given = options.device
    return device_named(int(given) if given and given.isdecimal() else given, options.backend)


def _workload(shape: tuple[int, ...], options: argparse.Namespace, default_dtype: str) -> bench.Product:
    dtype = as_dtype(options.dtype or default_dtype, "--dtype")
    if options.epilogue and (options.batch > 1 or dtype.kind != "float" or dtype.size == 1):
        raise ArgumentError("--epilogue takes one product of f64, f32, f16 or bf16")
    config = Config.from_json(options.config) if options.config else None
    m, n, k = shape
    return bench.Product(m, n, k, dtype, options.layout, options.batch, options.epilogue, options.precision, config)


def _workloads(options: argparse.Namespace, device: Device) -> list[bench.Workload]:
    if options.suite and (options.shapes or options.dtype or options.config or options.epilogue):
        raise ArgumentError("a suite has its own shapes and types; give either --suite or those")
    if options.suite:
        return [each for name in options.suite for each in bench.suite(name, device.kind)]
    quick = cast(list[bench.Product], bench.suite("quick", device.kind))
    shapes = options.shapes or [(each.m, each.n, each.k) for each in quick]
    return [_workload(shape, options, quick[0].dtype.name) for shape in shapes]


def _explain(options: argparse.Namespace) -> None:
    planned = _workload(options.shape, options, "f32").plan(
        None if options.target else _device(options), options.target
    )
    if not options.emit:
        explanation = planned.explain()
        _show(options, explanation.facts, explanation)
    elif options.emit in ("source", "ptx"):
        text = planned.emit(options.emit).decode()
        _show(options, {options.emit: text}, text)
    elif options.json:
        _show(options, {options.emit: planned.emit(options.emit).hex()}, None)
    elif sys.stdout.isatty():
        raise ArgumentError(f"{options.emit} is binary; redirect it to a file")
    else:
        sys.stdout.buffer.write(planned.emit(options.emit))


def _bench(options: argparse.Namespace) -> None:
    device, errors = _device(options), Console(stderr=True)
    workloads = _workloads(options, device)
    if options.plot:
        report.require_plotting(options.plot)
    for name in {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & os.environ.keys():
        errors.print(f"warning: {name} is set, and may slow NumPy; unset it for a fair comparison")

    # No refresh thread: it would run while a contender is being timed.
    progress = track(workloads, "Timing", console=errors, auto_refresh=False, transient=True)
    results = [bench.measure(workload, device, options.rounds) for workload in progress]
    if options.json:
        facts = {"device": device.name, "geometric_mean": report.geometric_mean(results)}
        _show(options, facts | {"results": [result.facts() for result in results]}, None)
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(report.table(results, device.name))
    if options.plot:
        report.plot(results, device.name, options.plot)


def _tune(options: argparse.Namespace) -> None:
    device = _device(options)
    if not options.shapes and not options.suite:
        raise ArgumentError("tune needs a shape, such as 4096x4096x1024, or a --suite")
    tuned = {str(each): each.plan(device).tune(options.candidates) for each in _workloads(options, device)}
    facts = {"store": str(tuning_store.path()), "configs": {name: config.given() for name, config in tuned.items()}}
    _show(
        options,
        facts,
        "\n".join([*(f"{name}: {config}" for name, config in tuned.items()), f"store: {facts['store']}"]),
    )


def _conformance(options: argparse.Namespace) -> int:
    devices = [_device(options)] if options.device else registry.devices(options.backend) or [_device(options)]
    present = [each for device in devices for each in conformance.subjects(device)]
    subjects = [x for x in present if options.mainloop in (None, x.mainloop) and options.atom in (None, x.atom)]
    if not subjects:
        raise ArgumentError(f"--mainloop and --atom leave nothing to test; there are {', '.join(map(str, present))}")
    stages, outcomes = [each for each in conformance.STAGES if each in (options.stage or [each])], []
    for outcome in conformance.run(subjects, stages, options.quick):
        outcomes.append(outcome)
        print(outcome, file=sys.stderr if options.json else sys.stdout, flush=True)
    failed = asdict(outcomes[-1]) if outcomes[-1].failure else None
    passed = [{"subject": each.subject, "stage": each.stage} for each in outcomes if not each.failure]
    verdict = f"the first stage to fail is {outcomes[-1].stage}" if failed else "all stages passed"
    _show(options, {"ok": not failed, "passed": passed, "failed": failed}, verdict)
    return 1 if failed else 0


def _cache(options: argparse.Namespace) -> None:
    removed = disk_cache.clear() if options.action == "clear" else 0
    entries = disk_cache.entries()
    size = sum(status.st_size for status in entries.values())
    facts = {"directory": str(disk_cache.directory()), "kernels": len(entries), "bytes": size, "removed": removed}
    text = f"{facts['directory']}: {len(entries)} kernels, {size / 2**20:.1f} of {disk_cache.MAX_BYTES >> 20} MiB"
    _show(options, facts, f"removed {removed} kernels\n{text}" if removed else text)


def _parser() -> argparse.ArgumentParser:
    problem = argparse.ArgumentParser(add_help=False)
    problem.add_argument("--dtype", help="the operands' type, such as f32, bf16 or int8")
    problem.add_argument("--layout", choices=LAYOUTS, default="nn", help="t marks a transposed operand: nt is A @ B.T")
    problem.add_argument("--batch", type=_positive, default=1)
    problem.add_argument("--precision", choices=PRECISIONS, default="ieee")
    problem.add_argument("--config", help='fields of a Config as JSON, such as \'{"mainloop": "sm80"}\'')
    problem.add_argument("--epilogue", choices=EPILOGUES, help="applied after a bias")
    problem.add_argument("--backend", default="auto")
    problem.add_argument("--device", help="cpu, gpu, or a name from `anygemm devices`")

    several = argparse.ArgumentParser(add_help=False, parents=[problem])
    several.add_argument("shapes", type=_shape, nargs="*", help="MxNxK")
    several.add_argument(
        "--suite", choices=bench.SUITES, action="append", default=[], help="may be given several times"
    )

    parser = argparse.ArgumentParser(prog="anygemm", description="One matrix-multiply library for every device.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(function: Any, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(function.__name__.lstrip("_"), help=summary, description=summary, parents=parents)
        added.add_argument("--json", action="store_true", help="print JSON")
        added.set_defaults(function=function)
        return added

    command(_devices, "list the devices, and say why a back end has none")

    explain = command(_explain, "show which kernel is chosen for a product, and why", problem)
    explain.add_argument("shape", type=_shape, help="MxNxK")
    explain.add_argument("--target", help="plan for a device that need not be present, such as sm90")
    explain.add_argument("--emit", choices=("source", "ptx", "cubin", "spirv"), help="print the kernel instead")

    tune = command(_tune, "time the best candidates for a product, and keep the fastest for later calls", several)
    tune.add_argument("--candidates", type=_positive, default=12, help="how many to time")

    timing = command(_bench, "time anygemm beside the fastest peer that is installed", several)
    timing.add_argument("--rounds", type=_positive, default=5, help="turns that each contender takes")
    timing.add_argument("--plot", type=Path, nargs="?", const=Path("bench.png"), help="also draw a chart to this file")

    suite = command(_conformance, "test a back end's kernels, stage by stage, up to the first that fails")
    suite.add_argument("--backend", default="auto", help="all of its devices are tested; by default, every back end's")
    suite.add_argument("--device", help="just this one")
    suite.add_argument("--mainloop", help="just this one, such as universal")
    suite.add_argument("--atom", help="just this shape of universal: vector or scalar")
    suite.add_argument("--stage", choices=conformance.STAGES, action="append", help="may be given several times")
    suite.add_argument("--quick", action="store_true", help="only the first check of each stage")

    cache = command(_cache, "show or clear the compiled kernels on disk")
    cache.add_argument("action", choices=("show", "clear"), nargs="?", default="show")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.function(options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
    except (Error, conformance.Failure, OSError, MemoryError) as error:
        print(f"anygemm: {error}", file=sys.stderr)
        return 1
    return 0
