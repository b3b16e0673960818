"""Programs of single products: a stream of new lengths, the host's time for a call, and `batch_invariant`."""

import statistics
import time
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.bench.contest import Run

from .timing import Stage, Timing

_LENGTHS = 150
_STALL_SECONDS = 0.2
"""A call that takes this much longer than its repeat has waited for a compiler."""
_IDLE_SECONDS = 0.3


def _operands(stage: Stage, rows: int) -> tuple[Any, Any]:
    """An input, and the transpose of a layer's weight."""
    if stage.on_gpu:
        x, w = (stage.torch.randn(m, 4096, device=stage.where, dtype=stage.torch.bfloat16) for m in (rows, 4096))
    else:
        x, w = (np.random.default_rng(0).standard_normal((m, 768), np.float32) for m in (rows, 3072))
    return x, w.T


def lengths(stage: Stage) -> Iterator[Timing]:
    """Each call has an M that the process has not seen. Each library's first call, which starts it up, is left out."""
    longest = 4000 if stage.on_gpu else 500
    x, w = _operands(stage, longest)
    inputs = [x[:m] for m in np.random.default_rng(2026).choice(longest, _LENGTHS, replace=False) + 1]

    def ours(a: Any) -> Any:
        return ag.gemm(a, w, device=stage.device)

    def theirs(a: Any) -> Any:
        return a @ w

    def one_pass(multiply: Any) -> list[float]:
        time.sleep(_IDLE_SECONDS)
        return [stage.seconds(partial(multiply, each)) for each in inputs]

    theirs(x[:1].repeat(2, 1) if stage.on_gpu else x)
    new, peers, again = one_pass(ours), one_pass(theirs), one_pass(ours)
    extra = [first - second for first, second in zip(new, again, strict=True)]
    stalls = [each for each in extra if each > _STALL_SECONDS]
    others = [(new[at], peers[at]) for at in range(1, _LENGTHS) if extra[at] <= _STALL_SECONDS]
    note = (
        f"{len(stalls)} calls waited {sum(stalls):.1f} s; the median new M cost {statistics.median(extra) * 1e3:.2f} ms"
    )
    seconds, peer_seconds = map(sum, zip(*others, strict=True))
    peer = "PyTorch" if stage.on_gpu else "NumPy"
    yield Timing(f"{len(others)} new values of M up to {longest}", seconds, peer, peer_seconds, note)


def host_time(stage: Stage) -> Iterator[Timing]:
    import anygemm.torch

    torch, scale = stage.torch, 0.5
    x, weight, bias = (torch.randn(s, device=stage.where, dtype=torch.bfloat16) for s in ((8, 256), (256, 256), 256))
    turned = weight.T
    runs: dict[str, Run] = {
        "F.linear": lambda: torch.nn.functional.linear(x, weight, bias),
        "anygemm.torch.linear": lambda: anygemm.torch.linear(x, weight, bias),
        "gemm with a lambda": lambda: ag.gemm(x, turned, bias=bias, epilogue=lambda acc: ep.relu(acc) * scale),
    }

    def seconds(run: Run, calls: int = 200) -> float:  # few enough that the launch queue never fills
        stage.wait()
        return timeit.timeit(run, number=calls) / calls

    samples = [list(map(seconds, runs.values())) for _ in range(8 * stage.rounds)]
    peer, *ours = map(statistics.median, zip(*samples, strict=True))
    for name, taken in zip(list(runs)[1:], ours, strict=True):
        yield Timing(f"host time of {name}", taken, "F.linear", peer)


def invariance(stage: Stage) -> Iterator[Timing]:
    """The geometric mean over M = 1, 2, 4 and so on, with the best kernel for each."""
    x, turned = _operands(stage, 4096)
    for layout, w in (("nt", turned), ("nn", turned.contiguous() if stage.on_gpu else turned.copy(order="C"))):
        pairs = []
        for a in (x[: 2**power] for power in range(13)):
            plans = [ag.plan(ag.gemm, a, w, device=stage.device, batch_invariant=flag) for flag in (True, False)]
            pairs.append(stage.in_turns([partial(plan, a, w) for plan in plans], 0, burst_seconds=0.005))
        invariant, usual = map(statistics.geometric_mean, zip(*pairs, strict=True))
        note = f"lowest {min(second / first for first, second in pairs):.2f}x"
        yield Timing(f"batch_invariant, {layout}, M = 1 to 4096", invariant, "our default", usual, note)
