"""`gemm` and `nearest` over chunked Dask arrays. Dask does the scheduling, and each chunk is a plain call."""

from importlib.util import find_spec

if find_spec("dask") is None:
    raise ModuleNotFoundError('anygemm.dask needs Dask: pip install "dask[array,distributed]"', name="dask")

from .product import gemm
from .search import nearest

__all__ = ["gemm", "nearest"]
