"""The `report` command: all that a maintainer needs to know about a device that they do not have."""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import time
from importlib import metadata

from anygemm import Device
from anygemm.arrays.placement import device_named
from anygemm.backends import registry

from .options import show

_SUITES = ("shapes", "types", "grouped", "nearest", "conv")
_PACKAGES = ("anygemm", "numpy", "torch", "dpctl", "intel-sycl-rt", "nvidia-cuda-nvrtc")
_MOST_SECONDS = 3600


def _device(options: argparse.Namespace) -> Device:
    has_gpu = any(each.kind == "gpu" for each in registry.devices(options.backend))
    return device_named(options.device or ("gpu" if has_gpu else None), options.backend)


def _commands(device: Device, quick: bool) -> list[str]:
    conformance = f"conformance --device {device}" + " --quick" * quick
    benchmarks = (f"bench --device {device} --suite {each} --rounds 3" for each in (["quick"] if quick else _SUITES))
    return ["devices --json", conformance, *benchmarks]


def _heading(device: Device) -> str:
    versions = (f"{name} {each.version}" for name in _PACKAGES for each in metadata.distributions(name=name))
    facts = [platform.platform(), f"Python {platform.python_version()}", ", ".join(versions)]
    return f"# anygemm on {device.name} ({device})\n\n" + "".join(f"- {fact}\n" for fact in facts)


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
    device, failed = _device(options), []
    with open(options.output, "w", encoding="utf-8", errors="replace") as file:
        print(_heading(device), end="", file=file, flush=True)
        for command in _commands(device, options.quick):
            print(f"anygemm {command}", file=sys.stderr, flush=True)
            passed, section = _run(command)
            print(section, end="", file=file, flush=True)
            failed += [] if passed else [command]
    verdict = f"{len(failed)} of its commands failed" if failed else "everything passed"
    show(options, {"file": str(options.output), "failed": failed}, f"wrote {options.output}; {verdict}")
    return 1 if failed else 0
