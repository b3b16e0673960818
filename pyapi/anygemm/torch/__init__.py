"""`gemm` and `linear` as PyTorch custom operators, with autograd. They work under `torch.compile` and CUDA graphs."""

from .functions import gemm, linear

__all__ = ["gemm", "linear"]
