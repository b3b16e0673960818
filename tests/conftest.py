import os
import subprocess
import sys

import pytest

import anygemm as ag
from anygemm import registry


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test sees the user's tuning store, or another test's."""
    monkeypatch.setenv("ANYGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture(params=registry.names())
def device(request):
    """The first device of each back end."""
    status = registry.status(request.param)
    if not status.devices:
        pytest.skip(f"{request.param}: {status.problem}")
    return status.devices[0]


def _first_device(backend):
    if not ag.devices(backend):
        pytest.skip(f"{backend}: {registry.status(backend).problem}")
    return ag.devices(backend)[0]


@pytest.fixture
def cpu():
    return _first_device("sycl")


@pytest.fixture
def gpu():
    return _first_device("cuda")


@pytest.fixture
def python():
    """Runs a script in a new process, and returns what it printed."""

    def run(script, **environment):
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
