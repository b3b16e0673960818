import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.arrays.placement import default_device, device_named
from anygemm.backends import registry

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test` leaves it to `make portability`")


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test sees the user's tuning store, or another test's."""
    monkeypatch.setenv("ANYGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def _is_spare(backend):
    """Whether all of a back end's devices are CPUs, and host arrays go to another."""
    kinds = {device.kind for device in ag.devices(backend)}
    return kinds == {"cpu"} and default_device().backend != backend


@pytest.fixture(params=[name for name in registry.names() if not _is_spare(name)])
def device(request):
    """The first device of each back end. A spare CPU back end gets only the quick conformance run."""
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
    """The CPU device that host arrays go to."""
    return device_named("cpu")


@pytest.fixture(params=["sycl", "host"])
def each_cpu(request):
    return _first_device(request.param)


@pytest.fixture
def sycl():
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


@pytest.fixture(scope="session")
def quick_compiles():
    """An environment in which g++ takes half as long over a kernel. It is for tests that are not about g++'s code."""
    return {"ANYGEMM_HOST_FLAGS": "-O1 -Dalways_inline="}


@pytest.fixture
def plug_in(tmp_path, quick_compiles):
    """Registers back ends, given as name="module:Class". Returns a process's environment."""

    def register(**entry_points):
        metadata = tmp_path / "plug_ins-1.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plug-ins\nVersion: 1\n")
        lines = (f"{name} = {where}" for name, where in entry_points.items())
        (metadata / "entry_points.txt").write_text("\n".join(["[anygemm.backends]", *lines]))
        folders = (tmp_path, ROOT / "examples/custom_atom", ROOT / "tests/plugins", os.environ.get("PYTHONPATH"))
        return quick_compiles | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}

    return register


@pytest.fixture
def command():
    """Runs `anygemm ... --json` in a new process, and returns its exit status and what it printed."""

    def run(arguments, **environment):
        line = [sys.executable, "-m", "anygemm", *arguments.split(), "--json"]
        done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
        assert done.stdout, done.stderr
        assert "runtime error" not in done.stderr and "Sanitizer" not in done.stderr, done.stderr[-5000:]
        return done.returncode, json.loads(done.stdout)

    return run
