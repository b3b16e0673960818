"""The gradients of Python epilogues, against autograd on the same formulas."""

import random
from functools import partial

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import anygemm.torch as agt  # noqa: E402


def on_positives(ours, theirs):
    return lambda x, y: ours(abs(x) + 0.5), lambda x, y: theirs(abs(x) + 0.5)


def on_negatives(ours, theirs):
    return lambda x, y: ours(-abs(x)), lambda x, y: theirs(-abs(x))


def on_x(ours, theirs):
    return lambda x, y: ours(x), lambda x, y: theirs(x)


def in_both(function):
    return function, function


# Each is a function of two values, as an epilogue writes it and as PyTorch does.
FUNCTIONS = [
    *(on_x(getattr(ep, name), getattr(functional, name)) for name in ("relu", "gelu", "silu", "leaky_relu")),
    *(on_x(getattr(ep, name), getattr(torch, name)) for name in ("sigmoid", "tanh", "erf", "abs")),
    *(on_x(getattr(np, name), getattr(torch, name)) for name in ("floor", "ceil", "trunc", "square", "negative")),
    *(on_positives(getattr(np, name), getattr(torch, name)) for name in ("log", "log2", "log10", "log1p", "sqrt")),
    *(on_negatives(getattr(np, name), getattr(torch, name)) for name in ("exp", "exp2", "expm1")),
    *((getattr(np, name), getattr(torch, name)) for name in ("maximum", "minimum", "copysign", "logaddexp")),
    on_x(ep.gelu_tanh, partial(functional.gelu, approximate="tanh")),
    on_x(lambda x: ep.clip(x, -1, 0.5), lambda x: x.clip(-1, 0.5)),
    on_positives(np.cbrt, lambda x: x ** (1 / 3)),
    in_both(lambda x, y: x * y - x),
    in_both(lambda x, y: x / (y * y + 1)),
    in_both(lambda x, y: x % (abs(y) + 0.7)),
    in_both(lambda x, y: (abs(x) + 0.5) ** (y / (abs(y) + 1)) + x**3),
    (lambda x, y: np.fmod(x, abs(y) + 0.7), lambda x, y: torch.fmod(x, abs(y) + 0.7)),
    (lambda x, y: np.hypot(x, abs(y) + 1), lambda x, y: torch.hypot(x, abs(y) + 1)),
    (lambda x, y: ep.where(x > y, x, 2 * y), lambda x, y: torch.where(x > y, x, 2 * y)),
]
REDUCTIONS = {ep.sum: torch.sum, ep.max: torch.amax, ep.min: torch.amin, ep.logsumexp: torch.logsumexp}


def random_epilogue(seed, side):
    """A chain of functions of earlier values, and a reduction. `side` is 0 for ours and 1 for PyTorch's."""

    def epilogue(acc, row, column, number):
        generator, values = random.Random(seed), [row, column, number, acc * row + column * number]
        for function in generator.sample(FUNCTIONS, 6):
            values.append(function[side](values[-1], generator.choice(values)) + generator.choice(values))
        reduction, axes = generator.choice([*REDUCTIONS.items()])[side], generator.choice([-1, -2, (-2, -1)])
        return values[-1], values[-3], reduction(values[-2], axes)

    return epilogue


def fused(epilogue):
    def run(a, b, bias, row, column, number):
        inputs = {"row": row, "column": column, "number": number}
        return agt.gemm(a, b, bias=bias, epilogue=epilogue, epilogue_inputs=inputs)

    return run


@pytest.mark.parametrize("seed", range(2))
def test_random_epilogues(tensor, assert_same, seed):
    inputs = tensor(2, 7, 5), tensor(5, 9), tensor(9), tensor(9), tensor(2, 7, 1), tensor()
    theirs = random_epilogue(seed, 1)
    assert_same(fused(random_epilogue(seed, 0)), lambda a, b, bias, *rest: theirs(a @ b + bias, *rest), *inputs)


def test_every_function_follows_pytorch_at_its_kinks(tensor, assert_same):
    x, y = ((tensor(16, 16) * 2).round().div(2).detach().requires_grad_() for _ in range(2))

    def total(side, x, y):
        return sum(function[side](x, y) * (1 + at / 8) for at, function in enumerate(FUNCTIONS))

    def ours(x, y):
        empty = x.detach()[:, :0], x.detach()[:0]
        return agt.gemm(*empty, epilogue=lambda acc, x, y: total(0, x, y), epilogue_inputs={"x": x, "y": y})

    assert_same(ours, partial(total, 1), x, y)


def test_ties_share_the_gradient_of_a_maximum(tensor, assert_same):
    a, b = (tensor(*shape).round().detach().requires_grad_() for shape in ((9, 2), (2, 12)))
    assert_same(
        partial(agt.gemm, epilogue=lambda acc: (ep.max(acc, -1), ep.argmax(acc, -1))),
        lambda a, b: ((a @ b).amax(-1), (a @ b).argmax(-1)),
        *(a, b),
    )


def test_a_region_is_not_spoiled_by_another_regions_function(tensor, assert_same):
    def theirs(a, b):
        first, second = (a @ b).split([3, 5], -1)
        return torch.cat([(first * first + 1).log(), second.tanh()], -1)

    def gates(acc):  # the logarithm is NaN in the second region
        return ep.regions(acc, [3], [lambda x: ep.log(ep.where(ep.col < 3, x * x + 1, -1)), ep.tanh])

    assert_same(partial(agt.gemm, epilogue=gates), theirs, tensor(6, 4), tensor(4, 8))


@pytest.mark.parametrize(("epilogue", "kept"), [(None, 0), ("relu", 0), ("tanh", 0), ("gelu", 1)])
def test_nothing_is_stored_that_the_result_tells(tensor, epilogue, kept):
    saved, inputs = [], (tensor(7, 5), tensor(6, 5), tensor(6))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        result = agt.linear(*inputs, epilogue=epilogue)
    assert len(set(saved) - {each.data_ptr() for each in (*inputs, result)}) == kept


def scaled(x, w, bias, gain):
    return agt.linear(x, w, bias, epilogue=lambda acc, gain: ep.gelu(acc) * gain, epilogue_inputs={"gain": gain})


def scaled_in_pytorch(x, w, bias, gain):
    return functional.gelu(functional.linear(x, w, bias)) * gain


def test_an_input_is_trained_on_frozen_weights(tensor, assert_same):
    frozen = [tensor(*shape).detach() for shape in ((2, 7, 5), (6, 5), (6,))]
    assert_same(partial(scaled, *frozen), partial(scaled_in_pytorch, *frozen), tensor(6))


def per_example_gradients(layer):
    gradients = torch.func.grad(lambda *inputs: layer(*inputs).square().sum(), (0, 1, 2, 3))
    return torch.vmap(gradients, (0, None, None, None))


TRANSFORMS = {
    "compile": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "checkpoint": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "vmap": partial(torch.vmap, in_dims=(0, None, None, None)),
    "vmap of grad, differentiated again": per_example_gradients,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(tensor, assert_same, name):
    inputs = tensor(2, 7, 5), tensor(6, 5), tensor(6), tensor(6)
    assert_same(TRANSFORMS[name](scaled), TRANSFORMS[name](scaled_in_pytorch), *inputs)


def test_autocast(tensor):
    inputs = [tensor(*shape, dtype=torch.float32) for shape in ((32, 16), (24, 16), (24,), (24,))]
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        found = scaled(*inputs)
    assert found.dtype is torch.bfloat16
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (found, scaled_in_pytorch(*inputs)))
    for ours, exact in zip(*gradients, strict=True):
        assert ours.dtype is torch.float32 and (ours - exact).norm() < 0.02 * exact.norm()


def test_cuda_graphs(gpu, assert_same):
    shapes, kind = ((32, 64), (48, 64), (48,), (48,)), {"device": "cuda", "dtype": torch.float64, "requires_grad": True}
    graphed = torch.cuda.make_graphed_callables(scaled, tuple(torch.randn(shape, **kind) for shape in shapes))
    assert_same(graphed, scaled_in_pytorch, *(torch.randn(shape, **kind) for shape in shapes))


def test_what_has_no_gradient_says_so(tensor):
    z, x = tensor(3, 3, dtype=torch.complex128), tensor(3, 3)
    with pytest.raises(ag.ArgumentError, match="complex values has no gradient"):
        agt.gemm(z, z, epilogue=lambda acc: acc * acc)
    with pytest.raises(RuntimeError, match="does not require grad"):
        agt.gemm(x, x, epilogue=lambda acc: ep.argmax(acc, -1)).double().sum().backward()
