"""What cannot fit in memory is refused before anything is compiled, with the limit in the message."""

import resource
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends import room
from anygemm.compilation import kernels


def ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


def windows(side):
    """A byte-swapped matrix of overlapping rows, which a dense copy would blow up."""
    return np.lib.stride_tricks.sliding_window_view(np.zeros(2 * side - 1, ">f4"), side)


def tune(operation, *shapes, **keywords):
    return ag.Plan(operation, [ag.TensorSpec(each, "f32") for each in shapes], keywords, None).tune()


@pytest.fixture
def four_gib_more(monkeypatch):
    ag.devices()
    monkeypatch.setattr(kernels, "program", lambda *_: pytest.fail("a kernel was loaded for a call that is refused"))
    usual = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 4 * 2**30, usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, usual)


OVERSIZED = {
    "a result": lambda: ag.gemm(ones(40_000, 1), ones(1, 40_000)),
    "results that fit one by one": lambda: ag.gemm(ones(25_000, 1), ones(1, 25_000), epilogue=lambda x: (x, -x)),
    "a list of 4 TiB": lambda: ag.grouped_gemm([ones(2**15, 1)] * 1024, [ones(1, 2**15)] * 1024),
    "a list of a few huge results": lambda: ag.grouped_gemm([ones(2**30, 1)] * 4, [ones(1, 2**30)] * 4),
    "a plan for such a list": lambda: ag.plan(ag.grouped_gemm, [ones(2**30, 1)] * 4, [ones(1, 2**30)] * 4),
    "a stack": lambda: ag.grouped_gemm(ones(2**24, 1), ones(2, 1, 2**16), offsets=np.array([1, 2**24])),
    "neighbours": lambda: ag.nearest(ones(2**30, 4), ones(4, 4)),
    "the workspace of nearest": lambda: ag.nearest(ones(4, 64), ones(2**30, 64)),
    "a padded convolution": lambda: ag.conv(ones(1, 2, 2, 1), ones(1, 1, 1, 1), padding=2**19),
    "an image": lambda: ag.convolve2d(ones(2**20, 2**20), ones(3, 3)),
    "a staged operand": lambda: ag.gemm(windows(2**17), ones(2**17)),
    "a staged entry of a list": lambda: ag.grouped_gemm([windows(2**17)], [ones(2**17, 1)]),
    "tuning": lambda: tune(ag.gemm, (10**6, 10**6), (10**6, 10**6)),
    "tuning with a small result": lambda: tune(ag.gemm, (8, 2**28), (2**28, 8)),
    "tuning nearest": lambda: tune(ag.nearest, (8, 2**28), (8, 2**28)),
}


@pytest.mark.parametrize("call", OVERSIZED.values(), ids=OVERSIZED)
def test_oversized_work(four_gib_more, call):
    with pytest.raises(ag.OutOfMemoryError, match=r"the limit is \d"):
        call()


def test_too_many_candidates():
    with pytest.raises(ag.ArgumentError, match="the limit is 1000"):
        ag.Plan(ag.gemm, (ones(8, 8), ones(8, 8)), {}, None).tune(10**9)


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/pod/job", "pod/memory.max"), ("4:memory:/pod", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, file):
    for name, text in {"proc/self/cgroup": f"1:cpu:/\n{membership}\n", f"sys/fs/cgroup/{file}": f"{2**30}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(room, "_ROOT", tmp_path)
    with pytest.raises(ag.OutOfMemoryError, match=r"1\.5 GiB for the result.*limit is 1\.0 GiB \(the container's"):
        ag.gemm(ones(20_000, 1), ones(1, 20_000))
