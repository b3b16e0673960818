"""anygemm for JAX: operations that run on XLA's own buffers, under `jit`, `vmap`, `grad` and `shard_map`.

The examples assume `import anygemm.jax`, `import jax` and `import jax.numpy as jnp`.
"""

from functools import partial

from anygemm.guesses import refuse

from . import pytrees as pytrees  # importing it registers them with JAX
from .functions import conv, gemm, grouped_gemm, nearest

__all__ = ["conv", "gemm", "grouped_gemm", "nearest"]
__getattr__ = partial(refuse, __name__)
