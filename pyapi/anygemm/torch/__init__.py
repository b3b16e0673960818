"""`gemm` and `linear` as PyTorch custom operators, with autograd. They work under `torch.compile` and CUDA graphs."""

from functools import partial

from anygemm.guesses import refuse

from .functions import gemm, linear

__all__ = ["gemm", "linear"]
__getattr__ = partial(refuse, __name__)
