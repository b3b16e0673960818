"""`gemm` and `nearest` over chunked Dask arrays. Dask does the scheduling, and each chunk is a plain call."""

from .product import gemm
from .search import nearest

__all__ = ["gemm", "nearest"]
