import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from anygemm.torch import linear_cross_entropy, logits  # noqa: E402


@pytest.fixture
def layer(where):
    """The input, the weight, the target and the bias."""
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, device=where).div(3).requires_grad_() for shape in ((3, 50, 40), (301, 40), 301)
    )
    target = torch.randint(301, (3, 50), device=where)
    target[1, ::3] = -100
    return x, weight, target, bias


def reference(x, weight, target, bias, **keywords):
    scores = functional.linear(x.double(), weight.double(), bias.double()).flatten(0, -2)
    loss = functional.cross_entropy(scores, target.flatten(), **keywords)
    return loss.reshape(target.shape) if loss.ndim else loss


def with_gradients(function, layer, **keywords):
    loss = function(*layer, **keywords)
    weights = 1 + torch.arange(1, loss.numel() + 1, device=loss.device).reshape(loss.shape) % 3
    return loss, *torch.autograd.grad((loss * weights).sum(), [each for each in layer if each.requires_grad])


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("block_bytes", [1, 2**24])
def test_the_loss_and_its_gradients(layer, reduction, block_bytes, monkeypatch):
    monkeypatch.setattr(logits, "_SMALLEST_BLOCK_BYTES", block_bytes)
    expected = with_gradients(reference, layer, reduction=reduction)
    assert_close(with_gradients(linear_cross_entropy, layer, reduction=reduction), expected, 1e-5)
    with torch.no_grad():
        assert_close([linear_cross_entropy(*layer, reduction=reduction)], expected[:1], 1e-6)


@pytest.mark.parametrize("sampled", [3, 1024])
def test_large_logits_keep_their_gradient(layer, sampled, monkeypatch):
    """From three classes, the guess at a row's normaliser is far off."""
    monkeypatch.setattr(logits, "_SAMPLED_CLASSES", sampled)
    x, weight, target, bias = (each.detach() for each in layer)
    layer = (x * 300).bfloat16().requires_grad_(), weight.bfloat16().requires_grad_(), target, bias.requires_grad_()
    assert_close(with_gradients(linear_cross_entropy, layer), with_gradients(reference, layer), 1e-2)


def test_a_class_may_be_the_ignored_one_and_a_weight_may_be_frozen(layer):
    x, weight, target, bias = layer
    layer = x, weight.detach(), target.clamp(min=0), bias
    found = with_gradients(linear_cross_entropy, layer, ignore_index=0)
    assert_close(found, with_gradients(reference, layer, ignore_index=0), 1e-5)


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_count(layer, rows):
    x, weight, target, bias = layer
    loss, *gradients = with_gradients(linear_cross_entropy, (x[0, :rows], weight, target[0, :rows] * 0 - 100, bias))
    assert loss.isnan() and not any(each.any() for each in gradients)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_autocast_and_compile(layer, reduction):
    def mixed(*arguments, **keywords):
        with torch.autocast(layer[0].device.type, torch.bfloat16):
            return linear_cross_entropy(*arguments, **keywords)

    found = with_gradients(mixed, layer, reduction=reduction)
    assert {each.dtype for each in found} == {torch.float32}
    assert_close(found, with_gradients(reference, layer, reduction=reduction), 1e-2)
    compiled = torch.compile(mixed, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, layer, reduction=reduction), found, 1e-6)


@pytest.mark.parametrize("bad", [301, -1, 2**40])
def test_a_target_out_of_range(layer, bad):
    x, weight, target, bias = layer
    target[0, 7] = bad
    with pytest.raises(ag.OutOfRangeError, match=f"holds {bad} at row 7"):
        linear_cross_entropy(x, weight, target.cpu(), bias)
    if target.is_cuda:
        losses = linear_cross_entropy(*layer, reduction="none")
        assert losses.isnan().nonzero().tolist() == [[0, 7]]


def test_bad_calls(layer):
    x, weight, target, bias = layer
    for arguments, keywords, message in [
        ((x, weight.T, target), {}, "weight must be"),
        ((x, weight, target.T), {}, "target has shape"),
        ((x, weight, target.float()), {}, "integer class"),
        ((x, weight, target, bias[:5]), {}, "bias has shape"),
        ((x, weight, target), {"reduction": "max"}, "reduction must be"),
    ]:
        with pytest.raises(ag.Error, match=message):
            linear_cross_entropy(*arguments, **keywords)
    with pytest.raises(ag.ArgumentError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(*layer), x, create_graph=True)
