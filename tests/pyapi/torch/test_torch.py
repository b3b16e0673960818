import math
from functools import partial

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import anygemm.torch as agt  # noqa: E402


@pytest.mark.parametrize(
    ("a", "b", "c"),
    [
        ((5, 4), (4, 3), (5, 1)),
        ((2, 5, 4), (4, 3), (3,)),
        ((2, 1, 5, 4), (3, 4, 3), ()),
        ((4,), (2, 4, 3), (2, 3)),
        ((5, 4), (4,), (5,)),
        ((4,), (4,), ()),
        ((0, 4), (4, 3), (3,)),
    ],
)
def test_gradients_of_every_shape(tensor, assert_same, a, b, c):
    assert_same(
        lambda a, b, c: agt.gemm(a, b, c=c, alpha=2, beta=-3),
        lambda a, b, c: 2 * a @ b - 3 * c,
        tensor(*a),
        tensor(*b),
        tensor(*c),
    )


def test_complex_and_second_gradients(tensor, assert_same):
    inputs = tensor(3, 2, dtype=torch.complex128), tensor(2, 3, dtype=torch.complex128)
    assert_same(agt.gemm, torch.matmul, *inputs)
    assert torch.autograd.gradgradcheck(agt.linear, (tensor(3, 2), tensor(4, 2), tensor(4)))


def test_an_activation_is_the_same_fused_or_recorded(tensor):
    inputs = tensor(7, 5), tensor(6, 5), tensor(6)
    expected = torch.nn.functional.gelu(torch.nn.functional.linear(*inputs))
    recorded = agt.linear(*inputs, epilogue="gelu")
    torch.testing.assert_close(recorded, expected)
    with torch.no_grad():
        torch.testing.assert_close(agt.linear(*inputs, epilogue="gelu"), expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (recorded, expected)))


def test_the_operator_keeps_pytorchs_rules(tensor):
    arguments = (tensor(2, 5, 4), tensor(4, 3), None, tensor(3), 1.0, 0.0, None, "ieee")
    assert set(torch.library.opcheck(torch.ops.anygemm.gemm.default, arguments).values()) == {"SUCCESS"}


def test_compile_takes_the_whole_graph(tensor, assert_same):
    def model(linear):
        return lambda x, w, bias: linear(linear(x, w, bias).relu(), w)

    compiled = torch.compile(model(agt.linear), fullgraph=True, dynamic=True)
    for rows in (9, 14):
        assert_same(compiled, model(torch.nn.functional.linear), tensor(rows, 8), tensor(8, 8), tensor(8))


def test_vmap(tensor, assert_same):
    def mapped(function, axes):
        return torch.vmap(lambda a, b, bias: function(a, b, bias), axes)

    shapes_by_mapped_axes = {
        (1, None, None): ((5, 2, 4), (4, 3), (3,)),
        (None, None, 0): ((5, 4), (4, 3), (2, 3)),
        (None, 0, 1): ((5, 4), (2, 6, 4, 3), (3, 2)),
    }
    for axes, shapes in shapes_by_mapped_axes.items():
        assert_same(
            mapped(lambda a, b, bias: agt.gemm(a, b, bias=bias, epilogue="relu"), axes),
            mapped(lambda a, b, bias: (a @ b + bias).relu(), axes),
            *(tensor(*shape) for shape in shapes),
        )


def test_no_derivative_is_lost_silently(tensor):
    x = tensor(3, 3)
    with pytest.raises(ag.ArgumentError, match="reverse-mode"):
        torch.func.jvp(lambda a: agt.gemm(a, x), (x,), (x,))
    with pytest.raises(ag.ArgumentTypeError, match="alpha must be a real number"):
        agt.gemm(x, x, alpha=tensor())


def test_numpy_scalars_are_numbers_and_nested_tensors_are_refused(tensor):
    x = tensor(3, 3)
    torch.testing.assert_close(agt.gemm(x, x, alpha=np.float32(2)), 2 * x @ x)
    with pytest.raises(ag.ArgumentTypeError, match="nested"):
        agt.linear(torch.nested.nested_tensor([x.detach(), x.detach()[:2]], layout=torch.jagged), x)


def test_autocast(tensor, assert_same):
    x, w = tensor(4, 8, dtype=torch.float32), tensor(3, 8, dtype=torch.float32)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_same(agt.linear, torch.nn.functional.linear, x, w, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("autocast", [False, True])
def test_func_grad(tensor, autocast):
    x, w = (tensor(4, 4, dtype=torch.float32).detach().round() for _ in range(2))
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(torch.func.grad(lambda w: agt.linear(x, w).sum())(w), x.sum(0).expand(4, 4))
        found = torch.func.grad(lambda scale: (scale * agt.linear(x, w)).sum())(x)  # the product is a constant here
        torch.testing.assert_close(found, agt.linear(x, w).float())


def test_cuda_graphs(gpu, assert_same):
    x, w = (
        torch.randn(shape, device="cuda", dtype=torch.float64, requires_grad=True) for shape in ((32, 64), (48, 64))
    )
    graphed = torch.cuda.make_graphed_callables(lambda x, w: agt.linear(x, w), (x.detach().requires_grad_(), w))
    compiled = torch.compile(lambda x, w: agt.linear(x, w) + 0, fullgraph=True, mode="reduce-overhead")
    for function in [graphed] + [compiled] * 4:  # the compiled one warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(function, torch.nn.functional.linear, torch.randn_like(x, requires_grad=True), w)


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        (lambda w: ag.gemm(w, w), lambda w: w @ w),
        (lambda w: ag.grouped_gemm([w], [w])[0], lambda w: w @ w),
        (lambda w: ag.conv(w[None], w[:, None])[0], lambda w: w @ w.T),
        (lambda w: ag.convolve2d(w, w, "valid")[0, 0], lambda w: (w * w.flip(0, 1)).sum()),
        (lambda w: ag.nearest(w, w, metric="inner_product").distances, lambda w: (w @ w.T).amax(1)),
    ],
)
def test_plain_operations_take_parameters_only_without_gradients(tensor, call, reference):
    weight = torch.nn.Parameter(tensor(4, 4, dtype=torch.float32))
    with torch.no_grad():
        torch.testing.assert_close(call(weight), reference(weight.double()).float())
    with pytest.raises(ag.ArgumentError, match=r"anygemm\.torch"):
        call(weight)


def test_mistakes(tensor):
    with pytest.raises(ag.ShapeError, match="K is 4"):
        agt.gemm(tensor(3, 4), tensor(3, 5))
    with pytest.raises(ag.ShapeError, match=r"weight must be .* shape \(4, 5\)"):
        agt.linear(tensor(2, 4), tensor(4, 5))
    with pytest.raises(ag.ArgumentTypeError, match="only tensors"):
        agt.linear(tensor(3, 4), [[1.0] * 4])


class Recorded(TorchDispatchMode):
    """Lists the operators that run, with their results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        result = operator(*args, **keywords or {})
        self.calls.append((str(operator), result))
        return result

    def shapes(self, name):
        return [
            tuple(each.shape) for operator, result in self.calls if name in operator for each in tree_leaves(result)
        ]


@pytest.mark.parametrize(("a", "b"), [((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (1, 3, 4, 5)), ((4,), (2, 4, 5))])
def test_batched_gradients(tensor, a, b):
    def fused(a, b, bias):
        return agt.gemm(a, b, bias=bias, alpha=2)

    inputs = tensor(*a), tensor(*b), tensor(5)
    assert torch.autograd.gradcheck(fused, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, inputs, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [((6, 3, 4), (1, 4, 5)), ((3, 4), (6, 4, 5)), ((2, 1, 3, 4), (1, 3, 4, 5)), ((0, 3, 4), (1, 4, 5))],
)
def test_the_gradient_of_a_broadcast_operand_is_never_larger_than_the_operand(tensor, assert_same, a, b):
    inputs = tensor(*a), tensor(*b)
    assert_same(agt.gemm, torch.matmul, *inputs)
    result = agt.gemm(*inputs)
    with Recorded() as recorded:
        result.backward(torch.ones_like(result))
    assert list(map(math.prod, recorded.shapes("anygemm"))) == [math.prod(a), math.prod(b)]


def test_autocast_casts_a_weight_once_for_us_and_pytorch(tensor):
    x, w = tensor(4, 8, dtype=torch.float32).detach(), torch.nn.Parameter(tensor(3, 8, dtype=torch.float32))
    with Recorded() as recorded, torch.autocast(x.device.type, torch.bfloat16):
        results = [agt.linear(x, w), agt.linear(x, w), torch.nn.functional.linear(x, w)]
    assert recorded.shapes("_to_copy").count((3, 8)) == 1
    assert not recorded.shapes("addbmm")
    sum(results).sum().backward()
    torch.testing.assert_close(w.grad, 3 * x.sum(0).expand(3, 8), rtol=5e-2, atol=5e-2)

    w.data *= 2  # the cache ended with the block above
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(agt.linear(x, w), 2 * results[0])


@pytest.mark.parametrize(("dynamic", "compiles"), [(True, 1), (None, 2)])
def test_factors_that_vary_share_one_graph(tensor, assert_same, dynamic, compiles):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda a, b, c, alpha: agt.gemm(a, b, c=c, alpha=alpha, beta=-alpha),
        backend=counter,
        fullgraph=True,
        dynamic=dynamic,
    )
    for alpha in (0.5, 0.1, 3.7, -2.25):
        assert_same(
            partial(compiled, alpha=alpha),
            lambda a, b, c, alpha=alpha: alpha * (a @ b - c),
            *(tensor(5, 4), tensor(4, 3), tensor(5, 3)),
            rtol=1e-13,
            atol=1e-13,
        )
    assert counter.frame_count == compiles


@pytest.mark.parametrize("channels_last", ["", "x", "w", "xw"])
def test_conv_keeps_the_memory_format_as_pytorch_does(tensor, channels_last):
    given = {
        "x": tensor(2, 4, 6, 5, dtype=torch.float32).detach(),
        "w": tensor(3, 4, 3, 3, dtype=torch.float32).detach(),
    }
    x, w = (
        each.to(memory_format=torch.channels_last) if name in channels_last else each for name, each in given.items()
    )
    expected = torch.nn.functional.conv2d(x, w)
    torch.testing.assert_close(ag.conv(x, w, channel_axis=1), expected, check_stride=True)


def test_names_in_any_spelling(tensor):
    x = tensor(3, 3)
    torch.testing.assert_close(agt.gemm(x, x, epilogue="ReLU", precision="IEEE"), (x @ x).relu())
    with pytest.raises(AttributeError, match=r"anygemm\.torch\.gemm"):
        agt.matmul(x, x)
