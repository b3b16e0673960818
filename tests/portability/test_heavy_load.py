"""The load tests that are too slow for `make test`: processes that share a cache, and thousands of shapes."""

import gc
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import anygemm as ag
from anygemm.compilation import disk_cache

MULTIPLY = """
import numpy as np, anygemm as ag
print(ag.gemm(np.ones((70, 70), np.float32), np.ones((70, 70), np.float32), device=0).sum())
"""


def test_eight_processes_start_on_an_empty_cache(python, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        printed = set(pool.map(lambda _: python(MULTIPLY, ANYGEMM_CACHE_DIR=str(tmp_path)), range(8)))
    assert printed == {"343000.0\n"}
    assert not list(tmp_path.glob("partial-*"))


def test_a_process_is_killed_while_it_writes_a_cache(python, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    dying = "import os; os.replace = lambda old, new: (os.truncate(old, 99), os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", f"import anygemm; {dying}{MULTIPLY}"]).returncode == -signal.SIGKILL
    assert python(MULTIPLY) == "343000.0\n"
    disk_cache.clear()
    assert not list(tmp_path.iterdir())


def test_memory_stays_flat_over_changing_shapes(cpu):
    a, config = (
        np.ones((300, 300), np.float32),
        ag.Config(atom="vector", block=(4, 16), tile=(64, 64, 16), loaders=("pack", "pack"), swap=False),
    )

    def held_after(shapes):
        for number in shapes:
            ag.gemm(a[: 2 + number % 100, :9], a[:9, : 2 + number // 100], config=config)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    full, later = held_after(range(1200)), held_after(range(1200, 2400))
    tracemalloc.stop()
    assert later < 1.1 * full
