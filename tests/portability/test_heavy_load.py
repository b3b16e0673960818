"""The load tests that are too slow for `make test`. They run while kernels are compiled in the background."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from anygemm.compilation import disk_cache

ROOT = Path(__file__).parent.parent.parent
MULTIPLY = """
import numpy as np, anygemm as ag
print(ag.gemm(np.ones((70, 70), np.float32), np.ones((70, 70), np.float32), device=0).sum())
"""
BUSY_MULTIPLY = f"\nimport busy_compiler{MULTIPLY}"
CHANGING_LENGTHS = """
import numpy as np, anygemm as ag
from concurrent.futures import ThreadPoolExecutor
from anygemm.compilation import kernels
from anygemm.planning import choice

def worst(search):
    return choice._fitted(search.stand_ins, search.stand_ins.candidates[-1], search.builder, search.problem, False)

choice._Search.without_stalling = worst  # so the short lengths have a better kernel to move to
compile_in_background, compiles = kernels.compile_in_background, []
kernels.compile_in_background = lambda *arguments: compiles.append(compile_in_background(*arguments)) or compiles[-1]
generator = np.random.default_rng(0)
x, w = (generator.standard_normal(shape, np.float32) for shape in ((203, 1000), (264, 1000)))
w = w.T
first = {m: ag.gemm(x[:m], w, device=0) for m in (2, 3, 4, 33, 203)}

def work(seed):
    generator = np.random.default_rng(seed)
    while not any(each and each.done() for each in compiles):  # the `python` fixture's timeout bounds this
        m = generator.choice(list(first))
        assert (ag.gemm(x[:m], w, device=0) == first[m]).all(), m
    return all((ag.gemm(x[:m], w, device=0) == first[m]).all() for m in first for _ in range(70))

with ThreadPoolExecutor(8) as pool:
    print(all(pool.map(work, range(8))))
"""


def test_the_quick_load_tests(plug_in, tmp_path):
    environment = os.environ | plug_in()
    (tmp_path / "sitecustomize.py").write_text("import busy_compiler")  # which reaches the processes that they start
    line = [sys.executable, "-m", "pytest", "-q", "tests/pyapi/planning/test_load.py"]
    done = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "sitecustomize" not in done.stderr, done.stdout[-3000:] + done.stderr[-3000:]


def test_threads_get_the_same_bits_while_their_calls_move_to_better_kernels(python, tmp_path):
    assert python(CHANGING_LENGTHS, ANYGEMM_CACHE_DIR=str(tmp_path)) == "True\n"


def test_eight_processes_start_on_an_empty_cache(python, plug_in, tmp_path):
    environment = plug_in() | {"ANYGEMM_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(8) as pool:
        printed = set(pool.map(partial(python, **environment), [BUSY_MULTIPLY] * 2 + [MULTIPLY] * 6))
    assert printed == {"343000.0\n"}
    assert {each.name.startswith("partial-") for each in (tmp_path / "cache").iterdir()} == {False}


def test_a_process_is_killed_while_it_writes_a_cache(python, plug_in, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    dying = "import os; os.replace = lambda old, new: (os.truncate(old, 99), os.kill(os.getpid(), 9))"
    killed = subprocess.run(
        [sys.executable, "-c", f"import anygemm; {dying}{BUSY_MULTIPLY}"], env=os.environ | plug_in()
    )
    assert killed.returncode == -signal.SIGKILL
    assert python(BUSY_MULTIPLY, **plug_in()) == "343000.0\n"
    disk_cache.clear()
    assert not list((tmp_path / "cache").iterdir())


def test_memory_stays_flat_over_changing_shapes():
    """This fills the caches of one operation. With no arguments, the tool makes 100,000 calls of eight."""
    line = [sys.executable, ROOT / "tools/soak.py", "cpu", "gemm", "--calls", "15000"]
    done = subprocess.run(line, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.stdout.endswith("memory stayed flat\n"), done.stdout + done.stderr[-3000:]
