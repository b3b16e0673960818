import os

import numpy as np
import pytest

import anygemm as ag

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")


@pytest.fixture
def ones(device):
    try:
        where = jax.devices(device.kind)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {device.kind}")
    return lambda *shape, dtype="float32": jax.device_put(jax.numpy.ones(shape, dtype), where)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_operation_gives_jax_arrays(ones, dtype):
    x = ones(6, 4, dtype=dtype)
    results = {
        4: ag.gemm(x, x.T),
        6: ag.grouped_gemm([x.T], [x])[0],
        8: ag.conv(x[None], ones(3, 2, 4, dtype=dtype)),
        2: ag.convolve2d(x, ones(1, 2, dtype=dtype), "valid"),
        0: ag.nearest(x, x).indices,
    }
    for expected, result in results.items():
        assert isinstance(result, jax.Array)
        assert result.devices() == x.devices()
        assert (np.asarray(result) == expected).all()
    assert results[4].dtype == x.dtype


def test_pending_work_is_awaited(ones):
    x = ones(700, 700)
    assert (ag.gemm(x @ x / 700, x) == 700).all()


def test_they_cannot_be_written_or_traced(ones):
    with pytest.raises(ag.ArgumentError, match="read-only"):
        ag.gemm(ones(2, 2), ones(2, 2), out=ones(2, 2))
    with pytest.raises(ag.ArgumentTypeError, match="outside jit"):
        jax.jit(ag.gemm)(ones(2, 2), ones(2, 2))
