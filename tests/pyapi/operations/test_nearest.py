"""What `nearest` does with its arguments. The conformance stages test its kernels."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.nearest import distances


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "inner_product"])
def test_against_brute_force(device, metric):
    x, y = normal(0, 90, 24), normal(1, 333, 24)
    every = distances(x[:, None], y, metric)
    best = every.argmax(1) if metric == "inner_product" else every.argmin(1)
    found = ag.nearest(x, y, metric=metric, device=device)
    assert (found.indices.dtype, found.distances.dtype) == (np.int64, np.float32)
    np.testing.assert_array_equal(found.indices, best)
    np.testing.assert_allclose(found.distances, every[np.arange(90), best], rtol=1e-5)


def test_far_from_the_origin(device):
    x, y = normal(2, 2000, 32) + 1000, normal(3, 1000, 32) + 1000
    expected = [distances(row, y, "sqeuclidean").argmin() for row in x]
    assert np.mean(ag.nearest(x, y, device=device).indices == expected) >= 0.995


def test_a_far_candidate_harms_no_other(device):
    x, y = normal(2, 300, 32), normal(3, 1000, 32)
    y[0], y[500] = 1e9, -1e30
    expected = [distances(row, y, "sqeuclidean").argmin() for row in x]
    assert (ag.nearest(x, y, device=device).indices == expected).all()
    cosine = ag.nearest(1e20 * x[:2], y[499:502], metric="cosine", device=device)
    assert (cosine.indices != 1).all()
    assert np.isnan(cosine.distances).all()


@pytest.mark.parametrize(
    ("rows", "value"), [(np.s_[::32], 1e4), (np.s_[::4], 1e4), (np.s_[400:], 1e30), (np.s_[9:], np.finfo("f4").max)]
)
def test_periodic_outliers_and_padding_do_not_become_the_centre(device, rows, value):
    x, y = normal(2, 300, 32), normal(3, 1024, 32)
    y[rows] = value
    expected = [distances(row, y, "sqeuclidean").argmin() for row in x]
    assert (ag.nearest(x, y, device=device).indices == expected).all()


def test_one_feature_and_none(device):
    assert [each.tolist() for each in ag.nearest([[4096]], [[4096.5], [4096.25]], device=device)] == [[1], [0.25]]
    assert [each.tolist() for each in ag.nearest(normal(0, 2, 0), normal(0, 3, 0), device=device)] == [[0, 0], [0, 0]]


def test_integers_are_measured_as_floats(device):
    indices, measured = ag.nearest(np.uint8([[0, 255]]), np.uint8([[255, 0], [3, 251]]), device=device)
    assert (indices.tolist(), measured.tolist(), measured.dtype) == ([1], [5], np.float32)


def test_no_queries(device):
    indices, measured = ag.nearest(normal(0, 0, 3), normal(0, 4, 3), device=device)
    assert (indices.shape, measured.shape) == ((0,), (0,))


def test_out_may_be_strided_partial_or_part_of_an_input(device):
    x, y, indices = normal(4, 500, 24), normal(5, 40, 24), np.full(1000, -7)
    expected = ag.nearest(x, y, device=device)
    found = ag.plan(ag.nearest, x, y, device=device)(x, y, out=(indices[::2], None))
    assert isinstance(found, ag.Neighbours)
    assert (indices[::2] == expected.indices).all()
    assert (indices[1::2] == -7).all()
    ag.nearest(x, y, out=(None, x[::-1, 0]), device=device)
    np.testing.assert_array_equal(x[::-1, 0], expected.distances)


@pytest.mark.parametrize("target", ["sm90", "avx2"])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(10**7, 10240, 1280, "f32"), (10**7, 10240, 769, "f16"), (1, 10**7, 128, "f32")]
)
def test_extra_memory_is_linear_and_the_device_is_filled(target, m, n, k, dtype):
    plan = ag.Plan(ag.nearest, (ag.TensorSpec((m, k), dtype), ag.TensorSpec((n, k), dtype)), {}, target)
    facts = plan.explain().facts
    assert facts["workspace_bytes"] <= 8 * m + 8 * n * (k + 32) + 2**20
    (multiply,) = (each for each in facts["launches"] if each["purpose"] == "multiply")
    assert multiply["groups"] >= 0.95 * plan.target.compute_units


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": normal(0, 0, 3)}, ValueError, "no candidate"),
        ({"y": normal(0, 3, 5)}, ValueError, "3 features.*so 5; did you mean to transpose y"),
        ({"metric": "manhattan"}, ValueError, "'euclidean', 'sqeuclidean', 'cosine', 'inner_product'"),
        ({"x": normal(0, 3)}, ValueError, r"x\[None, :\]"),
        ({"x": np.ones((2, 3), complex)}, TypeError, "real numbers"),
        ({"out": np.zeros(2)}, TypeError, "tuple"),
        ({"out": (np.zeros(2), np.zeros(2))}, TypeError, "int64 indices"),
        ({"out": (np.zeros(3, int), None)}, ValueError, r"out\[0\] has shape \(3,\)"),
    ],
)
def test_mistakes(device, changes, error, message):
    with pytest.raises(error, match=message) as caught:
        ag.nearest(**{"x": normal(0, 2, 3), "y": normal(0, 4, 3), "device": device} | changes)
    assert isinstance(caught.value, ag.Error)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_the_k_nearest_agree_with_scikit_learn(device, metric):
    neighbors = pytest.importorskip("sklearn.neighbors")
    x, y = normal(0, 90, 24), normal(1, 3333, 24)
    if metric == "inner_product":
        best = (-(x.astype(float) @ y.T)).argsort(1)[:, :20]
        expected = np.take_along_axis(x @ y.T, best, 1)
    else:
        search = neighbors.NearestNeighbors(n_neighbors=20, algorithm="brute", metric=metric).fit(y.astype(float))
        expected, best = search.kneighbors(x.astype(float))
    found = ag.nearest(x, ag.pack(y, device), k=20, metric=metric)
    np.testing.assert_array_equal(found.indices, best, strict=True)
    np.testing.assert_allclose(found.distances, expected, rtol=1e-5)


def test_a_k_of_one_keeps_its_axis_and_identical_rows_come_in_order(device):
    x, y = normal(0, 5, 24), np.tile(normal(1, 1, 24), (3000, 1))
    assert ag.nearest(x, y, k=np.int64(1), device=device).indices.tolist() == [[0]] * 5
    assert ag.nearest(x, y, k=20, device=device).indices.tolist() == [list(range(20))] * 5
    assert ag.nearest(x[:0], y, k=20, device=device).distances.shape == (0, 20)


@pytest.mark.parametrize("k", [0, -1, 1025, 2.0, True, "3"])
def test_a_bad_k(k):
    with pytest.raises(ag.Error, match="from 1 to 1024"):
        ag.nearest(normal(0, 5, 4), normal(1, 5, 4), k=k)


@pytest.mark.parametrize("target", ["avx2", "sm90"])
def test_the_lists_do_not_grow_with_the_candidates(target):
    def workspace(n):
        x, y = ag.TensorSpec((16384, 128), "f16"), ag.TensorSpec((n, 128), "f16")
        return ag.Plan(ag.nearest, (x, y), {"k": 10}, target).explain().facts["workspace_bytes"]

    for n in (10**5, 10**6, 10**7):  # each candidate has its norm
        assert workspace(n) - 4 * n < 2**27
