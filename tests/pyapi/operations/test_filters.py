"""What `convolve2d` does with its arguments. The conformance stages test its kernels."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.conformance.filters import convolved


def ones(*shape):
    return np.ones(shape, np.float32)


def small(generator, *shape):
    return generator.integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize("taps", [(4, 3), (1, 8)])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolve2d_against_scipy(device, mode, taps):
    signal, generator = pytest.importorskip("scipy.signal"), np.random.default_rng(taps)
    for _ in range(8):
        height, width = generator.integers(8, 60, 2)
        image, kernel = small(generator, height, width + 3)[::-1, 1:-2], small(generator, *taps)
        found = ag.convolve2d(image, kernel, mode, device=device)
        np.testing.assert_array_equal(found, signal.convolve2d(image, kernel, mode))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_kernel_larger_than_the_image(device, mode):
    signal, generator = pytest.importorskip("scipy.signal"), np.random.default_rng(0)
    image, kernel = small(generator, 4, 3), small(generator, 6, 7).T
    np.testing.assert_array_equal(
        ag.convolve2d(image, kernel, mode, device=device), signal.convolve2d(image, kernel, mode)
    )


def test_a_pitched_out(device):
    buffer = np.full((2, 8), -7, np.float32)
    ag.convolve2d(ones(2, 4), ones(1, 3), "same", out=buffer[:, :4], device=device)
    assert (buffer == [2, 3, 3, 2, -7, -7, -7, -7]).all()


def test_in_place(cpu):
    image = small(np.random.default_rng(1), 200, 700)
    expected = ag.convolve2d(image, ones(4, 3), "same")
    np.testing.assert_array_equal(ag.convolve2d(image, ones(4, 3), "same", out=image), expected)


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [("fill", "constant"), ("wrap", "wrap"), ("symm", "reflect"), ("nearest", "nearest"), ("mirror", "mirror")],
)
def test_a_photograph_is_filtered_to_8_bits_as_ndimage_does(device, boundary, mode):
    ndimage, generator = pytest.importorskip("scipy.ndimage"), np.random.default_rng(2)
    image, kernel = generator.integers(0, 256, (41, 50, 3), np.uint8), small(generator, 5, 5) / 4
    exact = ndimage.convolve(image.astype(float), kernel[..., None], mode=mode, cval=-0.5)
    found = ag.convolve2d(image, kernel, "same", boundary, -0.5, channel_axis=-1, out_dtype="uint8", device=device)
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, np.rint(exact).clip(0, 255))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_channel_is_filtered_as_a_grey_image_is(device, axis):
    generator = np.random.default_rng(3)
    planes, kernel, bias = small(generator, 3, 9, 11), small(generator, 2, 3), small(generator, 3)
    channel, row, col = np.indices((3, 10, 13))
    expected = np.stack([convolved(each, kernel, "full", "symm") for each in planes]) + bias[:, None, None]
    keywords = {"bias": bias, "epilogue": lambda acc: acc + 100 * ep.row + 1000 * ep.col - 7 * ep.batch}
    image = np.moveaxis(planes, 0, axis).copy()
    found = ag.convolve2d(image, kernel, "full", "symm", channel_axis=axis, device=device, **keywords)
    np.testing.assert_array_equal(np.moveaxis(found, axis, 0), expected + 100 * row + 1000 * col - 7 * channel)


def test_a_colour_image_slides_over_a_larger_kernel(device):
    generator = np.random.default_rng(4)
    image, kernel = small(generator, 4, 3, 2), small(generator, 6, 7)
    expected = np.stack([convolved(kernel, image[..., channel], "valid") for channel in range(2)], -1)
    np.testing.assert_array_equal(ag.convolve2d(image, kernel, "valid", channel_axis=2, device=device), expected)


def test_a_large_fill_value_does_not_overflow_a_sum_that_ends_as_a_float(device):
    image, kernel = np.zeros((1, 1), np.uint8), np.full((1, 3), 100, np.uint8)
    found = ag.convolve2d(image, kernel, "same", fillvalue=2**30, out_dtype="f64", device=device)
    assert found[0, 0] == 200 * 2**30


@pytest.mark.parametrize("fill", [2, 2.0, np.float16(2), np.array(2), [2], np.array([[2.0]])])
@pytest.mark.parametrize("boundary", ["fill", "Constant"])
def test_a_fill_value_is_any_single_number(cpu, boundary, fill):
    assert ag.convolve2d(ones(2, 4), ones(1, 3), "same", boundary, fill, device=cpu).tolist() == [[4, 3, 3, 4]] * 2


def test_a_plan_keeps_its_border_when_pickled(cpu):
    plan = pickle.loads(pickle.dumps(ag.plan(ag.convolve2d, ones(2, 4), ones(1, 3), "same", fillvalue=2, device=cpu)))
    assert plan(ones(2, 4), ones(1, 3)).tolist() == [[4, 3, 3, 4]] * 2


@pytest.mark.parametrize("target", ["sm90", "avx2"])
def test_a_border_takes_one_kernel_and_no_copy(target):
    image, kernel = ag.TensorSpec((4096, 4096, 3), "uint8"), ag.TensorSpec((5, 5), "f32")
    plan = ag.plan(ag.convolve2d, image, kernel, "same", "mirror", channel_axis=-1, out_dtype="uint8", target=target)
    schedule = plan._blueprint.schedule
    assert (plan.config.atom, len(schedule.launches), schedule.workspace_bytes) == ("planes", 1, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": ones(3)}, r"k\[None, :\].*k\[:, None\]"),
        ({"image": ones(4, 4, 3)}, "pass channel_axis=-1"),
        ({"image": ones(2, 4, 4, 3)}, "use conv"),
        ({"kernel": ones(1, 5), "mode": "valid"}, "its width is larger"),
        ({"mode": "wrap"}, "'full', 'same', 'valid'; pass that as boundary"),
        ({"boundary": "reflect"}, "'symm' to repeat the edge's pixel"),
        ({"boundary": "round"}, "'fill', 'wrap', 'symm', 'nearest', 'mirror'"),
        ({"boundary": "wrap", "image": ones(0, 4)}, "no pixels"),
        ({"channel_axis": -1}, "leave channel_axis out"),
        ({"channel_axis": 3, "image": ones(4, 4, 3)}, "only three axes"),
        ({"channel_axis": True}, "the number of an axis"),
        ({"channel_axis": -1, "image": ones(4, 4, 3), "bias": ones(4)}, "one for each of the 3"),
        ({"fillvalue": [1, 2]}, "a single number"),
        ({"fillvalue": "1"}, "must be a number"),
        ({"fillvalue": 10**400}, "larger than any type"),
        ({"mode": ones(2)}, "there is no mode"),
        ({"fillvalue": 1j}, "are real"),
        ({"fillvalue": 0.5, "image": [[1]], "kernel": [[1, 2]]}, "int64, the type of the product, cannot hold"),
        ({"fillvalue": np.nan, "image": [[1]], "kernel": [[1, 2]]}, "cannot hold"),
    ],
)
def test_mistakes_are_explained(device, changes, message):
    with pytest.raises(ag.Error, match=message):
        ag.convolve2d(**{"image": ones(4, 4), "kernel": ones(3, 3), "device": device} | changes)
