import os

import pytest

from anygemm.compilation import disk_cache

MULTIPLY = """
import numpy as np, anygemm as ag
backend = type(ag.devices()[0].plugin)
compile, compiled = backend.compile, []
backend.compile = lambda *args: compiled.append(1) or compile(*args)
for size in (100, 106):
    a = np.ones((size, size), np.float32)
    assert (ag.gemm(a, a, device=0, config=ag.Config(block=(4, 16), tile=(64, 64, 16), split_k=1)) == size).all()
print(len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_rebuilt(folder, python):
    compiled = int(python(MULTIPLY))
    assert compiled == len(disk_cache.entries()) >= 1
    assert int(python(MULTIPLY)) == 0
    entry = next(iter(disk_cache.entries()))
    entry.write_bytes(entry.read_bytes()[:1000])
    assert int(python(MULTIPLY)) == 1


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, python):
    (tmp_path / "file").touch()
    assert int(python(MULTIPLY, ANYGEMM_CACHE_DIR=str(tmp_path / "file" / "cache"))) >= 1


def test_entries_are_private_and_others_are_not_trusted(folder):
    disk_cache.write("key", b"image")
    (entry,) = disk_cache.entries()
    assert (folder.stat().st_mode | entry.stat().st_mode) & 0o077 == 0
    assert disk_cache.read("key") == b"image"
    entry.chmod(0o666)
    assert disk_cache.read("key") is None


def test_the_least_recently_used_entry_goes_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for age, key in enumerate(("first", "second")):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    disk_cache.read("first")
    disk_cache.write("third", bytes(1000))
    assert sorted(path.stem for path in disk_cache.entries()) == ["first", "third"]


def test_clear_leaves_other_files(folder):
    disk_cache.write("key", b"image")
    (folder / "notes.txt").touch()
    assert disk_cache.clear() == 1
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
