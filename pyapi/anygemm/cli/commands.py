"""The commands `devices`, `explain`, `bench`, `tune` and `cache`."""

import argparse
import os
import sys
from dataclasses import asdict
from typing import cast

from rich.console import Console
from rich.progress import track

from anygemm import ArgumentError, Config, Device, bench
from anygemm.backends import registry, room
from anygemm.bench import programs, report
from anygemm.compilation import disk_cache
from anygemm.planning import tuning_store
from anygemm_builder.model.dtypes import as_dtype, product_type

from .options import chosen_device, show


def run_devices(options: argparse.Namespace) -> None:
    devices = registry.devices()
    missing = {name: problem for name in registry.names() if (problem := registry.status(name).problem)}
    facts = []
    for each in devices:
        identity = {"device": str(each), "backend": each.backend, "kind": each.kind, "name": each.name}
        facts.append(identity | {"target": asdict(each.target)})
    lines = [f"{each!s:8}{each.kind}  {each.name} ({each.target.compute_units} compute units)" for each in devices]
    lines += [f"{name:8}unavailable: {problem}" for name, problem in missing.items()]
    show(options, {"devices": facts, "unavailable": missing}, "\n".join(lines))


def _workload(shape: tuple[int, ...], options: argparse.Namespace, default_dtype: str) -> bench.Product:
    dtype = as_dtype(default_dtype if options.dtype is None else options.dtype, "--dtype")
    if options.epilogue and (options.batch > 1 or dtype.kind != "float" or dtype.size == 1):
        raise ArgumentError("--epilogue takes one product of f64, f32, f16 or bf16")
    config = Config.from_json(options.config) if options.config is not None else None
    m, n, k = shape
    return bench.Product(m, n, k, dtype, options.layout, options.batch, options.epilogue, options.precision, config)


def _workloads(options: argparse.Namespace, device: Device) -> list[bench.Workload]:
    if options.suite and (options.shapes or options.dtype or options.config or options.epilogue):
        raise ArgumentError("a suite has its own shapes and types; give either --suite or those")
    if "programs" in (options.suite or ()):
        raise ArgumentError("the programs suite is only for `anygemm bench`, with no other suite and no --plot")
    if options.suite:
        return [each for name in options.suite for each in bench.suite(name, device.kind)]
    quick = cast(list[bench.Product], bench.suite("quick", device.kind))
    shapes = options.shapes or [(each.m, each.n, each.k) for each in quick]
    return [_workload(shape, options, quick[0].dtype.name) for shape in shapes]


def run_explain(options: argparse.Namespace) -> None:
    workload = _workload(options.shape, options, "f32")
    planned = workload.plan(None if options.target else chosen_device(options), options.target)
    if not options.emit:
        explanation = planned.explain()
        show(options, explanation.facts, explanation)
    elif options.emit in ("source", "ptx", "isa"):
        text = planned.emit(options.emit).decode()
        show(options, {options.emit: text}, text)
    elif options.json:
        show(options, {options.emit: planned.emit(options.emit).hex()}, None)
    elif sys.stdout.isatty():
        raise ArgumentError(f"{options.emit} is binary; redirect it to a file")
    else:
        sys.stdout.buffer.write(planned.emit(options.emit))


def _check_fits(workload: bench.Workload, device: Device) -> None:
    if isinstance(workload, bench.Product):
        m, n, k, dtype, batch = workload.m, workload.n, workload.k, workload.dtype, workload.batch
        sizes = {"the operands": (m + n) * k * dtype.size, "the result": m * n * product_type(dtype, dtype).size}
        room.require({what: batch * size for what, size in sizes.items()}, device, "time a smaller product")


def _run_programs(options: argparse.Namespace, device: Device, errors: Console) -> None:
    timings = list(programs.run(device, options.rounds, skipped=lambda why: errors.print(f"warning: {why}")))
    facts = {"device": device.name, "results": [each._asdict() | {"ratio": each.ratio} for each in timings]}
    if options.json:
        show(options, facts, None)
    else:
        Console(width=None if sys.stdout.isatty() else 160).print(programs.table(timings, device.name))


def run_bench(options: argparse.Namespace) -> None:
    device, errors = chosen_device(options), Console(stderr=True)
    if options.suite == ["programs"] and not (options.shapes or options.dtype or options.config or options.plot):
        _run_programs(options, device, errors)
        return
    workloads = _workloads(options, device)
    for workload in workloads:
        _check_fits(workload, device)
    if options.plot:
        report.require_plotting(options.plot)
    for name in {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & os.environ.keys():
        errors.print(f"warning: {name} is set, and may slow NumPy; unset it for a fair comparison")

    # No refresh thread: it would run while a contender is being timed.
    progress = track(
        workloads, "Timing", console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    )
    results = [bench.measure(workload, device, options.rounds) for workload in progress]
    if options.json:
        facts = {"device": device.name, "geometric_mean": report.geometric_mean(results)}
        show(options, facts | {"results": [result.facts() for result in results]}, None)
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(report.table(results, device.name))
    if options.plot:
        report.plot(results, device.name, options.plot)


def run_tune(options: argparse.Namespace) -> None:
    device = chosen_device(options)
    if not options.shapes and not options.suite:
        raise ArgumentError("tune needs a shape, such as 4096x4096x1024, or a --suite")
    tuned = {str(each): each.plan(device).tune(options.candidates) for each in _workloads(options, device)}
    facts = {"store": str(tuning_store.path()), "configs": {name: config.given() for name, config in tuned.items()}}
    lines = [f"{name}: {config}" for name, config in tuned.items()]
    show(options, facts, "\n".join([*lines, f"store: {facts['store']}"]))


def run_cache(options: argparse.Namespace) -> None:
    removed = disk_cache.clear() if options.action == "clear" else 0
    entries = disk_cache.entries()
    size = sum(status.st_size for status in entries.values())
    facts = {"directory": str(disk_cache.directory()), "kernels": len(entries), "bytes": size, "removed": removed}
    text = f"{facts['directory']}: {len(entries)} kernels, {size / 2**20:.1f} of {disk_cache.MAX_BYTES >> 20} MiB"
    show(options, facts, f"removed {removed} kernels\n{text}" if removed else text)
