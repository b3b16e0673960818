"""Importing this module keeps a background compile going until the process ends. It returns when the first starts."""

import random
import threading
import time

import anygemm as ag
from anygemm.compilation import kernels

_started = threading.Event()


def _compile_for_ever():
    square = ag.TensorSpec((64, 64), "f32")
    while True:
        addend = random.random()  # it is part of the source, so no cache has the kernel
        plan = ag.Plan(
            ag.gemm, (square, square), {"epilogue": lambda acc, addend=addend: acc + addend, "device": 0}, None
        )
        while (compiling := kernels.compile_in_background(plan.device, plan._blueprint.schedule)) is None:
            time.sleep(0.01)  # another compile is under way
        _started.set()
        compiling.result()


threading.Thread(target=_compile_for_ever, daemon=True).start()
assert _started.wait(120), "no background compile started"
