"""The package works when it is installed into a fresh environment, away from the checkout."""

import os
import re
import subprocess
import sys
import venv
from functools import partial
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

pytestmark = pytest.mark.timeout(1800)


def run(*line, cwd, **changes):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")}
    done = subprocess.run(line, cwd=cwd, env=inherited | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def shell_block(page):
    (block,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return block


@pytest.fixture
def sdist(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    return next(tmp_path.glob("*.tar.gz"))


@pytest.fixture
def checkout(tmp_path, sdist):
    folder = tmp_path / "checkout"
    run("git", "init", folder, cwd=tmp_path)
    run("tar", "--extract", "--strip-components=1", "--file", sdist, cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "--message", "All", cwd=folder)
    return folder


@pytest.fixture
def programs(tmp_path):
    """The bin folder of an empty environment."""
    venv.create(tmp_path / "fresh", with_pip=True, symlinks=True)
    return tmp_path / "fresh/bin"


def test_from_a_wheel_an_sdist_and_git(tmp_path, sdist, checkout, programs):
    python = partial(run, programs / "python", cwd=tmp_path)
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    for source in (wheel, sdist, f"git+{checkout.as_uri()}"):
        python("-m", "pip", "install", source)
        assert python("-c", EVERY_OPERATION) == "48.0 48.0 12.0 144.0 12.0\n"
        python("-m", "pip", "uninstall", "--yes", "anygemm")


def test_the_commands_of_the_bring_up_guide(checkout, programs):
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    printed = run("bash", "-ec", shell_block("docs/bring-up.md"), cwd=checkout, PATH=path)
    assert "all stages passed" in printed
    assert "GFLOP/s" in printed


def test_the_commands_of_the_readme(checkout):
    """`make test` is left to `.ci/run`, which has just run it."""
    printed = run("bash", "-ec", shell_block("README.md").replace("make test\n", ""), cwd=checkout)
    assert "relative error" in printed
    assert "GFLOP/s" in printed
