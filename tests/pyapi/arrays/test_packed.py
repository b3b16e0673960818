import pickle
from copy import deepcopy

import numpy as np
import pytest

import anygemm as ag
from anygemm.arrays.placement import default_device


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def test_it_is_a_snapshot_that_serves_every_length_and_its_transpose(device):
    w, x = whole_numbers(131, 403), whole_numbers(300, 403)
    packed, original = ag.pack(w, device), w.copy()
    w[:] = 7
    assert (packed.shape, packed.T.shape, packed.device) == ((131, 403), (403, 131), device)
    assert packed.nbytes == 131 * 403 * 4
    for m in (300, 77, 1, 299):
        np.testing.assert_array_equal(ag.gemm(x[:m], packed.T), x[:m] @ original.T)
    np.testing.assert_array_equal(ag.gemm(x[:77, :131], packed), x[:77, :131] @ original)


def test_operands_of_one_layout_each_keep_their_own_values(device):
    x, weights = whole_numbers(77, 403), [whole_numbers(131, 403, seed=seed) for seed in range(3)]
    packed = [ag.pack(w, device).T for w in weights]
    plan = ag.plan(ag.gemm, x, packed[0])
    for w, each in [*zip(weights, packed, strict=True)] * 2:
        np.testing.assert_array_equal(ag.gemm(x, each), x @ w.T)
        np.testing.assert_array_equal(plan(x, each), x @ w.T)


def test_it_goes_wherever_its_source_would(device):
    x, y = whole_numbers(50, 24), np.random.default_rng(1).standard_normal((90, 24), np.float32)
    for packed in [ag.pack(y, device)] * 2:
        distances = np.linalg.norm(x[:, None] - y, axis=-1)
        np.testing.assert_array_equal(ag.nearest(x, packed).indices, distances.argmin(1))

    experts = whole_numbers(2, 24, 40)
    found = ag.grouped_gemm(x, ag.pack(experts, device), offsets=[20, 50])
    np.testing.assert_array_equal(found, np.concatenate([x[:20] @ experts[0], x[20:] @ experts[1]]))

    image, filters = whole_numbers(1, 9, 9, 8), whole_numbers(40, 3, 3, 8)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcij,oijc->nhwo", windows, filters)
    np.testing.assert_array_equal(ag.conv(image, ag.pack(filters, device)), expected)


def test_a_pickle_holds_only_the_values(device):
    w = whole_numbers(5, 7)
    packed = ag.pack(w, device).T
    state = {"format": 1, "dtype": "f32", "shape": (7, 5), "data": w.T.tobytes()}
    assert packed.__reduce__() == (ag.unpickle_packed, (state,))
    restored = pickle.loads(pickle.dumps(packed))
    np.testing.assert_array_equal(restored.numpy(), w.T)
    assert restored.device is default_device()
    assert deepcopy(packed) is packed
    with pytest.raises(ag.ArgumentError, match="upgrade"):
        ag.unpickle_packed(state | {"format": 2})


def test_a_plan_of_it_can_be_pickled(cpu):
    x, w = whole_numbers(77, 403), whole_numbers(131, 403)
    plan, packed = pickle.loads(pickle.dumps((ag.plan(ag.gemm, x, ag.pack(w).T), ag.pack(w))))
    np.testing.assert_array_equal(plan(x, packed.T), x @ w.T)


def test_what_cannot_be_packed_or_written(cpu):
    for given in (3.0, np.zeros(()), "weights", np.zeros(3, "U1"), ag.TensorSpec((2, 2), "f32")):
        with pytest.raises(ag.Error, match=r"\bw\b"):
            ag.pack(given)
    square = np.eye(3, dtype=np.float32)
    with pytest.raises(ag.Error, match="out"):
        ag.gemm(square, square, out=ag.pack(square))
