import itertools
import json
from functools import partial
from importlib import metadata

import numpy as np
import pytest

import anygemm as ag
from anygemm import bench, conformance
from anygemm.backends import registry
from anygemm.bench import products
from anygemm.bench.convolution import Filter, Layer
from anygemm.bench.grouped import Experts, Ragged
from anygemm.bench.host import HostArena
from anygemm.bench.nearest import Search
from anygemm.cli import main
from anygemm.cli.parser import build_parser
from anygemm_builder.model.dtypes import BF16, F32


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def test_devices_accounts_for_every_back_end(run):
    facts = run("devices", "--json")
    assert {device["backend"] for device in facts["devices"]} | facts["unavailable"].keys() == set(registry.names())
    assert ag.devices()[0].name in run("devices")


def test_devices_says_why_a_back_end_has_none(command, plug_in):
    unavailable = command("devices", **plug_in(broken="no_such_module:Backend"))[1]["unavailable"]
    assert "no_such_module" in unavailable.pop("broken")
    assert [name for name, reason in unavailable.items() if "install" not in reason] == []


def test_explain(run):
    arguments = ("explain", "4096x4096x4096", "--dtype", "bf16", "--target", "sm90")
    assert run(*arguments, "--json")["config"]["mainloop"] == "sm90"
    assert "other candidates" in run(*arguments)
    assert "sm80::Mainloop" in run(*arguments, "--config", '{"mainloop": "sm80"}', "--emit", "source")


def test_explain_emits_spirv(run, sycl):
    assert run("explain", "64", "--backend", "sycl", "--emit", "spirv", "--json")["spirv"].startswith("03022307")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("explain", "64", "--dtype", "half-ish"), "unsupported type"),
        (("explain", "64", "--target", "sm1"), "sm90"),
        (("explain", "64", "--config", "{"), "JSON"),
        (("explain", "64", "--target", "sm90", "--emit", "spirv", "--json"), "cannot emit"),
        (("bench", "4000000000"), "the limit is"),
        (("tune", "1000000"), "the limit is"),
        (("bench", "64", "--suite", "quick"), "either"),
        (("bench", "64", "--plot", "chart.txt"), ".png"),
    ],
)
def test_errors_are_one_message(capsys, arguments, message):
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("anygemm: ") and printed.err.count("\n") == 1
    assert message in printed.err


@pytest.mark.parametrize(
    "shape", ["4096,64,32", "4_096X64X32", "4096\u00d764\u00d732", "4096 64 32", "4096 x 64 x 32", "(4096, 64, 32)"]
)
def test_a_shape_in_any_spelling(shape):
    assert build_parser().parse_args(["explain", *shape.split()]).shape == (4096, 64, 32)
    assert build_parser().parse_args(["bench", shape, "8"]).shapes == [(4096, 64, 32), (8, 8, 8)]


def test_names_in_any_spelling(run):
    plain = (
        "explain 64x64x64 --dtype bf16 --target sm90 --layout nt --precision tf32 --epilogue gelu_tanh --emit source"
    )
    assert run("explain", "64,64,64", *(x if x[:2] == "--" else x.upper() for x in plain.split()[2:])) == run(
        *plain.split()
    )
    assert run("explain", "64", "--device", "CPU", "--backend", "Auto", "--dtype", "fp32") == run("explain", "64")
    assert build_parser().parse_args(["bench", "--suite", "Quick"]).suite == ["quick"]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"anygemm {metadata.version('anygemm')}\n"


def test_any_value_of_any_option_is_used_or_refused_in_one_line(capsys, monkeypatch):
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # bench would warn of each, on a line of its own
        monkeypatch.delenv(name, raising=False)
    values = ["", ",", "-1", "0", "1,024x8", "9" * 30, "9" * 5000, "\u00b2", "a\nb", "[" * 5000, '{"stages": 99}']
    options = ["--dtype", "--layout", "--precision", "--config", "--epilogue", "--backend", "--device"]
    lines = [f"{command} 8 {option}" for command in ("explain", "bench", "tune") for option in options]
    lines += ["explain", "bench", "tune", "cache", "explain 8 --target", "explain 8 --emit", "bench 8 --plot"]
    lines += ["bench --rounds", "bench --suite", "tune 8 --candidates", "tune 8 --batch", "conformance --stage"]
    lines += ["conformance --backend", "conformance --mainloop", "conformance --atom"]
    for line, value in itertools.product(lines, values):
        if (line.split()[-1], value) == ("--device", "0"):
            continue
        try:
            status = main([*line.split(), value])
        except SystemExit as stop:
            status = stop.code
        assert (status > 0, capsys.readouterr().err.count("\n")) == (True, 1), (line, value[:20])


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
    monkeypatch.setattr(products.Product, "ours", lambda self, arena: partial(self.operation(arena), alpha=1.001))
    with pytest.raises(conformance.Failure):
        bench.measure(bench.Product(96, 96, 96, F32), device)


@pytest.mark.parametrize(
    "workload",
    [
        bench.Product(8, 8, 16384, F32, epilogue="regions"),
        Experts(2, 8, 8, 8, F32),
        Layer(1, 8, 4, 4, 3, F32),
        Filter(128, (3, 3), F32),
        Search(8, 16, 8, F32),
    ],
    ids=str,
)
def test_each_workload_tells_a_right_result_from_zeros(cpu, workload):
    contest = workload.contest(HostArena(cpu))
    result = contest.ours()
    contest.check(result)
    with pytest.raises(conformance.Failure):
        contest.check(np.zeros_like(result))


def test_a_scattered_sum_of_many_narrow_terms_may_not_lack_a_tenth_of_them(cpu):
    arena, workload = HostArena(cpu), Ragged(200, 64, BF16, scatter_add=True)
    a = [arena.random((1, 64), BF16) for _ in range(200)]
    b = [arena.random((64, 64), BF16) for _ in range(200)]
    rows = [np.array([0])] * 200

    def summed(count):
        total = np.zeros((1, 64), BF16.numpy)
        for x, y in zip(a[:count], b[:count], strict=True):
            total += (arena.wide(x) @ arena.wide(y)).astype(BF16.numpy)
        return total

    workload._check_one_row(arena, a, b, rows, summed(200))
    with pytest.raises(conformance.Failure):
        workload._check_one_row(arena, a, b, rows, summed(180))


def test_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path))
    (tmp_path / "one.kernel").write_bytes(bytes(100))
    assert run("cache", "--json") == {"directory": str(tmp_path), "kernels": 1, "bytes": 100, "removed": 0}
    assert run("cache", "clear", "--json")["kernels"] == 0
