"""A repeated eager call runs from a script. It must still notice everything that has changed."""

import gc
import weakref

import pytest

import anygemm as ag
from anygemm import epilogue as ep

torch = pytest.importorskip("torch")

import anygemm.torch as agt  # noqa: E402


def test_numbers_layouts_and_needs_may_change(tensor, assert_same):
    a, b = tensor(5, 5), tensor(5, 5)
    for alpha, left, right in ((2, a, a), (2, a, b), (-0.5, a, b), (2, a.T, b)):
        assert_same(lambda *x, f=alpha: agt.gemm(*x, alpha=f), lambda a, b, f=alpha: f * a @ b, left, right)
    assert_same(lambda a: agt.gemm(a, b.detach(), alpha=2), lambda a: 2 * a @ b.detach(), a)
    with torch.no_grad():
        assert not any(agt.gemm(a, b, alpha=2).requires_grad for _ in range(3))


def test_a_variable_that_the_epilogue_reads_may_change(tensor, assert_same):
    a, b, factor = tensor(5, 5), tensor(5, 5), [0]

    def ours(a, b):
        return agt.linear(a, b, epilogue=lambda acc: ep.relu(acc) * factor[0])

    for factor[0] in (2, 3):
        assert_same(ours, lambda a, b: (a @ b.T).relu() * factor[0], a, b)


def test_no_tensor_is_kept(tensor):
    for _ in range(3):
        a, b = tensor(5, 5), tensor(5, 5)
        agt.gemm(a, b, epilogue="relu").sum().backward()
        storages = [weakref.ref(each.untyped_storage()) for each in (a, b, a.grad, b.grad)]
        del a, b
        gc.collect()
        assert not any(each() is not None for each in storages)


def test_second_derivatives_and_mistakes_after_repeats(tensor):
    def layer(x, w):
        return agt.linear(x, w, epilogue="relu", epilogue_inputs={})

    assert torch.autograd.gradgradcheck(layer, (tensor(5, 5), tensor(5, 5)), fast_mode=True)
    with pytest.raises(ag.ShapeError, match="weight must be"):
        layer(tensor(5, 5), tensor(5, 4))
