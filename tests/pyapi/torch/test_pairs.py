import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep
from anygemm.autodiff.calls import FUNCTIONS

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from anygemm.torch import gemm, linear  # noqa: E402


@pytest.fixture
def arrays(where):
    torch.manual_seed(0)
    return [torch.randn(shape, device=where, requires_grad=True) for shape in ((2, 9, 32), (24, 32), (24, 32), 24, 24)]


def ours(x, gate, up, *biases):
    return linear(x, ag.Pair(gate, up), ag.Pair(*biases), epilogue=lambda g, u: ep.silu(g) * u)


def theirs(x, gate, up, gate_bias, up_bias):
    return functional.silu(functional.linear(x, gate, gate_bias)) * functional.linear(x, up, up_bias)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gated_layer_and_its_gradients(arrays, compiles):
    layer = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    found, expected = layer(*arrays), theirs(*arrays)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(each.sum(), arrays) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_compile_notices_what_the_epilogue_reads(arrays):
    class Gated(torch.nn.Module):
        def __init__(self, activation, factor):
            super().__init__()
            self.activation, self.factor = activation, factor

        def forward(self, x, gate, up):
            def epilogue(g, u):
                return self.activation(g) * u * self.factor + ep.col, ep.sum(ep.relu(u) ** 2)

            return linear(x, ag.Pair(gate, up), epilogue=epilogue)

    for layer in (Gated(ep.silu, 2), Gated(ep.gelu, 2), Gated(ep.gelu, 0.5), Gated(ep.gelu, 0.25)):
        found = torch.compile(layer, fullgraph=True, backend="aot_eager")(*arrays[:3])
        torch.testing.assert_close(found, layer(*arrays[:3]))


def test_without_gradients_it_is_one_call(arrays, monkeypatch):
    calls, real = [], ag.gemm
    monkeypatch.setitem(FUNCTIONS, "gemm", lambda *args, **keywords: calls.append(args) or real(*args, **keywords))
    with torch.no_grad(), torch.autocast(arrays[0].device.type, torch.bfloat16):
        found, expected = ours(*arrays), theirs(*arrays)
    assert len(calls) == 1 and found.dtype is torch.bfloat16
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_quantised_weights_pass_a_gradient_to_the_input(arrays):
    x, gate, up, *biases = arrays
    weights = [ag.quantize(each.detach(), "int8") for each in (gate, up)]
    expected = theirs(x, *(each.dequantize() for each in weights), *biases)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, *weights, *biases), expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(each.sum(), x) for each in (ours(x, *weights, *biases), expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_an_epilogue_means_the_same_with_gradients(arrays):
    def epilogue(g, u):
        mixed = ep.regions(g, [5], ["gelu", np.cbrt]) * ep.clip(u, -1, 2) + ep.row * ep.batch + (ep.col % 3 == 1)
        mixed = mixed - (u > 0) + ep.sigmoid(ep.col)
        return mixed, ep.cast(g * 1e9, "int32"), ep.logsumexp(u, -2), ep.argmax(g > u, (-2, -1)), ep.max(g)

    x, gate, up, *_ = ((each * 2).round() for each in arrays)
    found = gemm(x, ag.Pair(gate.T, up.T), alpha=0.5, epilogue=epilogue)
    with torch.no_grad():
        torch.testing.assert_close(found, gemm(x, ag.Pair(gate.T, up.T), alpha=0.5, epilogue=epilogue))
    assert found[0].requires_grad


def test_bad_calls(arrays):
    x, gate, up, *_ = arrays
    for recording in (False, True):
        with torch.set_grad_enabled(recording):
            with pytest.raises(ag.EpilogueError, match="a function of both"):
                linear(x, ag.Pair(gate, up), epilogue="silu")
            with pytest.raises(ag.ShapeError, match="weight must be"):
                linear(x, ag.Pair(gate.T, up.T), epilogue=lambda g, u: g * u)
