"""What `grouped_gemm` does with its arguments. The conformance stages test its kernels."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.arrays.lists import ArrayList


def ones(*shape):
    return np.ones(shape, np.float32)


def small(generator, *shape):
    return generator.integers(-3, 4, shape).astype(np.float32)


def ragged(seed, count=7, most=40):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, most, (count, 3))
    return [small(generator, m, k) for m, _, k in sizes], [small(generator, k, n) for _, n, k in sizes]


def assert_all_equal(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def test_lists_give_a_list(device):
    a, b = ragged(0)
    assert_all_equal(ag.grouped_gemm(a, b, device=device), [x @ y for x, y in zip(a, b, strict=True)])


def test_empty_groups(device):
    found = ag.grouped_gemm([ones(0, 3), ones(2, 3), ones(2, 0)], [ones(3, 2), ones(3, 0), ones(0, 4)], device=device)
    assert_all_equal(found, [ones(0, 2), ones(2, 0), 0 * ones(2, 4)])
    assert_all_equal(ag.grouped_gemm([ones(0, 3)] * 2, [ones(3, 2)] * 2, device=device), [ones(0, 2)] * 2)
    assert ag.grouped_gemm([], [], device=device) == []
    out = ones(2, 2)
    assert ag.grouped_gemm([], [], scatter=[], out=out, accumulate=True, device=device) is out
    assert ag.grouped_gemm(ones(0, 4), ones(2, 4, 3), offsets=[0, 0], device=device).shape == (0, 3)
    assert (ag.grouped_gemm(ones(3, 4), ones(0, 4, 3), offsets=[], bias=ones(0, 3), device=device) == 0).all()


def test_host_offsets_and_rows_past_the_last(device):
    found = ag.grouped_gemm(ones(8, 8), ones(2, 8, 8), offsets=[2, 5], bias=ones(8), device=device)
    assert (found.T == [9] * 5 + [0] * 3).all()


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize(("dtype", "k"), [(np.float32, 1), (np.float16, 24)])
def test_groups_start_at_any_row_of_a_column_major_stack(device, dtype, k, repack):
    generator, ends = np.random.default_rng(9), [3, 70, 329, 512]
    a, b = small(generator, k, 512).astype(dtype).T, small(generator, 4, k, 32).astype(dtype)
    operands = ag.to_device(a.T, device).T, ag.to_device(b, device)
    found = ag.grouped_gemm(*operands, offsets=ends, config=ag.Config(repack=(repack, False))).numpy()
    assert_all_equal(np.split(found, ends[:-1]), [x @ y for x, y in zip(np.split(a, ends[:-1]), b, strict=True)])


def test_a_host_out_keeps_what_is_not_addressed(device):
    out = 7 * ones(4, 6)
    ag.grouped_gemm(ones(3, 2), ones(1, 2, 3), offsets=[3], scatter=[2, -1, 0], out=out[:, :3], device=device)
    assert out.tolist() == [[2, 2, 2, 7, 7, 7], [7] * 6] * 2
    ag.grouped_gemm([ones(1, 3)], [ones(3, 2)], scatter=[([1], [5, 0])], out=out, device=device)
    assert out[1].tolist() == [3, 7, 7, 7, 7, 3]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("deterministic", [False, True])
def test_against_add_at(device, seed, deterministic):
    (a, b), generator = ragged(seed), np.random.default_rng(seed)
    picks = [generator.integers(-1, len(x), generator.integers(30)) for x in a]
    places = [
        (generator.integers(-1, 9, len(x)), generator.integers(-1, 9, y.shape[1]))
        for x, y in zip(picks, b, strict=True)
    ]
    out, expected = ones(9, 9), ones(10, 10)  # -1 lands in the spare row and column
    for x, y, picked, where in zip(a, b, picks, places, strict=True):
        np.add.at(expected, np.ix_(*where), (x[picked] @ y) * (picked >= 0)[:, None])
    keywords = {"accumulate": True, "deterministic": deterministic, "device": device}
    assert ag.grouped_gemm(a, b, gather=picks, scatter=places, out=out, **keywords) is out
    np.testing.assert_array_equal(out, expected[:9, :9])


@pytest.mark.parametrize("form", ["stacked", "lists"])
def test_deterministic_sums_have_the_bits_of_adding_in_order(device, form):
    generator = np.random.default_rng(8)
    ends = np.cumsum([*generator.integers(0, 9, 70), 64, 65, 0, 1500, 1])
    a, b = (generator.standard_normal(shape, np.float32) for shape in ((ends[-1], 1), (len(ends), 1, 150)))
    rows, cols, pieces = generator.integers(0, 30, len(a)), generator.integers(0, 140, 150), np.split(a, ends[:-1])
    out, expected = ones(30, 140), ones(30, 140)
    np.add.at(expected, np.ix_(rows, cols), np.concatenate([x * y for x, y in zip(pieces, b, strict=True)]))
    operands, where = (a, b), {"offsets": ends, "scatter": (rows, cols)}
    if form == "lists":
        operands, where = (pieces, list(b)), {"scatter": [(each, cols) for each in np.split(rows, ends[:-1])]}
    ag.grouped_gemm(*operands, **where, out=out, accumulate=True, deterministic=True, device=device)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_blocks_of_one_matrix_that_overlap(device, deterministic):
    (a, b), out, expected = ragged(5), ones(50, 50), ones(50, 50)
    blocks = [np.s_[g : g + len(x), 7 - g : 7 - g + y.shape[1]] for g, (x, y) in enumerate(zip(a, b, strict=True))]
    for x, y, block in zip(a, b, blocks, strict=True):
        expected[block] += x @ y
    ag.grouped_gemm(
        a, b, out=[out[each] for each in blocks], accumulate=True, deterministic=deterministic, device=device
    )
    np.testing.assert_array_equal(out, expected)


def test_blocks_side_by_side(device):
    out = ones(3, 6)
    ag.grouped_gemm([ones(3, 2), ones(3, 5)], [ones(2, 2), ones(5, 3)], out=[out[:, :2], out[:, 3:]], device=device)
    assert (out == [2, 2, 1, 5, 5, 5]).all()


def test_out_may_overlap_an_input(cpu):
    generator = np.random.default_rng(6)
    a, b, order = small(generator, 900, 40), small(generator, 1, 40, 40), generator.permutation(900)
    expected, chained = a.copy(), [a[:800].copy(), a[100:].copy()]
    expected[order] += a @ b[0]
    products = [each @ b[0] for each in chained]
    ag.grouped_gemm(a, b, offsets=[900], scatter=order, out=a, accumulate=True)
    np.testing.assert_array_equal(a, expected)
    assert_all_equal(ag.grouped_gemm(chained, [b[0]] * 2, out=chained[::-1]), products)


def test_unaligned_offsets_beside_an_out_that_overlaps(device):
    bounds, x = ag.to_device(np.arange(0, 65, 8, dtype=np.int32), device), ag.to_device(ones(64, 16), device)
    ends = ag.from_pointer(bounds.address + 4, (8,), "int32", device=device, owner=bounds)
    assert (ag.grouped_gemm(x, ones(8, 16, 16), offsets=ends, out=x).numpy() == 16).all()


def test_scatter_takes_what_ix_returns(device):
    out, where = 7 * ones(3, 3), np.ix_([2, 0], [1])
    ag.grouped_gemm(ones(2, 2), ones(1, 2, 1), offsets=[2], scatter=where, out=out, device=device)
    ag.grouped_gemm([ones(1, 3)], [ones(3, 2)], scatter=[np.ix_([1], [2, 0])], out=out, device=device)
    assert out.tolist() == [[7, 2, 7], [3, 7, 3], [7, 2, 7]]


def test_a_bound_call_follows_host_tensors_that_move_or_are_copied(cpu):
    torch = pytest.importorskip("torch")
    a, b, out = torch.ones(300, 300), torch.ones(300, 300), torch.zeros(300, 300)
    run = ag.plan(ag.grouped_gemm, [a], [b]).bind([a], [b], out=[out])
    assert (run()[0] == 300).all()
    a.data = 2 * torch.ones(300, 300)
    out.share_memory_()
    assert (run()[0] == 600).all()

    z, nested = torch.tensor([[1j]]), [[1j]]
    run = ag.plan(ag.grouped_gemm, [z.conj()], [nested]).bind([z.conj()], [nested])
    z *= 2
    nested[0][0] = 3j
    assert run()[0].item() == 6


def test_out_may_overlap_the_indices(cpu):
    values, one = np.array([[10], [20], [30], [40]]), np.ones((1, 1, 1), int)
    out = np.array([[1], [2], [3], [0]])
    assert ag.grouped_gemm(values, one, offsets=[4], scatter=out[:, 0], out=out).ravel().tolist() == [40, 10, 20, 30]
    out = np.array([[1], [2], [3], [0]])
    assert ag.grouped_gemm([values], [one[0]], scatter=[out[:, 0]], out=out).ravel().tolist() == [40, 10, 20, 30]


def test_a_bias_with_a_row_for_each_group(device):
    found = ag.grouped_gemm([ones(2, 1)] * 2, [ones(1, 2)] * 2, bias=np.float32([[1, 1], [2, 2]]), device=device)
    assert_all_equal(found, [2 * ones(2, 2), 3 * ones(2, 2)])


@pytest.mark.parametrize("form", ["stacked", "lists"])
def test_ordered_sums_take_bounded_workspace(device, form):
    generator = np.random.default_rng(7)
    cache_bytes = 2**15 // device.target.compute_units  # a CPU has one such cache in each core
    target = replace(device.target, cache_bytes=cache_bytes, memory_bytes=2**22)
    a, b, rows = small(generator, 6000, 8), small(generator, 3, 8, 100), generator.integers(0, 50, 6000)
    pieces, out, expected = np.split(a, [100, 5000]), ones(50, 100), ones(50, 100)
    np.add.at(expected, rows, np.concatenate([x @ y for x, y in zip(pieces, b, strict=True)]))
    operands, arrays = (a, b), {"offsets": np.array([100, 5000, 6000]), "scatter": rows, "out": out}
    if form == "lists":
        operands, arrays = (pieces, list(b)), {"scatter": np.split(rows, [100, 5000]), "out": out}
    plan = ag.plan(ag.grouped_gemm, *operands, **arrays, accumulate=True, deterministic=True, target=target)
    plan(*operands, **arrays)
    np.testing.assert_array_equal(out, expected)
    assert plan.explain().facts["workspace_bytes"] < 6000 * 100 * 4 / 3


def test_inputs_for_each_group_and_for_all(device):
    a, b = [ones(2, 3), ones(1, 4)], [ones(3, 2), ones(4, 2)]

    def epilogue(acc, scale, shift, table):
        return acc * scale + shift + table, ep.group

    inputs = {"scale": [2.0, 3.0], "shift": ones(2), "table": ep.per_group(np.float32([[10, 20], [30, 40]]))}
    sums, groups = ag.grouped_gemm(a, b, epilogue=epilogue, epilogue_inputs=inputs, device=device)
    assert_all_equal(sums, [[[17, 27]] * 2, [[43, 53]]])
    assert_all_equal(groups, [[[0, 0]] * 2, [[1, 1]]])


def test_other_kinds_of_array(cpu):
    torch = pytest.importorskip("torch")
    (found,) = ag.grouped_gemm([torch.ones(2, 3)], [torch.ones(3, 4)], gather=[torch.tensor([1, -1, 0])])
    assert isinstance(found, torch.Tensor)
    assert found[:, 0].tolist() == [3, 0, 3]
    (found,) = ag.grouped_gemm([ag.to_device(ones(2, 3), cpu)], [ones(3, 4).astype(">f4")])
    assert isinstance(found, ag.Array)
    assert (found.numpy() == 3).all()


STACK = {"a": ones(4, 3), "b": ones(2, 3, 2), "offsets": [1, 4]}
LISTS = {"a": [ones(2, 3), ones(2, 5)], "b": [ones(3, 2), ones(5, 2)], "scatter": [[0, 1], [2, 3]]}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (STACK | {"offsets": [3, 2]}, ValueError, r"offsets\[1\] is 2, less than the 3"),
        (STACK | {"offsets": [1, 5]}, IndexError, r"offsets\[1\] is 5, but the product has 4 rows"),
        (STACK | {"offsets": [0, 1, 4]}, ValueError, "3 entries, but needs one for each of the 2"),
        (STACK | {"offsets": [1.0, 4.0]}, TypeError, "must hold integers"),
        (STACK | {"offsets": None}, TypeError, "lists of matrices"),
        (STACK | {"b": ones(2, 2, 3)}, ValueError, "swap the last two axes"),
        (STACK | {"gather": [0, 1, 4, 2]}, IndexError, r"gather\[2\] is 4"),
        (STACK | {"scatter": [0, 1, -2, 2]}, IndexError, r"scatter\[2\] is -2"),
        (STACK | {"scatter": ([0, 1, 2, 3], [0, 2])}, IndexError, r"scatter\[1\]\[1\] is 2"),
        (STACK | {"scatter": [0, 1, 2, 1]}, ValueError, r"scatter\[1\] and scatter\[3\] are both 1.*accumulate"),
        (STACK | {"scatter": [0, 1, 2, 3], "out": None}, ValueError, "needs out"),
        (STACK | {"accumulate": True, "out": None}, ValueError, "needs out"),
        (STACK | {"bias": ones(3, 2)}, ValueError, "one entry for each of the 2 groups"),
        (STACK | {"config": ag.Config(swap=True)}, ValueError, "swap can only be False"),
        (
            STACK | {"accumulate": True, "deterministic": True, "config": ag.Config(accumulation="atomic")},
            ValueError,
            "'ordered'",
        ),
        (LISTS | {"b": [ones(3, 2)]}, ValueError, "a has 2 entries, but b has 1, so group 1"),
        (LISTS | {"b": [ones(3, 2), ones(4, 2)]}, ValueError, r"in group 1, a\[1\] has shape \(2, 5\)"),
        (LISTS | {"b": [ones(3, 2), np.ones((5, 2))]}, TypeError, r"b\[1\] is f64, but b\[0\] is f32"),
        (LISTS | {"b": [ones(3, 2), None]}, TypeError, r"b\[1\] is None"),
        (LISTS | {"b": [ones(3, 2), ones(5, 3)]}, ValueError, "too few columns for the 3 of group 1"),
        (LISTS | {"scatter": [[0, 1], [2, 4]]}, IndexError, r"scatter\[1\]\[1\] is 4"),
        (LISTS | {"scatter": [[0, 1], [2]]}, ValueError, "group 1's product has 2 rows"),
        (LISTS | {"scatter": [[0, 1], [2, 0]]}, ValueError, r"scatter\[0\]\[0\] and scatter\[1\]\[1\] are both 0"),
        (LISTS | {"scatter": None}, ValueError, "groups 0 and 1 both write to out"),
        (LISTS | {"bias": [ones(2), ones(3)]}, ValueError, r"in group 1, bias\[1\] has shape \(3,\)"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(device, arguments, error, message):
    out = ones(4, 2)
    with pytest.raises(error, match=message) as caught:
        ag.grouped_gemm(**{"out": out} | arguments, device=device)
    assert isinstance(caught.value, ag.Error)
    assert (out == 1).all()


def test_outputs_that_overlap_are_refused(device):
    out = ones(3, 2)
    with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] share memory"):
        ag.grouped_gemm(LISTS["a"], LISTS["b"], out=[out[:2], out[1:]], device=device)


def test_a_bound_call_reads_no_list_again(device, monkeypatch):
    a, b = ([ag.to_device(x, device) for x in each] for each in ragged(8))
    arrays = {
        "scatter": [ag.to_device(np.arange(x.shape[0]), device) for x in a],
        "out": ag.to_device(ones(40, 40), device),
    }
    run = ag.plan(ag.grouped_gemm, a, b, **arrays, accumulate=True).bind(a, b, **arrays)
    once = run().numpy()
    monkeypatch.delattr(ArrayList, "__init__")
    a.clear()
    np.testing.assert_array_equal(run().numpy(), 2 * once - 1)


def test_a_bound_call_sees_new_contents_and_checks_them(device):
    a, b, rows, out = [ones(2, 3)], [ones(3, 2)], [np.array([0, 1])], ones(3, 2)
    run = ag.plan(ag.grouped_gemm, a, b, scatter=rows, out=out, device=device).bind(a, b, scatter=rows, out=out)
    run()
    a[0][...], rows[0][0] = 2, 2
    assert run()[:, 0].tolist() == [3, 6, 6]
    rows[0][0] = 3
    with pytest.raises(IndexError):
        run()


def test_a_bound_call_returns_what_it_wrote(device):
    a, b, out = [ones(2, 3)], [ones(3, 2)], [ones(2, 2)]
    run = ag.plan(ag.grouped_gemm, a, b, device=device).bind(a, b, out=out)
    written = out.pop()
    assert run()[0] is written


def test_plans_check_their_arrays_and_tune(device):
    a, b = ragged(9)
    plan = ag.plan(ag.grouped_gemm, [ag.TensorSpec(x.shape, "f32") for x in a], b, device=device)
    assert plan.tune(2, progress=False) == plan.config
    assert_all_equal(plan(a, b), [x @ y for x, y in zip(a, b, strict=True)])
    with pytest.raises(ag.ShapeError, match=r"a\[0\] has shape"):
        plan([a[0][1:], *a[1:]], b)
    stacked = ag.plan(ag.grouped_gemm, **STACK, device=device)
    stacked.tune(2, progress=False)
    assert stacked(STACK["a"], STACK["b"], offsets=[0, 2])[:, 0].tolist() == [3, 3, 0, 0]


def test_memory_grows_linearly_with_the_groups(cpu):
    def peak(count):
        a, b, out = [ones(12, 9) for _ in range(count)], [ones(9, 10)] * count, 0 * ones(12, 10)
        tracemalloc.start()
        ag.grouped_gemm(a, b, scatter=[np.arange(12)] * count, out=out, accumulate=True)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (out == 9 * count).all()
        return size

    assert peak(10_000) < 12 * peak(1_000)


def test_deterministic_accumulation_keeps_subnormals(device):
    tiny = np.float32(2.0**-140)
    a, b, out = ones(3, 1), np.full((1, 1, 4), tiny), np.full((1, 4), tiny)
    ag.grouped_gemm(a, b, offsets=[3], scatter=[0, 0, 0], out=out, accumulate=True, deterministic=True, device=device)
    assert (out == np.float32(2.0**-138)).all()


def test_a_very_long_k_is_as_accurate_as_in_gemm(device):
    a, b = np.full((2, 2**20), 0.1, np.float32), np.full((2**20, 2), 0.3, np.float32)
    exact = 2**20 * float(a[0, 0]) * float(b[0, 0])
    plain = ag.gemm(a, b, device=device)
    stacked = ag.grouped_gemm(a, b[None], offsets=[2], device=device)
    (listed,) = ag.grouped_gemm([a], [b], device=device)
    errors = [abs(found.astype(float) / exact - 1).max() for found in (plain, stacked, listed)]
    assert max(errors[1:]) <= 4 * max(errors[0], 1e-4)
