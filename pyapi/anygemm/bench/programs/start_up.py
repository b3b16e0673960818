"""How long the first call of each kind takes, when it has to compile its kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import anygemm as ag
from anygemm import epilogue as ep

from .timing import Stage, Timing


def _long_epilogue(acc: Any) -> Any:
    for _ in range(20):
        acc = ep.gelu(acc)
    return acc


def first_calls(stage: Stage) -> Iterator[Timing]:
    def ones(*shape: int) -> ag.Array:
        return ag.to_device(np.ones(shape, np.float16 if stage.on_gpu else np.float32), stage.device)

    x, stack = ones(512, 512), ones(4, 512, 512)
    calls = {
        "gemm": partial(ag.gemm, x, ones(512, 512)),
        "conv": partial(ag.conv, ones(8, 28, 28, 64), ones(64, 3, 3, 64), padding=1),
        "grouped_gemm": partial(ag.grouped_gemm, x, stack, offsets=[128, 256, 384, 512]),
        "nearest": partial(ag.nearest, x, ones(4096, 512)),
        "gemm with 20 GELUs": partial(ag.gemm, x, ones(512, 512), epilogue=_long_epilogue),
    }
    for name, call in calls.items():
        yield Timing(f"the first {name}", stage.seconds(call), "its repeat", stage.seconds(call))
