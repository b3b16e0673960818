"""Draws a seed's operation, and has the cases of `gemm`."""

from collections.abc import Callable

import numpy as np

import anygemm as ag

from .convolutions import conv, convolve2d
from .grouped import listed, stacked
from .nearest import nearest
from .operands import Operands
from .outputs import check_all
from .sinks import Sink
from .trial import ANY_TYPE, Refused, Trial


def gemm(trial: Trial) -> None:
    trial.begin("gemm", *ANY_TYPE)
    batch, (m, n, k) = trial.pick((), (), (3,)), (trial.extent(most) for most in (400, 400, 600))
    operands = Operands(trial)
    sink = Sink(trial, ("row", "col"))
    (a, on_a), (halves, on_b) = operands.a(*batch, m, k), operands.b(*trial.pick((), batch), k, n)
    alpha = trial.keywords["alpha"] = trial.pick(1, 1, -2)
    sums = [alpha * (a @ b) for b in halves]
    if trial.chance(0.3):
        c, trial.keywords["c"] = trial.addend("c", trial.pick((n,), (m, 1), (m, n)))
        sums = [each + c for each in sums]
    if trial.chance(0.3):
        biases, trial.keywords["bias"] = operands.bias(n)
        sums = [each + bias for each, bias in zip(sums, biases, strict=True)]

    outputs = sink.expected(sums, sink.weight((m, 1), (m, n), (n,)), row=np.arange(m)[:, None], col=np.arange(n))
    sink.direct(outputs, [each.room(trial) for each in outputs])
    check_all(outputs, trial.run(ag.gemm, on_a, on_b))


def try_seed(device: str, seed: int, describe: Callable[[str], None]) -> None:
    """Draws one case and runs it. Raises if it goes wrong."""
    trial = Trial(device, seed, describe)
    case = trial.pick(
        gemm, gemm, gemm, gemm, stacked, stacked, stacked, listed, listed, nearest, conv, conv, convolve2d
    )
    try:
        case(trial)
    except Refused as refusal:
        describe(f"refused, as the manual says: {refusal}")
