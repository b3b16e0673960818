"""anygemm for PyTorch: `accelerate` for a whole model, and the fused operations with autograd.

The examples assume `import anygemm.torch` and `import torch`.
"""

from functools import partial

from anygemm.guesses import refuse

from .acceleration import accelerate, left_on_pytorch
from .functions import conv, gemm, grouped_gemm
from .layers import blank_layer as blank_layer  # a pickled layer names it
from .linear_layer import linear
from .loss import linear_cross_entropy

__all__ = ["accelerate", "conv", "gemm", "grouped_gemm", "left_on_pytorch", "linear", "linear_cross_entropy"]
__getattr__ = partial(refuse, __name__)
