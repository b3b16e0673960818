"""The portable headers under the compiler's sanitizers, through the host back end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SWEEP = Path(__file__).parent.parent.parent / "tools/sanitize.py"


def sanitized(sanitizers, work_items, *script, **environment):
    runtime = "libtsan.so" if sanitizers == "thread" else "libasan.so"
    libraries = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in (runtime, "libstdc++.so")]
    calls = "--param=asan-instrumentation-with-call-threshold=0"  # inline checks take three times as long to compile
    environment |= {
        "CXX": "g++",
        "ANYGEMM_HOST_FLAGS": f"-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all {calls}",
        "ANYGEMM_HOST_WORK_ITEMS": str(work_items),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # Older sanitizer runtimes cannot place their shadow memory in a fully randomised address space.
    line = ["setarch", "-R", "env", f"LD_PRELOAD={' '.join(libraries)}", sys.executable, *script]
    return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("sanitizers", "work_items"), [("address,undefined", 1), ("address,undefined", 64), ("thread", 64)]
)
def test_every_operation(sanitizers, work_items):
    done = sanitized(sanitizers, work_items, SWEEP, "host")
    assert (done.returncode, done.stdout) == (0, "swept host:0\n"), done.stderr[-5000:]


def test_the_thread_sanitizer_would_see_a_missing_barrier(plug_in):
    script = "-m", "anygemm", "conformance", "--backend", "no_barrier", "--stage", "barrier"
    assert "data race" in sanitized("thread", 64, *script, **plug_in(no_barrier="faulty:NoBarrier")).stderr
