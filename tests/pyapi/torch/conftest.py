import pytest


@pytest.fixture
def where(device):
    torch = pytest.importorskip("torch")
    if device.kind != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    return "cpu" if device.kind == "cpu" else "cuda"
