"""A large product inside `jax.jit`, against the same product outside it."""

import os
from collections.abc import Iterator

import anygemm as ag

from .timing import Stage, Timing

_CHAIN = 8
"""Each product feeds the next, so that the device works while the host queues."""


def jitted(stage: Stage) -> Iterator[Timing]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other contender needs memory too
    import jax

    import anygemm.jax

    side, dtype = (8192, "bfloat16") if stage.on_gpu else (1024, "float32")
    a, b = (jax.random.normal(jax.random.key(seed), (side, side), dtype) / side**0.5 for seed in range(2))
    inside, outside = jax.jit(anygemm.jax.gemm), [stage.torch.from_dlpack(each) for each in (a, b)]

    def in_jit() -> None:
        product = a
        for _ in range(_CHAIN):
            product = inside(product, b)
        product.block_until_ready()

    def plain() -> None:
        product = outside[0]
        for _ in range(_CHAIN):
            product = ag.gemm(product, outside[1])
        stage.wait()

    ours, peer = (each / _CHAIN for each in stage.in_turns([in_jit, plain], 1))
    yield Timing(f"{side}x{side}x{side} {dtype} inside jax.jit", ours, "anygemm.gemm", peer)
