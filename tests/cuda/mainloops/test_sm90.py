"""What only the `sm90` mainloop offers. These need an SM90 GPU."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.convolution import correlate
from anygemm.conformance.subject import sample
from anygemm_builder.model.dtypes import as_dtype


@pytest.fixture
def hopper(gpu):
    if gpu.target.architecture != "sm90":
        pytest.skip("needs an SM90 GPU")
    return gpu


def drawn(dtype, *shapes, exact=True):
    generator = np.random.default_rng(0)
    return [sample(generator, shape, as_dtype(dtype), exact) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "precision", "tile", "cluster"),
    [
        ("bf16", "ieee", (128, 256, 64), (1, 1)),
        ("f16", "ieee", (192, 80, 64), (2, 1)),
        ("e4m3fn", "ieee", (128, 128, 128), (1, 2)),
        ("int8", "ieee", (64, 64, 128), (1, 1)),
        ("f32", "tf32x3", (128, 64, 32), (1, 1)),
        ("f32", "ieee", (256, 32, 32), (1, 1)),
        ("complex128", "ieee", (128, 32, 8), (2, 1)),
    ],
)
def test_stream_k_gives_the_bits_of_whole_tiles(hopper, dtype, precision, tile, cluster):
    config = ag.Config(mainloop="sm90", tile=tile, cluster=cluster, split_k=1, swap=False)
    for batch, m, n, k in ((1, 2300, 2208, 1008), (5, 1500, 1808, 208), (1, 70, 48, 400), (1, 3000, 3008, 16)):
        a, b = (ag.to_device(x, hopper) for x in drawn(dtype, (batch, m, k), (n, k), exact=False))
        whole, shared = (
            ag.plan(ag.gemm, a, b.T, precision=precision, config=replace(config, schedule=schedule))
            for schedule in ("cooperative", "stream_k")
        )
        expected = whole(a, b.T).numpy()
        for _ in range(3):  # later calls find the workspace as the first has left it
            np.testing.assert_array_equal(shared(a, b.T).numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "tile", "cluster"),
    [
        ("f16", (128, 256, 64), (1, 1)),
        ("f16", (128, 128, 64), (2, 1)),
        ("int8", (64, 64, 128), (1, 2)),
        ("f64", (256, 32, 16), (1, 1)),
        ("complex64", (128, 64, 16), (1, 1)),
    ],
)
def test_a_triangle_fills_the_whole_result(hopper, dtype, tile, cluster):
    config = ag.Config(tile=tile, cluster=cluster, schedule="triangle")
    for batch, n, k, split_k in ((1, 3001, 272, 1), (3, 700, 528, 1), (1, 300, 2064, 3), (1, 5, 16, 1)):
        values, c = drawn(dtype, (batch, n, k), (n, n))
        x, wide = ag.to_device(values, hopper), values.astype("c16" if "complex" in dtype else "f8")
        transposed = ag.from_pointer(
            x.address, (batch, k, n), x.dtype, byte_strides=np.array(x.byte_strides)[[0, 2, 1]].tolist(), device=hopper
        )
        keywords = {"c": ag.to_device(c, hopper), "out_dtype": "f32" if dtype == "f16" else None}
        found = ag.gemm(x, transposed, **keywords, config=replace(config, split_k=split_k))
        np.testing.assert_array_equal(found.numpy(), wide @ wide.swapaxes(1, 2) + c)


@pytest.mark.parametrize(("swap", "cluster"), [(False, (1, 1)), (False, (1, 2)), (True, (2, 1))])
@pytest.mark.parametrize(
    ("dtype", "space", "taps", "channels", "groups", "stride", "dilation", "padding"),
    [
        ("f16", (13, 11), (3, 3), 64, 1, (1, 1), (1, 1), ((1, 1), (1, 1))),
        ("bf16", (21, 18), (2, 5), 96, 1, (3, 2), (2, 1), ((0, 4), (3, 1))),
        ("f16", (17, 9), (3, 2), 16, 3, (2, 1), (1, 3), ((2, 0), (0, 0))),
        ("f16", (14, 14), (1, 1), 128, 1, (2, 2), (1, 1), ((0, 0), (0, 0))),
        ("int8", (300,), (7,), 32, 2, (8,), (5,), ((40, 9),)),
        ("f32", (5, 6, 7), (2, 3, 2), 8, 1, (1, 2, 1), (2, 1, 1), ((1, 0), (1, 2), (0, 3))),
    ],
)
def test_tma_loads_windows(hopper, dtype, space, taps, channels, groups, stride, dilation, padding, swap, cluster):
    x, w = drawn(dtype, (5, *space, groups * channels), (groups * 40, *taps, channels))
    expected = correlate(x.astype(float), w.astype(float), stride, padding, dilation, groups)
    keywords = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups, "out_dtype": "f32"}
    config = ag.Config(loaders=("tma", "tma"), tile=(128, 64, 128 // x.itemsize), swap=swap, cluster=cluster)
    np.testing.assert_array_equal(ag.conv(x, w, **keywords, config=config, device=hopper), expected)
    x, w = (np.ascontiguousarray(np.moveaxis(each, -1, 1)) for each in (x, w))
    found = ag.conv(x, w, **keywords, channel_axis=1, config=config, device=hopper)
    np.testing.assert_array_equal(np.moveaxis(found, 1, -1), expected)


@pytest.mark.parametrize(("swap", "cluster", "split_k"), [(False, (1, 1), 1), (False, (1, 2), 3), (True, (2, 1), 2)])
@pytest.mark.parametrize(
    ("space", "taps", "images", "stride", "dilation", "padding"),
    [
        ((13, 11), (13, 11), 64, (1, 1), (1, 1), ((1, 1), (1, 1))),
        ((21, 18), (7, 9), 96, (2, 1), (3, 2), ((0, 4), (3, 1))),
        ((300,), (37,), 32, (5,), (8,), ((40, 9),)),
        ((5, 6, 7), (4, 3, 7), 128, (2, 1, 1), (1, 2, 1), ((1, 0), (1, 2), (0, 3))),
    ],
)
def test_tma_reads_across_adjacent_images(
    hopper, space, taps, images, stride, dilation, padding, swap, cluster, split_k
):
    """The gradient of a layer's weights is such a convolution."""
    x, w = (each.swapaxes(0, -1) for each in drawn("f16", (5, *space, images), (5, *taps, 136)))
    expected = correlate(x.astype(float), w.astype(float), stride, padding, dilation)
    x, w = (pytest.importorskip("torch").from_numpy(each).cuda() for each in (x, w))
    config = ag.Config(tile=(128, 64, 64), swap=swap, cluster=cluster, split_k=split_k, repack=(False, False))
    keywords = {"stride": stride, "dilation": dilation, "padding": padding, "out_dtype": "f32", "config": config}
    assert ag.plan(ag.conv, x, w, **keywords).config.loaders == ("tma", "tma")
    np.testing.assert_array_equal(ag.conv(x, w, **keywords).cpu(), expected)


@pytest.mark.parametrize("dtype", ["f32", "f64", "complex64"])
@pytest.mark.parametrize(("images", "filters"), [(8, 8), (24, 40), (64, 136)])
def test_wide_types_are_read_across_in_every_usual_tile(hopper, dtype, images, filters):
    x, w = (each.swapaxes(0, -1) for each in drawn(dtype, (5, 13, 11, images), (5, 13, 11, filters)))
    expected = correlate(x, w, (1, 1), [(1, 1)] * 2, (1, 1))
    x, w = (pytest.importorskip("torch").from_numpy(each).cuda() for each in (x, w))
    problem, request = ag.plan(ag.conv, x, w, padding=1).problem, ag.Config(mainloop="sm90", repack=(False, False))
    valid = [each.config for each in ag.CollectiveBuilder(hopper.target).candidates(problem, request) if each.score]
    for config in list({(each.tile, each.swap): each for each in valid}.values())[:5]:
        assert config.loaders == ("tma", "tma")
        np.testing.assert_array_equal(ag.conv(x, w, padding=1, config=config).cpu(), expected, str(config))


def test_a_loader_that_cannot_read_its_operand_is_refused_before_it_is_scored():
    x, w = ag.TensorSpec((2, 64, 14, 14), "f32"), ag.TensorSpec((64, 64, 3, 3), "f32")
    config = ag.Config(mainloop="sm90", repack=(False, True), loaders=("cp_async", "tma"), swap=False, split_k=1)
    with pytest.raises(ag.ConfigError, match="lines contiguous"):
        ag.plan(ag.conv, x, w, channel_axis=1, config=config, target="sm90")


@pytest.mark.parametrize("dtype", ["f32", "f64", "complex64", "complex128"])
@pytest.mark.parametrize(("rows", "cols", "order"), [(16, 8, "C"), (32, 24, "F")])
def test_the_warps_of_a_low_tile_share_k(hopper, dtype, rows, cols, order):
    config = ag.Config(mainloop="sm90", tile=(rows, cols, 16384 // rows // as_dtype(dtype).size), swap=False)
    for m, n, k in ((5000, 1, 1000), (37, 24, 2051), (20, 40, 3)):
        a, b = (np.asarray(each, order=order) for each in drawn(dtype, (m, k), (k, n)))
        np.testing.assert_array_equal(ag.gemm(a, b, config=config, device=hopper), a @ b)


@pytest.mark.parametrize(("store", "swap"), [("tma", False), ("tma", True), ("staged", False)])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_outputs_that_are_laid_out_alike_are_staged_together(hopper, dtype, store, swap):
    config = ag.Config(tile=(128, 96, 64), schedule="pingpong", store=store, swap=swap, split_k=1)
    for m, n in ((2200, 1864), (7, 8)):
        a, b = drawn("f16", (m, 40), (n, 40))
        found = ag.gemm(a, b.T, epilogue=lambda x: (x, -x, x + 1, 2 * x), out_dtype=dtype, config=config, device=hopper)
        x = a.astype(float) @ b.T
        np.testing.assert_array_equal(found, (x, -x, x + 1, 2 * x))
