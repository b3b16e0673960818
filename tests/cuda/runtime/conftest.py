import pytest


@pytest.fixture
def torch(gpu):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return module


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")
