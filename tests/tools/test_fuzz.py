import importlib
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TOOLS = Path(__file__).parents[2] / "tools"

FAULTY = """
import os, signal, time

def attempt(device, seed, describe):
    describe(f"the case of {seed}")
    if seed == 1:
        raise ValueError("a wrong result")
    if seed == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if seed == 3:
        time.sleep(1000)
"""


@pytest.fixture
def fuzzing(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return lambda module: importlib.import_module(f"fuzzing.{module}")


def test_a_few_seeds_pass():
    line = [sys.executable, TOOLS / "fuzz.py", "cpu", "0", "3", "--processes", "1"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3 of 3 seeds passed, from 0 to 2\n"), done.stdout + done.stderr


def test_a_run_goes_on_after_an_error_a_crash_and_a_hang(fuzzing, tmp_path, monkeypatch, capsys):
    (tmp_path / "faulty_seeds.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    attempt = importlib.import_module("faulty_seeds").attempt

    assert fuzzing("workers").failing_seeds(attempt, "cpu", range(5), processes=1, patience=2) == [1, 2, 3]
    wrong, crashed, hung = capsys.readouterr().out.split("seed ")[1:]
    assert "the case of 1" in wrong and "ValueError: a wrong result" in wrong
    assert "the case of 2" in crashed and f"status {-signal.SIGKILL}" in crashed
    assert "the case of 3" in hung and "not finished after 2 seconds" in hung


def test_a_wrong_element_is_noticed(fuzzing):
    output = fuzzing("outputs").Output(np.array([1.0, 2.5, 300.0]), "int8")
    output.check(np.int8([1, 2, 127]), "out")
    with pytest.raises(AssertionError, match="1 of 3 elements are wrong"):
        output.check(np.int8([1, 3, 127]), "out")
