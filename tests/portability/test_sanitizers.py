"""The portable headers, the core and the host back end under the compiler's sanitizers.

With ANYGEMM_SANITIZE=all, each sanitizer watches the whole sweep, which takes twice as long.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
PACKAGES = Path(sysconfig.get_path("purelib"))
INCLUDES = [sysconfig.get_path("include"), PACKAGES / "torch/include"]  # PyTorch has pybind11's headers

# The sweep's arguments for a CPU, and for a GPU of 64 work-items. Every second job still reaches every feature.
USUAL_SWEEPS = {
    "address,undefined": {1: "--part 0 2", 64: "--part 1 2"},
    "thread": {1: "callers matrix_units", 64: "operations groups sinks"},
}

pytestmark = pytest.mark.timeout(1800)


def flags(sanitizers):
    """Without inlining, a kernel compiles ten times as fast, and no access is optimised away."""
    return f"-O0 -Dalways_inline= -fsanitize={sanitizers} -fno-sanitize-recover=all"


def sanitized(sanitizers, work_items, *arguments, **environment):
    """Runs Python with these arguments."""
    runtime = "libtsan.so" if sanitizers == "thread" else "libasan.so"
    libraries = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in (runtime, "libstdc++.so")]
    environment |= {
        "CXX": "g++",
        "ANYGEMM_HOST_FLAGS": flags(sanitizers),
        "ANYGEMM_HOST_WORK_ITEMS": str(work_items),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own
        "TSAN_OPTIONS": f"halt_on_error=1 suppressions={Path(__file__).with_name('thread_sanitizer.supp')}",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # Older sanitizer runtimes cannot place their shadow memory in a fully randomised address space.
    line = ["setarch", "-R", "env", f"LD_PRELOAD={' '.join(libraries)}", sys.executable, *arguments]
    return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("sanitizers", USUAL_SWEEPS)
def test_the_sweep(private_build, sanitizers):
    site = private_build(f"g++ {flags(sanitizers)}", INCLUDES, host="wide_host:WideHost")
    path = os.pathsep.join(map(str, (site, ROOT / "tests/plugins", PACKAGES)))
    for work_items, usual in USUAL_SWEEPS[sanitizers].items():
        chosen = [] if os.environ.get("ANYGEMM_SANITIZE") == "all" else usual.split()
        # -S keeps the installed anygemm from taking the place of this build.
        done = sanitized(sanitizers, work_items, "-S", ROOT / "tools/sanitize.py", "host", *chosen, PYTHONPATH=path)
        assert done.returncode == 0, done.stderr[-5000:]
        assert done.stdout.startswith("swept host:0")


def test_the_thread_sanitizer_would_see_a_missing_barrier(plug_in):
    script = "-m", "anygemm", "conformance", "--backend", "no_barrier", "--stage", "barrier"
    assert "data race" in sanitized("thread", 64, *script, **plug_in(no_barrier="faulty:NoBarrier")).stderr
