from functools import partial

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

import anygemm.jax as agj  # noqa: E402


@pytest.fixture
def array(device):
    """Makes random f64 arrays on the device."""
    try:
        place = jax.devices(device.kind)[0]
    except RuntimeError:
        pytest.skip("this JAX was built without CUDA")
    generator = np.random.default_rng(0)
    with jax.enable_x64(), jax.default_device(place):
        yield lambda *shape: jnp.asarray(generator.normal(size=shape))


def assert_close(found, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11), found, expected)


def scaled(x, w, bias, gain):
    return agj.gemm(x, w.T, bias=bias, epilogue=lambda acc, gain: ep.gelu(acc) * gain, epilogue_inputs={"gain": gain})


def scaled_in_jax(x, w, bias, gain):
    return jax.nn.gelu(x @ w.T + bias, approximate=False) * gain


def gradients(layer):
    return jax.grad(lambda *inputs: (layer(*inputs) ** 2).sum(), (0, 1, 2, 3))


def mapped(layer):
    return jax.vmap(layer, (0, None, None, None))


TRANSFORMS = {
    "eager": lambda layer: layer,
    "jit of grad": lambda layer: jax.jit(gradients(layer)),
    "grad of vmap": lambda layer: gradients(mapped(layer)),
    "vmap of grad": lambda layer: mapped(gradients(layer)),
    "checkpoint": lambda layer: gradients(jax.checkpoint(layer)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(array, name):
    inputs = array(2, 7, 5), array(6, 5), array(6), array(6)
    assert_close(TRANSFORMS[name](scaled)(*inputs), TRANSFORMS[name](scaled_in_jax)(*inputs))


def test_gradients_of_a_product(array):
    check_grads(scaled, (array(7, 5), array(6, 5), array(6), array(6)), order=1)


def test_a_pair_is_a_pytree(array):
    def gated(x, pair):
        return agj.gemm(x, pair, epilogue=lambda g, u: g * u)

    x, pair = array(7, 5), ag.Pair(array(5, 6), array(5, 6))
    assert_close(jax.jit(gated)(x, pair), (x @ pair.first) * (x @ pair.second))
    slopes = jax.eval_shape(jax.grad(lambda pair: gated(x, pair).sum()), pair)
    assert isinstance(slopes, ag.Pair) and slopes.shape == (5, 6)
    assert jax.tree.leaves(jax.tree.map(lambda _: None, pair)) == []  # which the constructor would refuse
    assert isinstance(jax.eval_shape(lambda marked: marked, ep.per_group(x)), ep.per_group)


def test_gradients_of_groups(array):
    def experts(x, w):
        routes = {"offsets": [3, 3, 9], "gather": [0, 4, 1, 1, 2, 3, 0, 4, 4], "scatter": [1, 1, 0, 2, 3, 4, 0, 1, 2]}
        return agj.grouped_gemm(x, w, **routes, accumulate=True, out=x)

    check_grads(jax.jit(experts), (array(5, 4), array(3, 4, 4)), order=1, modes=["rev"])


def test_gradients_of_a_convolution(array):
    x, w, layer = array(2, 9, 8, 4), array(6, 3, 3, 4), partial(agj.conv, stride=2, padding=1)
    assert_close(
        layer(x, w), jax.lax.conv_general_dilated(x, w, (2, 2), [(1, 1)] * 2, None, None, ("NHWC", "OHWI", "NHWC"))
    )
    assert_close(jax.vmap(layer, (0, None))(x, w), layer(x, w))
    check_grads(layer, (x, w), order=1, modes=["rev"])


def test_nearest_runs_in_jit_and_refuses_a_gradient(array):
    with jax.enable_x64(False):
        x, y = array(9, 4), array(30, 4)
        found = jax.jit(agj.nearest)(x, y)
        np.testing.assert_array_equal(found.indices, ((x[:, None] - y) ** 2).sum(-1).argmin(1))
        with pytest.raises(ag.ArgumentError, match="nearest has no gradient"):
            jax.grad(lambda x: agj.nearest(x, y).distances.sum())(x)


def test_a_call_is_one_custom_call_with_no_callback(array):
    text = jax.jit(agj.gemm).lower(array(7, 5), array(5, 6)).compile().as_text()
    assert text.count("custom-call(") == 1 and 'custom_call_target="anygemm"' in text and " copy(" not in text


def test_a_mistake_shows_while_tracing(array):
    with pytest.raises(ag.ShapeError, match="K is 4"):
        jax.jit(agj.gemm).trace(array(3, 4), array(3, 5))


def test_shard_map(python):
    script = """
import jax, numpy as np, anygemm.jax
from jax.sharding import Mesh, PartitionSpec as P
mesh, (x, w) = Mesh(jax.devices(), "i"), np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f")
def loss(product):
    sharded = jax.shard_map(product, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    return jax.jit(jax.grad(lambda x, w: (sharded(x, w) ** 2).sum(), (0, 1)))(x, w)
np.testing.assert_allclose(loss(anygemm.jax.gemm), loss(jax.numpy.matmul), atol=1e-4)
print(mesh.size)
"""
    assert python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").strip() == "2"
