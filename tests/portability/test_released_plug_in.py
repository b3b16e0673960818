"""A plug-in that was written for a release still works."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def from_history(commit, folder, destination):
    archive = subprocess.run(["git", "archive", f"{commit}:{folder}"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history does not hold {commit}")
    destination.mkdir()
    subprocess.run(["tar", "--extract", "--directory", destination], input=archive.stdout, check=True)


def test_the_example_plug_in_of_interface_1(tmp_path, plug_in, command):
    package = tmp_path / "anygemm_released"
    from_history("4b60035", "examples/host_backend/anygemm_host", package)
    source = (package / "backend.py").read_text()
    (package / "backend.py").write_text(re.sub(r'"(anygemm_)?host"', r'"\1released"', source))
    environment = plug_in(released="anygemm_released.backend:HostBackend")
    stages = ("launch", "barrier", "copies", "gemm", "epilogue", "grouped", "nearest", "convolution")
    options = "".join(f" --stage {stage}" for stage in stages)
    status, facts = command(f"conformance --backend released --quick{options}", **environment)
    assert (status, facts["failed"]) == (0, None)
    assert {each["stage"] for each in facts["passed"]} == set(stages)
