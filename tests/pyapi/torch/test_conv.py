from functools import partial

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from anygemm.torch import conv  # noqa: E402


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 4, 9, 8), (6, 4, 3, 3), {"padding": 1}),
        ((2, 4, 11, 10), (6, 2, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": (3, 0), "groups": 2}),
        ((3, 4, 12), (8, 1, 1), {"stride": 3, "groups": 4}),
    ],
)
def test_gradients(tensor, assert_same, x, w, options):
    theirs = partial(getattr(functional, f"conv{len(w) - 2}d"), **options)
    ours = partial(conv, channel_axis=1, epilogue="relu", **options)
    inputs = tensor(*x), tensor(*w), tensor(w[0])
    assert_same(lambda x, w, bias: ours(x, w, bias=bias), lambda *given: theirs(*given).relu(), *inputs)


def test_channels_stay_last_in_memory(tensor, assert_same):
    x, w = (tensor(*shape).movedim(-1, 1) for shape in ((2, 9, 8, 4), (6, 3, 3, 4)))
    ours = partial(conv, channel_axis=1, padding=1)
    assert_same(lambda x, w: ours(x, w).relu_(), lambda x, w: functional.conv2d(x, w, padding=1).relu(), x, w)
    result = ours(x, w)
    for each in (result, torch.autograd.grad(result, x, result)[0]):
        assert each.is_contiguous(memory_format=torch.channels_last)
