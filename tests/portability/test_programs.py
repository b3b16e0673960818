"""The benchmark of whole programs, which starts processes with empty caches."""

import json

import pytest

from anygemm.bench import programs
from anygemm.cli import main


def test_a_program_is_timed_from_an_empty_cache_and_again_from_a_warm_one(capsys, monkeypatch):
    for name in programs.PROGRAMS.keys() - {"lengths"}:
        monkeypatch.delitem(programs.PROGRAMS, name)
    assert main(["bench", "--suite", "programs", "--device", "cpu", "--json"]) == 0
    cold, warm = json.loads(capsys.readouterr().out)["results"]
    assert "an empty cache" in cold["program"] and "a warm cache" in warm["program"]
    assert warm["ratio"] == pytest.approx(warm["peer_seconds"] / warm["seconds"])
