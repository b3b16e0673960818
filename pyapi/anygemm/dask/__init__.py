"""`gemm` and `nearest` over chunked Dask arrays. Dask does the scheduling, and each chunk is a plain call.

The examples assume `import anygemm.dask` and `import dask.array as da`.
"""

from functools import partial
from importlib.util import find_spec

from anygemm.guesses import refuse

if find_spec("dask") is None:
    raise ModuleNotFoundError('anygemm.dask needs Dask: pip install "dask[array,distributed]"', name="dask")

from .product import gemm
from .search import nearest

__all__ = ["gemm", "nearest"]
__getattr__ = partial(refuse, __name__)
