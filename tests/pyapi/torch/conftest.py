import pytest


@pytest.fixture
def where(device):
    torch = pytest.importorskip("torch")
    if device.kind != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    return "cpu" if device.kind == "cpu" else "cuda"


@pytest.fixture
def tensor(where):
    """Makes random tensors that require gradients."""
    torch = pytest.importorskip("torch")
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, device=where, requires_grad=True)


@pytest.fixture
def assert_same():
    """Compares two functions' results, and the gradients of a random mix of those."""
    torch = pytest.importorskip("torch")

    def compare(*arguments, **tolerances):
        for _ in range(2):  # the second call repeats the steps of the first
            compare_once(*arguments, **tolerances)

    def compare_once(ours, theirs, *inputs, **tolerances):
        found, expected = (each if isinstance(each, tuple) else (each,) for each in (ours(*inputs), theirs(*inputs)))
        torch.testing.assert_close(found, expected, **tolerances)
        assert [each.requires_grad for each in found] == [each.requires_grad for each in expected]
        found, expected = ([each for each in results if each.requires_grad] for results in (found, expected))
        weights = [torch.randn_like(each) for each in expected]
        gradients = (torch.autograd.grad(each, inputs, weights, materialize_grads=True) for each in (found, expected))
        torch.testing.assert_close(*gradients, **tolerances)

    return compare
