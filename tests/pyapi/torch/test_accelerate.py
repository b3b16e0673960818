import io
import pickle
from copy import deepcopy

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from anygemm.torch import accelerate, left_on_pytorch  # noqa: E402


@pytest.fixture
def plain(where):
    """Its two layers share a weight."""
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40)).to(where)
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def x(where):
    return torch.randn(2, 9, 40, device=where)


def runs_on_pytorch(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any(event.name in ("aten::addmm", "aten::mm") for event in profile.events())


def test_the_model_is_changed_in_place_and_keeps_all_that_it_had(plain, x):
    expected, parameters, names, seen = plain(x), list(plain.parameters()), list(plain.state_dict()), []
    plain[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.shape))
    assert runs_on_pytorch(plain, x)
    assert accelerate(plain) is plain
    assert not runs_on_pytorch(plain, x)
    torch.testing.assert_close(plain(x), expected)
    assert all(a is b for a, b in zip(plain.parameters(), parameters, strict=True))
    assert (list(plain.state_dict()), seen, left_on_pytorch(plain)) == (names, [x.shape] * 3, {})
    assert isinstance(plain[0], nn.Linear)


def test_training_takes_the_same_steps(plain, x):
    models = plain, accelerate(deepcopy(plain))
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("frozen", [False, True])
def test_copies_pickles_and_conversions_stay_accelerated(plain, x, frozen):
    fast, file = accelerate(deepcopy(plain), frozen=frozen), io.BytesIO()
    with torch.no_grad():
        fast(x)
        torch.save(fast, file)
        file.seek(0)
        for copy in (deepcopy(fast), pickle.loads(pickle.dumps(fast)), torch.load(file, weights_only=False)):
            assert copy[0].weight is copy[2].weight and not runs_on_pytorch(copy, x)
            torch.testing.assert_close(copy(x), plain(x))
        torch.testing.assert_close(fast.double()(x.double()), plain.double()(x.double()))


def test_the_form_of_a_pickled_layer():
    layer = accelerate(nn.Linear(2, 2), frozen=True)
    make, arguments, state = layer.__reduce_ex__(2)
    assert (make.__module__, make.__name__, arguments) == ("anygemm.torch", "blank_layer", (nn.Linear, "linear"))
    assert {name: state[name] for name in state if "anygemm" in name} == {"anygemm_options": (True, "ieee", False)}


@pytest.mark.parametrize("frozen", [False, True])
def test_a_new_weight_is_never_read_stale(plain, x, frozen):
    fast = accelerate(deepcopy(plain), frozen=frozen)
    changes = [
        lambda model: model.load_state_dict({name: -value for name, value in model.state_dict().items()}),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data / 2),
        lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight.T)),
        *([] if frozen else [lambda model: model[0].weight.data.mul_(3)]),
    ]
    with torch.no_grad():
        for change in changes:
            fast(x)
            change(fast), change(plain)
            torch.testing.assert_close(fast(x), plain(x))


def test_a_row_does_not_depend_on_its_batch(plain, x):
    fast = accelerate(plain[:1], batch_invariant=True)
    with torch.inference_mode():
        assert torch.equal(fast(x)[1, 4], fast(x[1, 4]))


def test_under_compile_and_autocast(plain, x, where):
    fast = accelerate(deepcopy(plain))
    torch.testing.assert_close(torch.compile(fast, backend="aot_eager", fullgraph=True)(x), plain(x))
    with torch.autocast(where, torch.bfloat16):
        found, expected = fast(x), plain(x)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


def test_under_the_transforms_of_torch_func(plain, x):
    def results(model):
        batched = torch.func.vmap(model)
        return batched(x), torch.func.grad(lambda z: batched(z).sum())(x), torch.func.jvp(batched, (x,), (x,))

    torch.testing.assert_close(results(accelerate(deepcopy(plain))), results(plain))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_with_a_padding_mask(x, where):
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 2, 40, batch_first=True), 1).to(where).eval()
    fast, mask = accelerate(deepcopy(plain)), torch.arange(9, device=where) >= torch.tensor([[9], [5]], device=where)
    with torch.no_grad():
        found, expected = (model(x, src_key_padding_mask=mask) for model in (fast, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert [name for name in left_on_pytorch(fast) if "self_attn" not in name] == []


def test_in_a_forked_child(cpu, python):
    """The first child meets threads that died in the fork, and the second a device that was opened before it."""
    script = """
import os, signal, torch

def in_child(work):
    if not os.fork():
        signal.alarm(60)
        os._exit(int(not work()))
    assert os.wait()[1] == 0

def multiply():
    import anygemm
    return (anygemm.gemm(x, x, backend="host").numpy() == 600).all()

x, layer = torch.ones(600, 600), torch.nn.Linear(40, 40)
(x @ x).relu()
in_child(multiply)
import anygemm.torch
expected = anygemm.torch.accelerate(layer)(x[:2, :40])
in_child(lambda: torch.set_num_threads(1) or torch.allclose(layer(x[:2, :40]), expected, atol=1e-5))
"""
    python(script)


def test_a_hugging_face_model_with_conv1d(where):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=40, n_layer=1, n_head=2, vocab_size=40, bos_token_id=0, eos_token_id=0)
    plain, ids = transformers.GPT2LMHeadModel(config).to(where).eval(), torch.arange(18, device=where).view(2, 9)
    fast = accelerate(deepcopy(plain))
    assert left_on_pytorch(fast) == {} and not runs_on_pytorch(fast, ids)
    outputs = [model(ids, labels=ids) for model in (fast, plain)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits)
    for output in outputs:
        output.loss.backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (fast, plain)))


def test_layers_that_stay_on_pytorch_are_listed_with_the_reason(cpu):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "own": Doubled(4, 4),
            "attention": nn.MultiheadAttention(4, 2),
            "lazy": nn.LazyLinear(4),
            "wide": nn.Conv2d(64, 4, 3, bias=False),
            "sparse": nn.Linear(4, 4),
            "taken": nn.Linear(4, 4),
        }
    )
    accelerate(model)
    x = torch.eye(4)
    torch.testing.assert_close(model["sparse"](x.to_sparse()), model["sparse"].weight.T + model["sparse"].bias)
    reasons = left_on_pytorch(model)
    assert list(reasons) == ["own", "attention", "attention.out_proj", "lazy", "wide", "sparse"]
    assert "forward" in reasons["own"] and "lazy" in reasons["lazy"] and "sparse" in reasons["sparse"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [3, 24])
def test_a_convolution_gives_what_pytorch_does(where, layout, channels):
    dtype = torch.float32 if where == "cpu" else torch.float16
    plain = nn.Conv2d(channels, 16, 7, stride=2, padding=3).to(where, dtype, memory_format=layout)
    images = torch.randn(2, channels, 33, 33).to(where, dtype, memory_format=layout)
    fast = accelerate(deepcopy(plain))
    with torch.no_grad():
        torch.testing.assert_close(fast(images), plain(images), atol=4e-3, rtol=4e-3, check_stride=True)
    is_taken = where == "cuda" and (channels == 3 or layout == torch.channels_last)
    assert list(left_on_pytorch(fast)) == ([] if is_taken else [""])


def test_bad_arguments_leave_the_model_as_it_was():
    model = nn.Linear(2, 2)
    for keywords in ({"precision": "fast"}, {"frozen": "yes"}):
        with pytest.raises(ag.Error, match=next(iter(keywords))):
            accelerate(model, **keywords)
    assert type(model) is nn.Linear
    with pytest.raises(ag.ArgumentTypeError, match="Module"):
        accelerate(model.state_dict())


def misaligned(tensor):
    """A copy at an odd address, as the weights that are mapped from some files have."""
    moved = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1).view(tensor.shape)
    return moved.copy_(tensor.detach())


@torch.no_grad()
def test_misaligned_weights(plain, x):
    plain, x = plain.cpu(), x.cpu()
    expected, weight = plain(x), plain[0].weight
    weight.data = misaligned(weight)
    accelerate(plain, frozen=True)
    assert plain[0].weight is plain[2].weight is weight and weight.data_ptr() % 4 == 0
    torch.testing.assert_close(plain(x), expected)
    weight.data = misaligned(weight)
    torch.testing.assert_close(plain(x), expected)
