"""The `report` command: all that a maintainer needs to know about a device that they do not have."""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import time
from importlib import metadata

from anygemm import Device, Error
from anygemm.arrays.placement import device_named

from .options import show

_SUITES = ("squares", "shapes", "grouped", "nearest", "conv")
_PACKAGES = ("anygemm", "numpy", "torch", "dpctl", "intel-sycl-rt", "nvidia-cuda-nvrtc")
_MOST_SECONDS = 3600
_NOTE = "Where PyTorch does not reach a GPU, its times include the copies from and to the host."


def _device(options: argparse.Namespace) -> Device:
    return device_named(options.device or "gpu", options.backend)


def _commands(device: Device, quick: bool) -> list[str]:
    conformance = f"conformance --device {device}" + " --quick" * quick
    benchmarks = (f"bench --device {device} --suite {each} --rounds 3" for each in (["quick"] if quick else _SUITES))
    return [conformance, *benchmarks]


def _system() -> list[str]:
    versions = (f"{name} {each.version}" for name in _PACKAGES for each in metadata.distributions(name=name))
    return [platform.platform(), f"Python {platform.python_version()}", ", ".join(versions)]


def _start(options: argparse.Namespace) -> tuple[list[str], list[str], list[str]]:
    """The facts at the top of the report, the commands to run, and what has failed already."""
    facts, commands = _system(), ["devices --json"]
    try:
        device = _device(options)
        facts.append(f"Device: {device.name} ({device})")
        commands += _commands(device, options.quick)
        return [*facts, f"Compiler: {device.plugin.compiler_identity(device.target, device)}", _NOTE], commands, []
    except Error as error:
        print(f"anygemm: {error}", file=sys.stderr)
        return [*facts, f"Failed: {error}"], commands, ["setting up the device"]


def _run(command: str) -> tuple[bool, str]:
    """Runs a command in a process of its own, since a kernel on new hardware may crash or hang."""
    line, start = [sys.executable, "-m", "anygemm", *shlex.split(command)], time.monotonic()
    try:
        done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_MOST_SECONDS)
        passed, output, ending = done.returncode == 0, done.stdout, f"Exit status {done.returncode}"
    except subprocess.TimeoutExpired as hung:
        passed, output, ending = False, hung.stdout or b"", "Stopped"
    section = f"\n## anygemm {command}\n\n{ending}, after {time.monotonic() - start:.0f} s.\n\n"
    return passed, section + f"```text\n{os.fsdecode(output).rstrip()}\n```\n"


def run_report(options: argparse.Namespace) -> int:
    with open(options.output, "w", encoding="utf-8", errors="replace") as file:
        facts, commands, failed = _start(options)
        print("# anygemm report\n", *(f"- {fact}" for fact in facts), sep="\n", file=file, flush=True)
        for command in commands:
            print(f"anygemm {command}", file=sys.stderr, flush=True)
            passed, section = _run(command)
            print(section, end="", file=file, flush=True)
            failed += [] if passed else [command]
    verdict = f"these failed: {', '.join(failed)}" if failed else "everything passed"
    show(options, {"file": str(options.output), "failed": failed}, f"wrote {options.output}; {verdict}")
    return 1 if failed else 0
