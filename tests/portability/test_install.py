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

UNOPTIMISED = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
"""It saves time in the builds that test a way to install. The wheel is built as it is for users."""

pytestmark = pytest.mark.timeout(1800)


def run(*line, cwd, **changes):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")}
    inherited["PIP_COMPILE"] = "0"  # few of the installed modules are ever imported
    done = subprocess.run(line, cwd=cwd, env=inherited | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def shell_block(page):
    (block,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return block


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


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
    """The bin folder of an empty environment, whose path has an accent."""
    venv.create(tmp_path / "café", with_pip=True, symlinks=True)
    return tmp_path / "café/bin"


def test_from_a_wheel_and_from_git_with_intels_packages_and_without(tmp_path, sdist, checkout, programs):
    def python(*arguments, **changes):
        # The cache starts empty, so the compilers have to read the installed headers.
        changes["ANYGEMM_CACHE_DIR"] = str(tmp_path / "mon caché")
        return run(programs / "python", *arguments, cwd=tmp_path, **changes)

    def check_quick_start(backend):
        assert "relative error" in python(ROOT / "examples/quick_start.py")
        assert python("-c", "import anygemm as ag; print(ag.to_device([1.0], 'cpu').device)") == f"{backend}:0\n"

    pip = partial(python, "-m", "pip")
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, sdist)
    (wheel,) = tmp_path.glob("*.whl")
    pip("install", wheel)
    check_quick_start("sycl")
    assert python("-c", EVERY_OPERATION) == "48.0 48.0 12.0 144.0 12.0\n"
    assert python("-c", "import anygemm; print(anygemm.__version__)").strip() == wheel.name.split("-")[1]

    pip("uninstall", "--yes", "anygemm")
    pip("install", f"git+{checkout.as_uri()}", **UNOPTIMISED)
    check_quick_start("sycl")

    # Intel's runtime cannot start from a path with a space.
    programs = programs.parent.rename(tmp_path / "un café") / "bin"
    check_quick_start("host")
    assert "with a space" in python("-m", "anygemm", "devices")

    pip("uninstall", "--yes", *re.findall(r"^(intel[\w-]+|dpctl|tbb|tcmlib|umf)==", pip("freeze"), re.M))
    check_quick_start("host")
    pip("install", "--force-reinstall", "--no-deps", wheel)
    check_quick_start("host")

    # As on Arm, where the build has none of Intel's packages either.
    pip("install", "scikit-build-core", "pybind11", "cmake", "ninja")
    pip("install", "--force-reinstall", "--no-deps", "--no-build-isolation", checkout, **UNOPTIMISED)
    assert not list(programs.parent.rglob("libanygemm_sycl.so"))
    check_quick_start("host")


def test_the_commands_of_the_bring_up_guide(checkout, programs, quick_compiles):
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    flags = f"ANYGEMM_HOST_FLAGS='{quick_compiles['ANYGEMM_HOST_FLAGS']}'"
    commands = shell_block("docs/bring-up.md").replace("anygemm conformance", f"{flags} anygemm conformance")
    printed = run("bash", "-ec", commands, cwd=checkout, PATH=path, **UNOPTIMISED)
    assert "all stages passed" in printed
    assert "GFLOP/s" in printed


def test_the_commands_of_the_readme(checkout):
    """`make test` is left to `.ci/run`, which has just run it."""
    printed = run("bash", "-ec", shell_block("README.md").replace("make test\n", ""), cwd=checkout, **UNOPTIMISED)
    assert "relative error" in printed
    assert "GFLOP/s" in printed
