"""The `anygemm` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from anygemm_builder.config import Config
from anygemm_builder.dtypes import as_dtype
from anygemm_builder.errors import ArgumentError, Error
from anygemm_builder.problem import PRECISIONS
from anygemm_builder.tensors import TensorSpec

from . import bench, disk_cache, registry
from .backend import Device
from .bench import report
from .bench.workloads import EPILOGUES, LAYOUTS
from .conformance import Failure
from .matmul import gemm
from .placement import device_named
from .plans import Plan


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


def _config(options: argparse.Namespace) -> Config | None:
    return Config.from_json(options.config) if options.config else None


def _plan(shape: tuple[int, ...], options: argparse.Namespace, target: str | None = None) -> Plan:
    (m, n, k), dtype = shape, as_dtype(options.dtype or "f32", "--dtype")
    batch = (options.batch,) if options.batch > 1 else ()

    def spec(rows: int, cols: int, order: str) -> TensorSpec:
        strides = (*[rows * cols] * len(batch), *((1, rows) if order == "t" else (cols, 1)))
        return TensorSpec((*batch, rows, cols), dtype, byte_strides=[stride * dtype.size for stride in strides])

    keywords = {
        "config": _config(options),
        "precision": options.precision,
        "device": None if target else _device(options),
    }
    return Plan(gemm, (spec(m, k, options.layout[0]), spec(k, n, options.layout[1])), keywords, target)


def _explain(options: argparse.Namespace) -> None:
    planned = _plan(options.shape, options, options.target)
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
    dtype = as_dtype(options.dtype or ("bf16" if device.kind == "gpu" else "f32"), "--dtype")
    details = (dtype, options.layout, options.batch, options.epilogue, options.precision, _config(options))
    if options.suite and (options.shapes or options.dtype or options.config or options.epilogue):
        raise ArgumentError("a suite has its own shapes and types; give either --suite or those")
    if options.epilogue and (options.batch > 1 or dtype.kind != "float"):
        raise ArgumentError("--epilogue is timed on one product of a float type")
    shapes = options.shapes or [(each.m, each.n, each.k) for each in bench.suite("quick", device.kind)]
    workloads = [each for name in options.suite for each in bench.suite(name, device.kind)]
    workloads = workloads or [bench.Workload(m, n, k, *details) for m, n, k in shapes]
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


def _cache(options: argparse.Namespace) -> None:
    removed = disk_cache.clear() if options.action == "clear" else 0
    entries = disk_cache.entries()
    size = sum(status.st_size for status in entries.values())
    facts = {"directory": str(disk_cache.directory()), "kernels": len(entries), "bytes": size, "removed": removed}
    text = f"{disk_cache.directory()}: {len(entries)} kernels, {size / 2**20:.1f} of at most {disk_cache.MAX_BYTES >> 20} MiB"
    _show(options, facts, f"removed {removed} kernels\n{text}" if removed else text)


def _parser() -> argparse.ArgumentParser:
    problem = argparse.ArgumentParser(add_help=False)
    problem.add_argument("--dtype", help="the operands' type, such as f32, bf16 or int8")
    problem.add_argument("--layout", choices=LAYOUTS, default="nn", help="t marks a transposed operand: nt is A @ B.T")
    problem.add_argument("--batch", type=_positive, default=1)
    problem.add_argument("--precision", choices=PRECISIONS, default="ieee")
    problem.add_argument("--config", help='fields of a Config as JSON, such as \'{"mainloop": "sm80"}\'')
    problem.add_argument("--backend", default="auto")
    problem.add_argument("--device", help="cpu, gpu, or a name from `anygemm devices`")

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

    timing = command(_bench, "time anygemm beside the fastest peer that is installed", problem)
    timing.add_argument("shapes", type=_shape, nargs="*", help="MxNxK")
    timing.add_argument("--suite", choices=bench.SUITES, action="append", default=[], help="may be given several times")
    timing.add_argument("--epilogue", choices=EPILOGUES, help="applied after a bias")
    timing.add_argument("--rounds", type=_positive, default=5, help="turns that each contender takes")
    timing.add_argument("--plot", type=Path, nargs="?", const=Path("bench.png"), help="also draw a chart to this file")

    cache = command(_cache, "show or clear the compiled kernels on disk")
    cache.add_argument("action", choices=("show", "clear"), nargs="?", default="show")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.function(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
    except (Error, Failure, OSError, MemoryError) as error:
        print(f"anygemm: {error}", file=sys.stderr)
        return 1
    return 0
