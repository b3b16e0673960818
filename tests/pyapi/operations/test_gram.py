"""A matrix times its own transpose."""

import pickle

import numpy as np
import pytest

import anygemm as ag


@pytest.mark.parametrize(("dtype", "shape"), [("f4", (900, 333)), ("c8", (500, 150)), ("f8", (2, 9000, 70))])
def test_one_triangle_is_computed_and_the_result_is_exactly_symmetric(cpu, dtype, shape):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape))
    x = (real + 1j * imaginary if dtype == "c8" else real).astype(dtype)
    assert ag.Plan(ag.gemm, (x.mT, x), {}, None).config.schedule == "triangle"
    found = ag.gemm(x.mT, x)
    np.testing.assert_array_equal(found, found.mT)
    np.testing.assert_allclose(found, x.mT @ x, atol=1e3 * np.finfo(dtype).eps * np.sqrt(shape[-2]))


def test_operands_that_only_start_together_are_not_mirrored(cpu):
    x, y = np.random.default_rng(1).integers(-3, 4, (2, 200, 200)).astype(np.float32)
    plan = ag.plan(ag.gemm, x, x.T)
    for a, b in ((x, x.T), (x, y.T), (x, x), (x[:150], x.T), (x[:, :150], x.T[:150])):
        np.testing.assert_array_equal(ag.gemm(a, b), a.astype(int) @ b.astype(int))
    np.testing.assert_array_equal(plan(x, y.T), x.astype(int) @ y.T.astype(int))
    with pytest.raises(ag.ConfigError, match="its own transpose"):
        ag.gemm(x, y.T, config=ag.Config(schedule="triangle"))


def test_complex_products_are_symmetric_at_any_size_unless_rows_must_be_invariant(cpu):
    real, imaginary = np.random.default_rng(2).standard_normal((2, 200, 500), np.float32)
    for n in (20, 33, 200):
        z = (real + 1j * imaginary)[:n]
        found = ag.gemm(z, z.T)
        np.testing.assert_array_equal(found, found.T)
        np.testing.assert_array_equal(ag.gemm(z, z.T, out=np.empty_like(found)), found)
    assert ag.Plan(ag.gemm, (z, z.T), {"batch_invariant": True}, None).config.schedule == "tiled"


def test_a_pickled_plan_keeps_its_triangle(cpu):
    x = np.ones((900, 333), np.float32)
    plan = ag.Plan(ag.gemm, (x.T, x), {"config": ag.Config(schedule="triangle")}, None)
    assert pickle.loads(pickle.dumps(plan)).config == plan.config
