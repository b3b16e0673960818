from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from anygemm.torch import grouped_gemm  # noqa: E402

ENDS = [3, 3, 40, 77]
"""The second group is empty."""


def looped(a, b, bias=None):
    spans = pairwise([0, *ENDS])
    return torch.cat([a[start:end] @ b[g] + (0 if bias is None else bias[g]) for g, (start, end) in enumerate(spans)])


@pytest.mark.parametrize("by_rows", [False, True])
def test_weights_and_biases_of_each_group(where, tensor, assert_same, by_rows):
    b = tensor(4, 6, 5).mT if by_rows else tensor(4, 5, 6)
    ours = partial(grouped_gemm, offsets=torch.tensor(ENDS, device=where), epilogue="tanh")
    inputs = tensor(77, 5), b, tensor(4, 6)
    assert_same(lambda a, b, bias: ours(a, b, bias=bias), lambda *given: looped(*given).tanh(), *inputs)
    assert not torch.autograd.grad(ours(*inputs[:2], bias=inputs[2]).sum(), b)[0][1].any()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_mixture_of_gated_experts(where, tensor, assert_same, compiles):
    offsets, routes = torch.tensor(ENDS, device=where), torch.randint(20, (77,), device=where)

    def ours(x, gate, up, down, weights):
        hidden = grouped_gemm(
            x, ag.Pair(gate, up), offsets=offsets, gather=routes, epilogue=lambda g, u: ep.silu(g) * u
        )
        scaling = {"epilogue": lambda acc, weight: acc * weight, "epilogue_inputs": {"weight": weights}}
        return grouped_gemm(hidden, down, offsets=offsets, scatter=routes, accumulate=True, out=x.clone(), **scaling)

    def theirs(x, gate, up, down, weights):
        hidden = functional.silu(looped(x[routes], gate)) * looped(x[routes], up)
        return x.index_add(0, routes, looped(hidden, down) * weights)

    layer = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    assert_same(layer, theirs, tensor(20, 5), tensor(4, 5, 6), tensor(4, 5, 6), tensor(4, 6, 5), tensor(77, 1))


def test_a_scatter_takes_the_gradient_of_what_it_overwrites(where, tensor, assert_same):
    rows = torch.randperm(90, device=where)[:77]
    assert_same(
        lambda a, b, out: grouped_gemm(a, b, offsets=ENDS, scatter=rows, out=out.clone()),
        lambda a, b, out: out.index_copy(0, rows, looped(a, b)),
        *(tensor(77, 5), tensor(4, 5, 6), tensor(90, 6)),
    )


def test_rows_in_no_group_reach_no_gradient(where, tensor):
    a, b = tensor(80, 5).detach(), tensor(4, 5, 6)
    a[77:] = torch.nan
    result = grouped_gemm(a.requires_grad_(), b, offsets=torch.tensor(ENDS, device=where))
    found, expected = (torch.autograd.grad(each[:77].sum(), (a, b)) for each in (result, looped(a, b)))
    torch.testing.assert_close(found, expected)


def test_a_numpy_array_of_offsets_may_be_reused_before_the_backward_pass(tensor):
    a, b, offsets = tensor(77, 5), tensor(4, 5, 6), np.array(ENDS)
    result = grouped_gemm(a, b, offsets=offsets)
    offsets[0] = 1
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), b) for each in (result, looped(a, b))))


def test_second_derivatives(tensor):
    product = partial(grouped_gemm, offsets=ENDS)
    assert torch.autograd.gradgradcheck(product, (tensor(77, 5), tensor(4, 5, 6)), fast_mode=True)


def test_mistakes(tensor):
    a, b = tensor(77, 5), tensor(4, 5, 6)
    with pytest.raises(ag.ArgumentTypeError, match="only the stacked form"):
        grouped_gemm([a], [b[0]])
    with pytest.raises(ag.ArgumentError, match="they need out"):
        grouped_gemm(a, b, offsets=ENDS, accumulate=True)


def test_a_number_is_refused_as_offsets():
    with pytest.raises(ag.ArgumentTypeError, match="lists of integers, not 3"):
        grouped_gemm(torch.ones(3, 2), torch.ones(1, 2, 2), offsets=3)
