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
    with pytest.raises(ag.ArgumentTypeError, match=r"use anygemm\.jax"):
        jax.jit(ag.gemm)(ones(2, 2), ones(2, 2))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jax.make_jaxpr], ids=lambda each: each.__name__)
def test_no_tracer_is_taken_in_any_role(ones, transform):
    w = ones(2, 2)
    for function in (
        lambda x: ag.gemm(w, w, bias=x),
        lambda x: ag.gemm([x], w),
        lambda x: ag.grouped_gemm([w], [x])[0],
    ):
        with pytest.raises(ag.ArgumentTypeError, match=r"use anygemm\.jax"):
            transform(function)(w)


def test_an_array_can_be_donated_straight_after_a_call(ones, device):
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    out = ag.to_device(np.zeros((64, 64), np.float32), device)
    for call in (
        lambda x: ag.gemm(x, x),
        lambda x: ag.gemm(x, x, out=out),
        lambda x: ag.grouped_gemm([x], [x])[0],
        lambda x: ag.grouped_gemm([x], [x], out=[out])[0],
    ):
        x = ones(64, 64, dtype="float32") + 0
        product = call(x)
        assert (double(x) == 2).all()
        assert x.is_deleted()
        assert (np.asarray(product) == 64).all()
        if product is not out:
            assert (double(product) == 128).all()


def test_a_result_is_on_the_cpu_device_of_its_operands(cpu, python):
    script = """
import jax, numpy as np, anygemm as ag
first, second = jax.devices()
loose, x = jax.numpy.ones((6, 6)), jax.device_put(np.ones((6, 6), np.float32), second)
ag.gemm(loose, loose), ag.grouped_gemm([loose], [loose])
results = [ag.gemm(x, x), ag.gemm(loose, x), ag.gemm(np.asarray(x), x), ag.plan(ag.gemm, x, x)(x, x)]
results += ag.grouped_gemm([x], [x]) + ag.grouped_gemm([loose], [x])
print({each.device.id for each in results}, all((each == 6).all() for each in results), ag.gemm(loose, loose).device.id)
"""
    assert python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "{1} True 0\n"
