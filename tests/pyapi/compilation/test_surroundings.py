"""Compiling in a process that is interrupted, short of memory, or without its usual folders."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import anygemm as ag
from anygemm.backends import registry
from anygemm.compilation import disk_cache, in_flight, kernels
from anygemm.planning import tuning_store

PRELUDE = """
import os, pathlib, resource, shutil, signal, threading, numpy as np, anygemm as ag
from anygemm.backends import registry
backend, a = registry.backend_named(os.environ["BACKEND"]), np.ones((8, 8), np.float32)

def multiply():
    if backend.name == "cuda":  # NVRTC needs no device
        return "sm90" in repr(ag.plan(ag.gemm, a, a, target="sm90", config=ag.Config(mainloop="universal")))
    return (ag.gemm(a, a, backend=backend.name, config=ag.Config(split_k=1, repack=(False, False))) == 8).all()
"""


@pytest.fixture(params=registry.names())
def first_compile(request, python, tmp_path):
    """Runs a script after the prelude, in a new process with an empty cache."""
    if request.param == "cuda":
        pytest.importorskip("cuda.bindings")
    elif not ag.devices(request.param):
        pytest.skip(f"{request.param}: {registry.status(request.param).problem}")
    usual = {"BACKEND": request.param, "ANYGEMM_CACHE_DIR": str(tmp_path / "cache")}
    return lambda script, **environment: python(PRELUDE + script, **usual | environment).splitlines()


def test_a_deleted_working_folder_and_accents_under_an_ascii_locale(first_compile, tmp_path):
    home = tmp_path / "chez Ren\u00e9e"
    (home / "gone").mkdir(parents=True)
    script = """
home = os.environ["HOME"]
from anygemm_builder.codegen import emitter
for package in ("anygemm_builder", backend.package):  # the headers are installed below the home folder too
    shutil.copytree(emitter.include_directory(package), f"{home}/{package}/include")
emitter.files = lambda package: pathlib.Path(home, package)
os.chdir(home + "/gone")
os.rmdir(home + "/gone")
threading.stack_size(256 << 10)
print(multiply(), os.readlink("/proc/self/cwd").endswith("(deleted)"), threading.stack_size() == 256 << 10)
"""
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    folders = {"HOME": str(home), "TMPDIR": str(home), "ANYGEMM_CACHE_DIR": "~/cach\u00e9"}
    assert first_compile(script, **ascii_only, **folders) == ["True True True"]
    assert list((home / "cach\u00e9").glob("*.kernel"))


def test_too_little_memory_and_then_ctrl_c(first_compile):
    script = """
backend.name == "cuda" or ag.devices(backend.name)[0].native
usual = resource.getrlimit(resource.RLIMIT_AS)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (250 << 20), usual[1]))
try:
    multiply()
except ag.OutOfMemoryError as error:
    print("ulimit -v" in str(error))
resource.setrlimit(resource.RLIMIT_AS, usual)

os.setpgid(0, 0)
if backend.name == "cuda":  # for a moment as it starts, NVRTC handles Ctrl-C itself
    backend.compile("", registry.target_named("sm90"), None)
compile, compiles = backend.compile, []
def interrupted(*arguments):
    compiles.append(threading.Timer(0.1, os.killpg, (0, signal.SIGINT)))  # as a terminal does
    compiles[-1].start()
    return compile(*arguments)
backend.compile = interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    multiply()
except KeyboardInterrupt:
    print(multiply(), len(compiles))
"""
    assert first_compile(script) == ["True", "True 1"]


def test_ctrl_c_leaves_the_compile_to_the_threads_that_wait_for_it():
    started, may_end, runs = threading.Event(), threading.Event(), []

    def work():
        runs.append(1)
        started.set()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait(60)
        return b"image"

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: started.wait() and in_flight.run("key", lambda: b"image"))
        with pytest.raises(KeyboardInterrupt):
            in_flight.run("key", work)
        assert not other.done()
        may_end.set()
        assert (other.result(), runs) == (b"image", [1])
    signal.signal(signal.SIGINT, usual)


def test_no_temporary_folder(sycl, monkeypatch, tmp_path):
    """The host back end's compiler would turn to another folder by itself."""
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(ag.BackendError, match=r"needs a temporary folder, but .*missing.*set TMPDIR"):
        kernels.image(sycl.plugin, "// never compiled", sycl.target, sycl)


@pytest.mark.parametrize("log", ["cc1plus: out of memory allocating 65536 bytes", "Killed signal terminated program"])
def test_a_compiler_that_runs_out_of_memory(cpu, monkeypatch, log):
    def compile(*_):
        raise ag.BackendError(log)

    monkeypatch.setattr(cpu.plugin, "compile", compile)
    with pytest.raises(ag.OutOfMemoryError, match="ran out of memory: the limit is"):
        kernels.image(cpu.plugin, "// never compiled", cpu.target, cpu)


def test_paths_from_the_environment(monkeypatch, tmp_path):
    def chosen(**environment):
        for name in ("ANYGEMM_CACHE_DIR", "ANYGEMM_TUNING_FILE", "XDG_CACHE_HOME"):
            monkeypatch.setenv(name, environment.get(name, ""))
        return disk_cache.directory(), tuning_store.path()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert chosen(XDG_CACHE_HOME="~/x", ANYGEMM_TUNING_FILE="~/t") == (tmp_path / "x/anygemm", tmp_path / "t")
    assert chosen(XDG_CACHE_HOME="relative")[0] == tmp_path / ".cache/anygemm"
    assert chosen(ANYGEMM_CACHE_DIR="$HOME/a b")[0] == tmp_path / "a b"
    assert chosen(ANYGEMM_CACHE_DIR="stays here")[0] == tmp_path / "stays here"
    monkeypatch.chdir("/")
    assert disk_cache.directory() == tmp_path / "stays here"

    monkeypatch.chdir(tmp_path)
    chosen(ANYGEMM_CACHE_DIR="~nobody-at-all/cache")
    disk_cache.write("key", b"image")
    assert list(tmp_path.iterdir()) == []


def test_a_compile_keeps_its_temporary_folder_during_the_exit(python):
    script = """
import os, tempfile, threading
from anygemm.compilation import in_flight

def compile():
    with tempfile.TemporaryDirectory() as folder:
        begun.set()
        in_flight._exiting.wait()
        print(os.path.isdir(folder), flush=True)

begun = threading.Event()
in_flight.start_in_background(compile)
begun.wait()
"""
    assert python(script) == "True\n"
