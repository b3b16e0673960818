"""Reads the command line, and runs the command that it names."""

import argparse
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from anygemm import Error, bench, conformance
from anygemm.bench.products import EPILOGUES, LAYOUTS
from anygemm.compilation.disk_cache import expanded
from anygemm.planning.plans import FORMS
from anygemm.planning.tuning import MOST_CANDIDATES
from anygemm_builder.model.spelling import Names
from anygemm_builder.problem.problem import PRECISION_NAMES

from .commands import run_bench, run_cache, run_devices, run_explain, run_tune
from .conformance import run_conformance
from .report import run_report
from .values import OneShape, Shapes, count, name_among

_MOST_ROUNDS = 10_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Says what is wrong in one line, without the usage."""
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}\n")


def _one_of(noun: str, names: Iterable[str]) -> dict[str, Any]:
    return name_among(Names(noun, names))


def build_parser() -> argparse.ArgumentParser:
    problem = _Parser(add_help=False)
    problem.add_argument("--dtype", help="the operands' type, such as f32, bf16 or int8")
    problem.add_argument(
        "--layout", **_one_of("layout", LAYOUTS), default="nn", help="t marks a transposed operand: nt is A @ B.T"
    )
    problem.add_argument("--batch", type=count(), default=1)
    problem.add_argument("--precision", **name_among(PRECISION_NAMES), default="ieee")
    problem.add_argument("--config", help='fields of a Config as JSON, such as \'{"mainloop": "sm80"}\'')
    problem.add_argument("--epilogue", **_one_of("epilogue", EPILOGUES), help="applied after a bias")
    problem.add_argument("--backend", default="auto")
    problem.add_argument("--device", help="cpu, gpu, or a name from `anygemm devices`")

    several = _Parser(add_help=False, parents=[problem])
    several.add_argument("shapes", action=Shapes, nargs="*", help="MxNxK")
    several.add_argument(
        "--suite", **_one_of("suite", [*bench.SUITES, "programs"]), action="append", help="may be given several times"
    )

    parser = _Parser(prog="anygemm", description="One matrix-multiply library for every device.")
    parser.add_argument("--version", "-V", action="version", version=f"anygemm {metadata.version('anygemm')}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(function: Any, summary: str, *parents: _Parser) -> argparse.ArgumentParser:
        name = function.__name__.removeprefix("run_")
        added = commands.add_parser(name, help=summary, description=summary, parents=parents)
        added.add_argument("--json", action="store_true", help="print JSON")
        added.set_defaults(function=function)
        return added

    command(run_devices, "list the devices, and say why a back end has none")

    explain = command(run_explain, "show which kernel is chosen for a product, and why", problem)
    explain.add_argument("shape", action=OneShape, nargs="+", help="MxNxK")
    explain.add_argument("--target", help="plan for a device that need not be present, such as sm90")
    explain.add_argument("--emit", **_one_of("form", FORMS), help="print the kernel instead")

    tune = command(run_tune, "time the best candidates for a product, and keep the fastest for later calls", several)
    tune.add_argument("--candidates", type=count(MOST_CANDIDATES), default=12, help="how many to time")

    timing = command(run_bench, "time anygemm beside the fastest peer that is installed", several)
    timing.add_argument("--rounds", type=count(_MOST_ROUNDS), default=5, help="turns that each contender takes")
    timing.add_argument(
        "--plot", type=expanded, nargs="?", const=Path("bench.png"), help="also draw a chart to this file"
    )

    suite = command(run_conformance, "test a back end's kernels, stage by stage, up to the first that fails")
    suite.add_argument("--backend", default="auto", help="all of its devices are tested; by default, every back end's")
    suite.add_argument("--device", help="just this one")
    suite.add_argument("--mainloop", help="just this one, such as universal")
    suite.add_argument("--atom", help="just this one, such as vector, scalar or mfma")
    suite.add_argument(
        "--software", action="store_true", help="on a CPU, test the software forms of GPUs' matrix instructions instead"
    )
    suite.add_argument(
        "--stage", **_one_of("stage", conformance.STAGES), action="append", help="may be given several times"
    )
    suite.add_argument("--quick", action="store_true", help="only the first check of each stage")

    report = command(
        run_report, "run conformance and the benchmarks on a device, and write a report to attach to a bug"
    )
    report.add_argument("--backend", default="auto")
    report.add_argument("--device", help="by default the best GPU")
    report.add_argument("--output", type=expanded, default=Path("anygemm-report.md"), help="the file to write")
    report.add_argument("--quick", action="store_true", help="quick conformance, and one short benchmark")

    cache = command(run_cache, "show or clear the compiled kernels on disk")
    cache.add_argument("action", **_one_of("action", ("show", "clear")), nargs="?", default="show")
    return parser


def _one_line(error: BaseException) -> str:
    """An error's message. A list of reasons goes on the same line, but a compiler's log stays as it is."""
    text = str(error) or type(error).__name__
    if "log:" in text or isinstance(error, conformance.Failure):
        return text
    return re.sub(r"\s*\n\s*", "; ", text.strip()).replace(":; ", ": ")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold letters that the locale lacks
    options = build_parser().parse_args(arguments)
    try:
        return options.function(options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
    except KeyboardInterrupt:
        print("anygemm: interrupted", file=sys.stderr)
        return 130
    except (Error, conformance.Failure, OSError, MemoryError) as error:
        print(f"anygemm: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0
