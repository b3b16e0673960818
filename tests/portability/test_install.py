"""Installed into a fresh environment, away from the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
EVERY_OPERATION = """
import sys, numpy as np, anygemm as ag
from importlib.resources import files
x = np.ones((4, 3), np.float32)
assert ag.__file__.startswith(sys.prefix)
assert all((files(package) / "py.typed").is_file() for package in ("anygemm", "anygemm_builder"))
assert (files("anygemm") / "_core.pyi").is_file()
print(
    ag.gemm(x, x.T).sum(),
    ag.grouped_gemm([x], [x.T])[0].sum(),
    ag.conv(x[None], x[None]).sum(),
    ag.convolve2d(x, x).sum(),
    ag.nearest(x, 2 * x, metric="sqeuclidean").distances.sum(),
)
"""


@pytest.mark.timeout(1800)
def test_from_a_wheel_an_sdist_and_git_and_with_a_plug_in(tmp_path, command):
    def run(*line):
        environment = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")
        }
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
        return done.stdout

    venv.create(tmp_path / "fresh", with_pip=True, symlinks=True)
    python = tmp_path / "fresh/bin/python"
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    (wheel,), (sdist,), repository = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz"), tmp_path / "repository"
    run("git", "init", repository)
    run("tar", "--extract", "--strip-components=1", "--file", sdist, "--directory", repository)
    run("git", "-C", repository, "add", ".")
    run("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "--message", "All")
    for source in (wheel, sdist, f"git+{repository.as_uri()}"):
        run(python, "-m", "pip", "install", source)
        assert run(python, "-c", EVERY_OPERATION) == "48.0 48.0 12.0 144.0 12.0\n"
        if not str(source).startswith("git+"):
            run(python, "-m", "pip", "uninstall", "--yes", "anygemm")

    run(python, "-m", "pip", "install", ROOT / "examples/host_backend")
    status, facts = command("conformance --backend host --quick", python, OCL_ICD_FILENAMES="")
    assert (status, facts["failed"]) == (0, None)
