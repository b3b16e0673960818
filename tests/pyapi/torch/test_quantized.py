import gc
import pickle
import weakref
from copy import deepcopy

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from anygemm.torch import accelerate, gemm, left_on_pytorch, linear  # noqa: E402


@pytest.fixture
def q(where):
    return ag.quantize(nn.Linear(300, 50).to(where).weight, "int4")


@pytest.fixture
def x(where):
    return torch.randn(2, 9, 300, device=where)


@pytest.fixture
def model(where):
    return nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 50)).to(where)


def test_gradients_reach_the_input_and_the_bias(q, x):
    bias, found = torch.randn(50, device=x.device), []
    for product in (
        lambda *args: linear(args[0], q, args[1], epilogue="tanh"),
        lambda y, b: (y @ q.dequantize().T + b).tanh(),
    ):
        inputs = x.clone().requires_grad_(), bias.clone().requires_grad_()
        result = product(*inputs)
        found.append((result, *torch.autograd.grad(result.square().sum(), inputs)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("constant", [lambda q: q, lambda q: ag.pack(q.dequantize())], ids=["quantised", "packed"])
def test_gemm_passes_gradients_through_a_constant_b(q, x, constant):
    bias, b, found = torch.randn(50, device=x.device), constant(q).T, []
    products = (
        lambda y, added: gemm(y, b, alpha=2, bias=added, epilogue="tanh"),
        lambda y, added: (2 * y @ q.dequantize().T + added).tanh(),
    )
    for product in products:
        inputs = x.clone().requires_grad_(), bias.clone().requires_grad_()
        result = product(*inputs)
        found.append((result, *torch.autograd.grad(result.square().sum(), inputs), product(x, bias)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_compile_vmap_and_autocast(q, x):
    expected = linear(x, q)
    assert isinstance(expected, torch.Tensor)
    torch.testing.assert_close(torch.compile(lambda y: linear(y, q), fullgraph=True, backend="aot_eager")(x), expected)
    torch.testing.assert_close(torch.vmap(lambda y: linear(y, ag.pack(q)), in_dims=1, out_dims=1)(x), expected)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(linear(x, q), expected.bfloat16(), atol=0.03, rtol=0.02)
    with pytest.raises(ag.ShapeError, match="weight must be"):
        linear(x, q.T)


def test_two_quantised_tensors_give_a_tensor(q, x):
    codes = ag.quantize(x, "int8", block=128)
    expected = codes.dequantize() @ q.dequantize().T
    torch.testing.assert_close(ag.gemm(codes, q.T), expected.bfloat16(), atol=0.03, rtol=0.02)


def test_a_model_is_converted_and_its_originals_are_freed(model, x):
    expected, original = deepcopy(model), weakref.ref(model[0].weight)
    accelerate(model, quantize="INT4")
    gc.collect()
    assert original() is None and not left_on_pytorch(model) and isinstance(model[0], nn.Linear)
    assert [name for name, _ in model.named_parameters()] == ["0.bias", "2.bias"]
    for layer in (0, 2):
        expected[layer].weight.data = model[layer].weight.dequantize()
    torch.testing.assert_close(model(x), expected(x))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected(x))


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_converted_model_is_saved_copied_and_moved(model, x, format):
    blank = accelerate(nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 50)).to(x.device), quantize=format)
    expected = accelerate(accelerate(model, frozen=True), quantize=format)(x)
    blank.load_state_dict(model.state_dict())
    for same in (blank, deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu().to(x.device)):
        assert torch.equal(same(x), expected)
    with pytest.raises(RuntimeError, match="weight_scale is torch"):
        blank.load_state_dict(model.state_dict() | {"0.weight_scale": torch.ones(3)})


def test_a_converted_layer_refuses_what_it_cannot_hold():
    fp8, int8 = (accelerate(nn.Linear(64, 32), quantize=format) for format in ("e4m3fn", "int8"))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_int8"):
        int8.load_state_dict(fp8.state_dict())
    with pytest.raises(ag.ArgumentTypeError, match="must be a Quantized"):
        int8.weight = nn.Parameter(torch.ones(32, 64))
    with pytest.raises(ag.ArgumentError, match="meta device"):
        int8.to("meta")


def test_shared_weights(where):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)).to(where)
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    accelerate(model, quantize="int4")
    assert model[1].weight is model[0].weight and model[3].weight is model[2].weight
    assert isinstance(model[2].weight, ag.Quantized)


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(300, 50), nn.Linear(300, 50))
    model[1].weight.data[4, 5] = torch.inf
    with pytest.raises(ag.ArgumentError, match=r"weight of 1 cannot be quantised: w\[4, 5\] is inf"):
        accelerate(model, quantize="int4")
    assert type(model[0]) is nn.Linear and len(list(model.parameters())) == 4


def test_activations_are_quantised_inside_a_cuda_graph(gpu):
    x, w = (torch.randn(256, 512, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    weights, graph = ag.quantize(w, "e4m3fn", block=(128, 128)), torch.cuda.CUDAGraph()

    def run():
        return ag.gemm(ag.quantize(x, "e4m3fn", block=128), weights.T)

    run()
    with torch.cuda.graph(graph):
        found = run()
    x.normal_()
    graph.replay()
    assert torch.equal(found, run())


def test_quantising_needs_the_original_values(model):
    codes = accelerate(model, quantize="int4")[0].weight
    assert accelerate(model, quantize="int4")[0].weight is codes
    assert accelerate(pickle.loads(pickle.dumps(model)), quantize="int4")[0].weight.shape == codes.shape
    with pytest.raises(ag.ArgumentError, match=r"weight of 0 is int4.* already"):
        accelerate(model, quantize="int8")
    with pytest.raises(ag.ArgumentError, match="load the weights first"):
        accelerate(nn.Linear(8, 8, device="meta"), quantize="int4")


@pytest.mark.parametrize("element", ["uint4", list(range(-3, 13))])
@pytest.mark.parametrize("turned", [False, True])
def test_a_state_dict_holds_every_part_of_an_assigned_weight(model, where, element, turned):
    def layer(seed):
        torch.manual_seed(seed)
        scale, zero, offset = torch.rand(3, 16, 2)
        parts = {"zero": zero, "offset": offset, "global_scale": 1 + seed, "g_idx": torch.randperm(16) // 8}
        table = element if isinstance(element, str) else [each + seed for each in element]
        codes = torch.randint(256, (16, 8), dtype=torch.uint8).to(where)
        weight = ag.Quantized(codes, scale.bfloat16(), element=table, block=8, **parts)
        made = accelerate(deepcopy(model[2]), quantize="int4")
        made.weight = weight.T if turned else weight
        return made

    saved, loaded = layer(0), layer(1)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.weight.__getstate__() == saved.weight.__getstate__()


def test_sums_are_scaled_before_they_are_rounded_when_there_is_a_gradient():
    b, a = ag.quantize(torch.full((8, 128), 32.0), "int4").T, torch.full((2, 128), 32.0).half().requires_grad_()
    found = gemm(a, b, alpha=1 / 128, bias=torch.ones(8))
    torch.testing.assert_close(found, torch.full((2, 8), 1025.0).half())
    torch.testing.assert_close(torch.autograd.grad(found.sum(), a)[0], torch.full((2, 128), 2.0).half())
