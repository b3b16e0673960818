"""anygemm for PyTorch: `accelerate` for a whole model, and `gemm` and `linear` with autograd."""

from functools import partial

from anygemm.guesses import refuse

from .acceleration import accelerate, left_on_pytorch
from .functions import gemm, linear
from .layers import blank_layer as blank_layer  # a pickled layer names it
from .loss import linear_cross_entropy

__all__ = ["accelerate", "gemm", "left_on_pytorch", "linear", "linear_cross_entropy"]
__getattr__ = partial(refuse, __name__)
