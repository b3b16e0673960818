import os
import signal

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.arrays.memory import to_host

da = pytest.importorskip("dask.array")
import anygemm.dask as agd  # noqa: E402


def small(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def marked(acc, weight):
    return ep.regions(ep.relu(acc), [21], [None, lambda x: -x]) * weight + 100 * ep.row, acc > ep.col


@pytest.mark.parametrize("depth", [16, 50])
def test_the_epilogue_runs_once_with_global_coordinates(depth):
    a, b = small(0, 37, 50), small(1, 50, 45)
    fusion = {"alpha": 2, "beta": -1, "c": small(2, 37, 45), "bias": small(3, 45), "epilogue": marked}
    fusion["epilogue_inputs"] = {"weight": small(4, 37, 1)}
    found = agd.gemm(da.from_array(a, (20, depth)), da.from_array(b, (7, 17)), **fusion)
    assert found[0].chunks == ((20, 17), (17, 17, 11))
    for lazy, expected in zip(found, ag.gemm(a, b, **fusion), strict=True):
        assert lazy.dtype == expected.dtype
        np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.mark.parametrize(
    "fusion",
    [
        {"epilogue": lambda acc: ep.regions(acc, [3], [None, np.negative], axis=0)},
        {"epilogue": lambda acc: ep.col + 0.5, "c": 1.0},
        {"alpha": 0},
    ],
)
def test_chunking_changes_nothing(fusion):
    a, b = small(0, 5, 4), small(1, 4, 5)
    a[4, 0] = np.nan
    found = agd.gemm(da.from_array(a, ((2, 0, 3), (2, 0, 2))), da.from_array(b, 3), **fusion)
    np.testing.assert_array_equal(found.compute(), ag.gemm(a, b, **fusion))


@pytest.mark.parametrize("chunk", [2, 9])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 4, 5), (5, 3)),
        ((3, 1, 4, 5), (4, 5, 3)),
        ((5,), (3, 5, 4)),
        ((4, 5), (5,)),
        ((5,), (5,)),
        ((0, 4, 5), (5, 1)),
        ((3, 0), (0,)),
    ],
)
def test_shapes_are_those_of_matmul(a, b, chunk):
    a, b = small(0, *a), small(1, *b)
    found = agd.gemm(da.from_array(a, chunk), da.from_array(b, 3))
    assert found.shape == (a @ b).shape
    np.testing.assert_array_equal(found.compute(), a @ b, strict=True)


@pytest.mark.parametrize(("a", "b"), [((4, 1, 4, 6), (4, 6, 4)), ((6,), (4, 6, 4))])
def test_coordinates_count_over_the_whole_batch(a, b):
    def numbered(acc):
        return ep.regions(acc, [3], [None, np.negative], axis=0) + 1000 * ep.batch + 100 * ep.row + 10 * ep.col

    a, b = small(0, *a), small(1, *b)
    fusion = {"c": small(2, *(a @ b).shape[:-1], 1), "bias": small(3, 4), "epilogue": numbered}
    found = agd.gemm(da.from_array(a, 2), da.from_array(b, 2), **fusion)
    np.testing.assert_array_equal(found.compute(), ag.gemm(a, b, **fusion), strict=True)


@pytest.mark.parametrize("depth", [2, 6])
@pytest.mark.parametrize("library", ["jax.numpy", "dpnp"])
def test_chunks_are_of_the_operands_kind(cpu, library, depth):
    convert = pytest.importorskip(library).asarray
    a, b = small(0, 4, 6), small(1, 6, 3)
    meta = convert(a[:0, :0])
    found = agd.gemm(da.from_array(a, (2, depth)).map_blocks(convert, meta=meta), b)
    assert type(found._meta) is type(meta)
    for block, expected in zip(found.to_delayed().ravel(), np.split(a @ b, 2), strict=True):
        block = block.compute()
        assert type(block) is type(meta)
        np.testing.assert_array_equal(to_host(block), expected, strict=True)


def test_a_single_row_may_follow_an_empty_chunk():
    a, b = small(0, 1, 4), small(1, 4, 5)
    np.testing.assert_array_equal(agd.gemm(da.from_array(a, ((0, 1), (2, 2))), b).compute(), a @ b, strict=True)


def test_partial_sums_are_not_rounded():
    a = np.float16([[2048, 1, 1, 1, 1, -2048]] * 2)
    found = agd.gemm(da.from_array(a, (2, 2)), np.ones((6, 2), np.float16)).compute()
    np.testing.assert_array_equal(found, np.full((2, 2), 4, np.float16), strict=True)
    a = np.full((2, 400), 127, np.int8)
    assert (agd.gemm(da.from_array(a, (2, 150)), a.T).compute() == 400 * 127**2).all()


@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product"])
def test_nearest_counts_over_all_the_chunks(metric):
    x, y = small(5, 40, 4), small(6, 200, 4)  # with many ties
    x[3], y[:30] = np.nan, np.nan
    found = agd.nearest(da.from_array(x, (25, 3)), da.from_array(y, ((30, 0, *[17] * 10), 4)), metric=metric)
    for lazy, expected in zip(found, ag.nearest(x, y, metric=metric), strict=True):
        np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


def test_mistakes_show_before_anything_is_computed():
    x = da.ones((4, 3), chunks=2)
    with pytest.raises(ag.ShapeError, match="K is 3"):
        agd.gemm(x, x)
    with pytest.raises(ag.ShapeError, match="unknown size"):
        agd.nearest(x[x[:, 0] > 0], x)
    with pytest.raises(ag.ArgumentTypeError, match=r"anygemm\.dask"):
        ag.gemm(x, x.T)


def test_a_cluster_finishes_although_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    a, b, victim = small(7, 160, 48), small(8, 48, 45), tmp_path / "victim"

    def die_once(block, block_id=None):
        if block_id == (2, 1) and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    lazy = da.from_array(a, (40, 16))
    fusion = {"epilogue": marked, "epilogue_inputs": {"weight": 2.0}}
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(2, threads_per_worker=1, local_directory=tmp_path, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        plan, workers = ag.plan(ag.gemm, a, b), set(client.run(os.getpid).values())
        np.testing.assert_array_equal(client.submit(plan, a, b).result(), a @ b)
        product = agd.gemm(lazy.map_blocks(die_once, meta=a[:0, :0]), b, **fusion, config=ag.Config(split_k=1))[0]
        product, indices = da.compute(product, agd.nearest(lazy, lazy).indices)
    assert int(victim.read_text()) in workers
    np.testing.assert_array_equal(product, ag.gemm(a, b, **fusion)[0])
    np.testing.assert_array_equal(indices, np.arange(160))


def test_a_packed_operand_and_batch_invariance():
    a, b = np.random.default_rng(0).standard_normal((2, 50, 50), np.float32)
    found = agd.gemm(da.from_array(a, (49, 50)), ag.pack(b), batch_invariant=True).compute()
    np.testing.assert_array_equal(found, ag.gemm(a, b, batch_invariant=True))


def test_the_k_nearest_over_many_chunks():
    x, y = small(0, 20, 6), small(1, 90, 6)
    found = agd.nearest(da.from_array(x, 12), da.from_array(y, (4, 3)), k=7, metric="inner_product")
    for lazy, expected in zip(found, ag.nearest(x, y, k=7, metric="inner_product"), strict=True):
        np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


def test_a_reduction_is_refused():
    with pytest.raises(ag.EpilogueError, match="reduce the Dask array"):
        agd.gemm(da.ones((4, 4)), da.ones((4, 4)), epilogue=ep.sum)


@pytest.mark.parametrize("operation", [agd.gemm, agd.nearest])
def test_pairs_and_quantised_operands_are_refused(operation):
    x = small(0, 4, 4)
    with pytest.raises(ag.ArgumentTypeError, match="takes no Pair"):
        operation(x, ag.Pair(x, x))
    with pytest.raises(ag.ArgumentTypeError, match="pass its dequantize"):
        operation(x, ag.Quantized(x.astype(np.int8), 1.0, element="int8", block=None))
