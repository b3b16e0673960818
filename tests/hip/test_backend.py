"""What the HIP back end does without ROCm. tests/portability has the rest."""

import sys
from types import SimpleNamespace

import pytest

import anygemm as ag
from anygemm_gpu.cupy_arrays import CUDA, ROCM, Cupy
from anygemm_hip.runtime import libraries

SQUARE = ag.TensorSpec((4096, 4096), "f16")


def test_without_rocm_nothing_is_loaded_and_the_reason_says_what_to_install(python, command, tmp_path):
    script = "import sys, anygemm; print([each for each in sys.modules if each.startswith('anygemm_hip.')])"
    assert python(script) == "[]\n"
    if "rocm" not in getattr(sys.modules.get("torch"), "__version__", ""):
        assert "set ROCM_PATH" in command("devices", ROCM_PATH=str(tmp_path))[1]["unavailable"]["hip"]


@pytest.mark.parametrize(("package", "file"), [("torch", "libhiprtc.so"), ("_rocm_sdk_core", "libhiprtc.so.7")])
def test_pytorchs_libraries_come_before_those_of_rocm_path(tmp_path, monkeypatch, package, file):
    for folder in (tmp_path / package / "lib", tmp_path / "rocm/lib"):
        folder.mkdir(parents=True)
        (folder / file).touch()
    (tmp_path / package / "__init__.py").write_text("raise AssertionError('it must not be imported')")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(sys, "path", [])
    assert libraries.folder.__wrapped__() == tmp_path / "rocm/lib"
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert libraries.folder.__wrapped__() == tmp_path / package / "lib"


@pytest.mark.parametrize("is_hip", [False, True])
def test_cupys_arrays_go_to_the_back_end_that_it_was_built_for(monkeypatch, is_hip):
    class Array:
        pass

    cupy = SimpleNamespace(ndarray=Array, cuda=SimpleNamespace(runtime=SimpleNamespace(is_hip=is_hip)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert (Cupy(CUDA).owns(Array()), Cupy(ROCM).owns(Array())) == (not is_hip, is_hip)


@pytest.mark.parametrize(
    ("target", "atom"),
    [("gfx90a", "mfma"), ("MI300X", "mfma"), ("gfx1100", "wmma_gfx11"), ("gfx1201", "wmma_gfx12")],
)
def test_planning_needs_no_rocm(target, atom):
    assert ag.Plan(ag.gemm, (SQUARE, SQUARE), {}, target).config.atom == atom


def test_another_chips_atom_is_refused():
    with pytest.raises(ag.ConfigError, match="there is no atom 'mfma'"):
        ag.Plan(ag.gemm, (SQUARE, SQUARE), {"config": ag.Config(atom="mfma")}, "gfx1100")


def test_a_report_without_a_gpu_says_why(command, tmp_path):
    if ag.devices("hip"):
        pytest.skip("there is an AMD GPU")
    status, facts = command(f"report --backend hip --output {tmp_path}/report.md")
    assert (status, facts["failed"]) == (1, ["setting up the device"])
    assert "- Failed: there is no gpu device" in (tmp_path / "report.md").read_text()
