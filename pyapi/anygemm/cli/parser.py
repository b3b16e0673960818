"""Reads the command line, and runs the command that it names."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anygemm import Error, bench, conformance
from anygemm.bench.products import EPILOGUES, LAYOUTS
from anygemm_builder.problem.problem import PRECISIONS

from .commands import run_bench, run_cache, run_devices, run_explain, run_tune
from .conformance import run_conformance


def _shape(text: str) -> tuple[int, ...]:
    parts = text.lower().split("x")
    if len(parts) not in (1, 3) or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; write MxNxK in positive integers, such as 4096x4096x1024"
        )
    extents = tuple(map(int, parts))
    return extents if len(extents) == 3 else extents * 3  # one number stands for a cube


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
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
    several.add_argument("--suite", choices=bench.SUITES, action="append", help="may be given several times")

    parser = argparse.ArgumentParser(prog="anygemm", description="One matrix-multiply library for every device.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(function: Any, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        name = function.__name__.removeprefix("run_")
        added = commands.add_parser(name, help=summary, description=summary, parents=parents)
        added.add_argument("--json", action="store_true", help="print JSON")
        added.set_defaults(function=function)
        return added

    command(run_devices, "list the devices, and say why a back end has none")

    explain = command(run_explain, "show which kernel is chosen for a product, and why", problem)
    explain.add_argument("shape", type=_shape, help="MxNxK")
    explain.add_argument("--target", help="plan for a device that need not be present, such as sm90")
    explain.add_argument("--emit", choices=("source", "ptx", "cubin", "spirv"), help="print the kernel instead")

    tune = command(run_tune, "time the best candidates for a product, and keep the fastest for later calls", several)
    tune.add_argument("--candidates", type=_positive, default=12, help="how many to time")

    timing = command(run_bench, "time anygemm beside the fastest peer that is installed", several)
    timing.add_argument("--rounds", type=_positive, default=5, help="turns that each contender takes")
    timing.add_argument("--plot", type=Path, nargs="?", const=Path("bench.png"), help="also draw a chart to this file")

    suite = command(run_conformance, "test a back end's kernels, stage by stage, up to the first that fails")
    suite.add_argument("--backend", default="auto", help="all of its devices are tested; by default, every back end's")
    suite.add_argument("--device", help="just this one")
    suite.add_argument("--mainloop", help="just this one, such as universal")
    suite.add_argument("--atom", help="just this shape of universal: vector or scalar")
    suite.add_argument("--stage", choices=conformance.STAGES, action="append", help="may be given several times")
    suite.add_argument("--quick", action="store_true", help="only the first check of each stage")

    cache = command(run_cache, "show or clear the compiled kernels on disk")
    cache.add_argument("action", choices=("show", "clear"), nargs="?", default="show")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        return options.function(options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
    except (Error, conformance.Failure, OSError, MemoryError) as error:
        print(f"anygemm: {error}", file=sys.stderr)
        return 1
    return 0
