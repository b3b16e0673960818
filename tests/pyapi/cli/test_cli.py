import json

import pytest

import anygemm as ag
from anygemm import bench, conformance
from anygemm.backends import registry
from anygemm.bench import products
from anygemm.cli import main
from anygemm_builder.model.dtypes import F32


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.err if status else printed.out

    return run


def test_devices_accounts_for_every_back_end(run):
    facts = run("devices", "--json")
    assert {device["backend"] for device in facts["devices"]} | facts["unavailable"].keys() == set(registry.names())
    assert all("install" in reason for reason in facts["unavailable"].values())
    assert ag.devices()[0].name in run("devices")


def test_explain(run):
    arguments = ("explain", "4096x4096x4096", "--dtype", "bf16", "--target", "sm90")
    assert run(*arguments, "--json")["config"]["mainloop"] == "sm90"
    assert "other candidates" in run(*arguments)
    assert "sm80::Mainloop" in run(*arguments, "--config", '{"mainloop": "sm80"}', "--emit", "source")


def test_explain_emits_spirv(run, cpu):
    assert run("explain", "64", "--backend", "sycl", "--emit", "spirv", "--json")["spirv"].startswith("03022307")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("explain", "64", "--dtype", "half-ish"), "unsupported type"),
        (("explain", "64", "--target", "sm1"), "sm90"),
        (("explain", "64", "--config", "{"), "JSON"),
        (("explain", "64", "--target", "sm90", "--emit", "spirv", "--json"), "cannot emit"),
        (("bench", "64", "--suite", "quick"), "either"),
        (("bench", "64", "--plot", "chart.txt"), ".png"),
    ],
)
def test_errors_are_one_message(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_bench(run, tmp_path):
    facts = run(
        "bench", "96x80x64", "--rounds", "1", "--epilogue", "regions", "--json", "--plot", str(tmp_path / "chart.png")
    )
    (result,) = facts["results"]
    assert result["ratio"] == pytest.approx(min(result["peer_seconds"].values()) / result["seconds"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "geometric mean" in run("bench", "96", "--rounds", "1")


@pytest.mark.parametrize("dtype", ["bool", "int16"])
def test_bench_accepts_sums_that_wrap(run, dtype):
    assert f"8x8x800 {dtype}" in run("bench", "8x8x800", "--dtype", dtype, "--rounds", "1")


def test_bench_refuses_to_time_a_wrong_result(device, monkeypatch):
    monkeypatch.setattr(products, "gemm", lambda a, b, **keywords: 1.001 * ag.gemm(a, b, **keywords))
    with pytest.raises(conformance.Failure):
        bench.measure(bench.Product(96, 96, 96, F32), device)


def test_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "one.kernel").write_bytes(bytes(100))
    assert run("cache", "--json") == {"directory": str(tmp_path), "kernels": 1, "bytes": 100, "removed": 0}
    assert run("cache", "clear", "--json")["kernels"] == 0
