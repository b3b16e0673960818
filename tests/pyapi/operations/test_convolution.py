"""What `conv` does with its arguments. The conformance stages test its kernels."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.conformance.convolution import correlate


def ones(*shape):
    return np.ones(shape, np.float32)


def small(generator, *shape):
    return generator.integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(6))
def test_conv_against_pytorch(device, seed):
    torch, generator = pytest.importorskip("torch"), np.random.default_rng(seed)
    rank, groups, channels, filters = 1 + seed % 3, *generator.integers(1, (3, 20, 20)).tolist()
    options = {
        name: generator.integers(low, 3, rank).tolist()
        for name, low in (("stride", 1), ("dilation", 1), ("padding", 0))
    }
    x = small(generator, 2, groups * channels, *generator.integers(5, 12, rank))
    w, bias = (
        small(generator, groups * filters, channels, *generator.integers(1, 4, rank)),
        small(generator, groups * filters),
    )
    expected = getattr(torch, f"conv{rank}d")(*map(torch.from_numpy, (x, w, bias)), groups=groups, **options).numpy()
    if seed % 2:
        x, w, expected = (np.ascontiguousarray(np.moveaxis(each, 1, -1)) for each in (x, w, expected))
    found = ag.conv(x, w, bias=bias, groups=groups, channel_axis=-1 if seed % 2 else 1, device=device, **options)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (9, 2, 1), (2, 3, 1), (3, 1, 2)])
def test_depthwise_blocks_cross_the_ends_of_lines(device, taps, stride, dilation):
    generator = np.random.default_rng(taps)
    config = ag.Config(atom="channels", tile=(32, 16, 49), block=(4, 4))
    for width in range(1, 20):
        x, w = small(generator, 2, 3, width, 20), small(generator, 20, 2, taps, 1)
        options = {"stride": (1, stride), "padding": ((1, 0), (taps * dilation - 1, 2)), "dilation": (1, dilation)}
        found = ag.conv(x, w, groups=20, config=config, device=device, **options)
        np.testing.assert_array_equal(found, correlate(x, w, groups=20, **options))


def test_a_work_group_filters_many_images_in_two_stages(device):
    if device.backend == "host" or (device.kind == "gpu" and "cp_async" not in device.target.features):
        pytest.skip("two stages need work-groups that copy ahead")
    generator = np.random.default_rng(0)
    x, w = small(generator, 40 * device.target.compute_units, 5, 6, 12), small(generator, 12, 3, 3, 1)
    config = ag.Config(atom="depthwise", tile=(2, 8, 49), block=(1, 2), stages=2)
    found = ag.conv(x, w, groups=12, padding=1, config=config, device=device)
    np.testing.assert_array_equal(found, correlate(x, w, [1, 1], [(1, 1), (1, 1)], [1, 1], groups=12))


def test_whole_lines_are_pooled(device):
    if device.backend == "host":
        pytest.skip("its work-groups have one work-item")
    generator = np.random.default_rng(0)
    x, w = small(generator, 2, 7, 5, 12), small(generator, 12, 2, 2, 1)
    options = {"groups": 12, "config": ag.Config(atom="depthwise", tile=(4, 8, 49), block=(1, 2)), "device": device}
    first = (np.moveaxis(each, -1, 1).copy() for each in (x, w))
    found = ag.conv(*first, channel_axis=1, epilogue=lambda acc: ep.sum(acc, axis=(2, 3)), **options)
    np.testing.assert_array_equal(found, correlate(x, w, [1, 1], [(0, 0), (0, 0)], [1, 1], groups=12).sum((1, 2)))


@pytest.mark.parametrize("channel_axis", [-1, 1])
@pytest.mark.parametrize(("channels", "atom"), [(1, "depthwise"), (4, "groups")])
def test_narrow_groups_take_one_launch_on_a_gpu(channel_axis, channels, atom):
    shapes = (
        [(64, 14, 14, 256), (256, 3, 3, channels)] if channel_axis < 0 else [(64, 256, 14, 14), (256, channels, 3, 3)]
    )
    options = {"groups": 256 // channels, "padding": 1, "channel_axis": channel_axis}
    facts = ag.Plan(ag.conv, [ag.TensorSpec(each, "bf16") for each in shapes], options, "sm90").explain().facts
    assert (facts["config"]["atom"], len(facts["launches"]), facts["workspace_bytes"]) == (atom, 1, 0)


def test_same_padding_puts_the_odd_element_last(device):
    assert ag.conv(ones(1, 5, 1), ones(1, 4, 1), padding="same", device=device).ravel().tolist() == [3, 4, 4, 3, 2]


def test_empty_extents(device):
    assert ag.conv(ones(0, 5, 2), ones(3, 2, 2), device=device).shape == (0, 4, 3)
    assert ag.conv(ones(1, 5, 2), ones(0, 2, 2), device=device).shape == (1, 4, 0)
    assert (ag.conv(ones(1, 5, 0), ones(3, 2, 0), bias=ones(3), device=device) == 1).all()
    assert (ag.conv(ones(1, 0, 2), ones(3, 2, 2), padding=1, bias=ones(3), device=device) == 1).all()


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize("w", [(64, 3, 3, 0), (0, 5, 5, 1)])
def test_empty_extents_are_planned_for_matrix_units(target, w):
    specs = ag.TensorSpec((1, 8, 8, w[-1]), "f16"), ag.TensorSpec(w, "f16")
    assert len(ag.Plan(ag.conv, specs, {}, target).explain().facts["launches"]) == bool(w[0])


def test_regions_count_along_the_axes_of_the_result(device):
    def top_negated(acc):
        return ep.regions(acc, [1], [lambda x: -x, None], axis=2)

    found = ag.conv(ones(1, 2, 3, 2), ones(2, 2, 1, 1), channel_axis=1, epilogue=top_negated, device=device)
    assert (found == np.array([-2, 2, 2])[:, None]).all()


@pytest.mark.parametrize("target", ["sm90", "sm80", "avx2"])
@pytest.mark.parametrize(
    ("channels", "filters", "groups", "atoms"),
    [
        (1, 1, 1, {"planes"}),
        (3, 3, 3, {"planes", "channels", "depthwise"}),
        (64, 64, 64, {"channels", "depthwise"}),
        (64, 64, 1, {"wgmma", "mma", "vector"}),
    ],
)
def test_the_builder_suits_the_channels_and_builds_no_im2col(target, channels, filters, groups, atoms):
    x, w = ag.TensorSpec((8, 256, 256, channels), "bf16"), ag.TensorSpec((filters, 5, 5, channels // groups), "bf16")
    explanation = ag.Plan(ag.conv, (x, w), {"groups": groups}, target).explain()
    assert explanation.facts["config"]["atom"] in atoms
    assert "stencil" in explanation
    assert explanation.facts["workspace_bytes"] <= 2 * x.nbytes


def test_plans_tune(device):
    x, w = ones(2, 9, 9, 4), ones(5, 3, 3, 4)
    plan = ag.plan(ag.conv, x, w, bias=ones(5), device=device)
    plan.tune(2, progress=False)
    assert (plan(x, w, bias=2 * ones(5)) == 38).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"w": ones(8, 3, 5, 5)},
            r"\(K, height taps, width taps, C\) means 5 input channels, but x has 3.*moveaxis\(w, 1, -1\)",
        ),
        ({"x": ones(1, 3, 9, 9), "w": ones(8, 3, 5, 5)}, "pass channel_axis=1"),
        ({"w": ones(5, 5, 3, 16)}, r"Keras and JAX, pass moveaxis\(w, -1, 0\)"),
        ({"x": ones(9, 9, 3)}, r"x\[None\]"),
        ({"w": ones(3, 5, 5, 1)}, "pass groups=3"),
        ({"w": ones(8, 5, 5, 1), "groups": 3}, "8 output channels, which cannot be shared evenly between 3"),
        ({"w": ones(8, 5, 12, 3), "padding": 1}, "filter's width is 12, larger than the padded input's 11"),
        ({"dilation": 3}, "height is 13 \\(5 taps with a dilation of 3\\)"),
        ({"x": ones(9, 9)}, "convolve2d"),
        ({"w": ones(5, 5)}, "K output channels"),
        ({"stride": 0}, "stride must be made of integers from 1"),
        ({"stride": (1, 2, 3)}, r"one for each of \(height, width\)"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding": "full"}, "'same' and 'valid'"),
        ({"padding": -1}, "from 0"),
        ({"channel_axis": 2}, "-1 for channels last"),
        ({"bias": ones(5)}, "one for each of the 8 output channels"),
        ({"out": ones(1, 9, 9, 8)}, r"the result has shape \(1, 5, 5, 8\)"),
    ],
)
def test_conv_explains_mistakes(device, changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        ag.conv(**{"x": ones(1, 9, 9, 3), "w": ones(8, 5, 5, 3), "device": device} | changes)
    assert isinstance(caught.value, ag.Error)


@pytest.mark.parametrize("space", [(6, 5), (4, 4, 5)])
def test_a_result_in_pytorchs_order_keeps_its_channels_last_in_memory(device, space):
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-3, 4, each).astype(np.float32) for each in ((2, *space, 4), (3, *[3] * len(space), 4)))
    expected = np.moveaxis(ag.conv(x, w, device=device), -1, 1)
    x, w = np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1)
    specs = (ag.TensorSpec(each.shape, "f32", byte_strides=each.strides) for each in (x, w))
    plan = pickle.loads(pickle.dumps(ag.plan(ag.conv, *specs, channel_axis=1, device=device)))
    for found in (ag.conv(x, w, channel_axis=1, device=device), plan(x, w)):
        assert found.strides == expected.strides
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(plan(x, w, out=np.empty(expected.shape, np.float32)), expected)


def test_a_library_that_allocates_only_row_major_arrays_gets_one(cpu):
    dpnp = pytest.importorskip("dpnp")
    x, w = np.arange(240, dtype=np.float32).reshape(2, 6, 5, 4), np.ones((3, 3, 3, 4), np.float32)
    found = ag.conv(*(dpnp.moveaxis(dpnp.asarray(each), -1, 1) for each in (x, w)), channel_axis=1)
    np.testing.assert_array_equal(dpnp.asnumpy(found), np.moveaxis(ag.conv(x, w), -1, 1))
