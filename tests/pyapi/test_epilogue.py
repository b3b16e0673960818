"""The Python side of epilogues. `anygemm.conformance` runs their kernels on every mainloop."""

import math

import numpy as np
import pytest

import anygemm as ag
from anygemm import epilogue as ep

A, B = np.ones((4, 3), np.float32), np.ones((3, 5), np.float32)


def gates(acc, split):
    return ep.where(ep.col < split, ep.sigmoid(acc), ep.tanh(acc))


def source(epilogue, **inputs):
    return ag.Plan(ag.gemm, (A, B), {"epilogue": epilogue, "epilogue_inputs": inputs}, "avx2").source


def runaway(acc):
    while True:
        acc = acc + 1


def too_many_activations(acc):
    for _ in range(ep.MAX_SIZE // 8 + 1):
        acc = ep.tanh(acc)
    return acc


def assigns(acc):
    acc[acc < 0] = 0
    return acc


@pytest.mark.parametrize(
    ("epilogue", "inputs", "message"),
    [
        (assigns, None, r"ep\.where.*ep\.relu"),
        (lambda acc: np.maximum(acc, 0, out=acc), None, r"ep\.where"),
        (lambda acc: np.asarray(acc), None, r"ep\.where"),
        (lambda acc: (acc,) * 1000, None, "limit of 4096 bytes"),
        (lambda acc: acc if acc > 0 else 0, None, r"epilogue\.where"),
        (lambda acc: max(acc, 0), None, r"epilogue\.where"),
        (lambda acc: math.exp(acc), None, "`math`"),
        (lambda acc: acc[:, :2], None, "regions"),
        (lambda acc: np.sin(acc), None, r"numpy\.sin is not available"),
        (lambda acc: np.sum(acc), None, r"numpy\.sum is not available"),
        (lambda acc: acc & 1, None, "brackets"),
        (lambda acc: acc + B[0], None, "epilogue_inputs"),
        (lambda acc: acc.sum(), None, r"has no \.sum"),
        (lambda acc: acc << 1, None, "power of two"),
        (lambda acc: ep.regions(acc, [2], [None, 3]), None, "takes a function"),
        (lambda acc: ep.regions(acc, [2], [None, None], axis="x"), None, "axis"),
        (lambda acc: None, None, "returned nothing"),
        (gates, None, r"missing.*'split'.*shape \(4, 5\)"),
        (gates, {"split": 1, "scale": np.ones(5)}, r"'scale'.*\(4, 5\).*'scale' of shape \(5,\)"),
        (lambda acc, scale: acc, {"scale": np.ones(5)}, r"'scale' of shape \(5,\) has no effect.*\(4, 5\)"),
        (lambda acc, scale: acc * scale, {"scale": np.ones(4)}, r"'scale' has shape \(4,\).*\(4, 5\)"),
        (None, {"scale": 2}, "no epilogue"),
        (runaway, None, f"limit of {ep.MAX_SIZE}"),
        (lambda acc: ep.regions(acc, range(10**6), [None] * (10**6 + 1)), None, f"limit of {ep.MAX_SIZE}"),
        (too_many_activations, None, f"limit of {ep.MAX_SIZE}"),
        ("mish", None, "silu"),
        (3, None, "name or a function"),
        (lambda acc: (acc, acc), None, "out must be a tuple of 2"),
        (lambda acc: ep.regions(acc, [2], [ep.relu]), None, "2 regions"),
        (lambda acc: ep.regions(acc, [3, 2], [None] * 3), None, "must rise"),
        (lambda acc: ep.regions(acc, [2], [None, "relu"], axis=2), None, "2 axes"),
    ],
)
def test_errors_that_teach(epilogue, inputs, message):
    out = np.full((4, 5), -7, np.float32)
    with pytest.raises(ag.Error, match=message):
        ag.gemm(A, B, epilogue=epilogue, epilogue_inputs=inputs, out=out)
    assert (out == -7).all()


def test_a_function_of_pytorch_points_to_ours():
    torch = pytest.importorskip("torch")
    for function in (
        torch.relu,
        torch.nn.functional.relu,
        torch.nn.ReLU(),
        torch.nn.functional.gelu,
        torch.Tensor.relu,
    ):
        with pytest.raises(ag.EpilogueError, match=r"ep\.relu"):
            ag.gemm(A, B, epilogue=function)


def test_outputs_may_interleave_but_not_share_memory(device):
    buffer = np.zeros((4, 10), np.float32)
    keywords = {"epilogue": lambda acc: (acc, -acc), "device": device}
    with pytest.raises(ag.ArgumentError, match=r"out\[0\] and out\[1\] share memory"):
        ag.gemm(A, B, out=(buffer[:, :5], buffer[:, 4:9]), **keywords)
    ag.gemm(A, B, out=(buffer[:, :5], buffer[:, 5:]), **keywords)
    assert buffer.tolist() == [[3] * 5 + [-3] * 5] * 4


def test_no_name_reaches_the_source_and_no_input_value_does():
    hostile = '*/ "; #error'
    assert source(lambda acc, **named: gates(acc, named[hostile]), **{hostile: 2}) == source(gates, split=4)


def test_each_region_is_computed_only_where_it_is_chosen():
    body = source(gates, split=2).partition("void apply")[2]
    places = [body.index(text) for text in ("if (span.starts_below", "sigmoid", "if (span.reaches", "tanh")]
    assert places == sorted(places)


def test_the_same_function_evaluates_on_numpy_arrays():
    acc = np.linspace(-3, 3, 20).reshape(4, 5)
    expected = np.hstack([1 / (1 + np.exp(-acc[:, :2])), np.tanh(acc[:, 2:])])
    np.testing.assert_allclose(ep.evaluate(gates, acc, split=2), expected)
    np.testing.assert_allclose(gates(acc, 2), expected)
    np.testing.assert_allclose(ep.regions(acc, [2], ["sigmoid", ep.tanh]), expected)
    coordinates = ep.evaluate(lambda acc: (ep.batch, ep.row, ep.col), np.zeros((2, 3, 4)))
    np.testing.assert_array_equal(coordinates, np.indices((2, 3, 4)))
    assert ep.cast(np.array([300.0, -1.5, 2.5, np.nan]), "int8").tolist() == [127, -2, 2, 0]


def test_evaluate_leaves_the_callers_arrays():
    def in_place(acc, step):
        acc += 1
        step *= 2
        return acc + step

    acc, step = np.zeros((2, 3)), np.ones(3)
    assert (ep.evaluate(in_place, acc, step=step) == 3).all()
    assert (acc == 0).all() and (step == 1).all()


def test_an_alpha_of_zero_keeps_nan_as_numpy_does(device):
    a = np.array([[np.nan, 1], [np.inf, 1], [1, 1]], np.float32)
    found = ag.gemm(a, B[:2, :1], alpha=0, c=np.full((3, 1), 5, np.float32), device=device)
    np.testing.assert_array_equal(found, [[np.nan], [np.nan], [5]])


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_named_activations_match_pytorch(device, name):
    torch = pytest.importorskip("torch")
    x = torch.cat([torch.linspace(-6, 6, 97), torch.tensor([math.nan, 1e30, -1e30])]).reshape(1, -1)
    functional = torch.nn.functional
    expected = (
        functional.gelu(x.double(), approximate="tanh")
        if name == "gelu_tanh"
        else getattr(functional, name)(x.double())
    )
    np.testing.assert_allclose(
        ag.gemm(torch.ones(1, 1), x, epilogue=name, device=device), expected, rtol=2e-5, atol=1e-12
    )
    np.testing.assert_allclose(ep.evaluate(name, x.double().numpy()), expected, atol=1e-12)


def test_numpy_functions_on_traced_values(device):
    functions = [
        lambda x: np.log1p(np.abs(x)) + np.expm1(x / 4),
        lambda x: np.where(np.logical_and(x > 0, np.isfinite(x)), np.floor(x), np.ceil(x) * np.sign(x)),
        lambda x: np.clip(x, -1, None) ** 3 + 2**x + x**-2,
        lambda x: x // 0.75 + x % -0.75,
        lambda x: (4 * x).astype(np.int32) // -3 + (4 * x).astype(np.int32) % 5,
        lambda x: np.logaddexp(x, 0) + np.float32(2) * np.fmax(x, np.nan),
    ]
    x = np.linspace(-3.0625, 3.0625, 50, dtype=np.float32).reshape(1, -1)
    results = ag.gemm(A[:1, :1], x, epilogue=lambda acc: tuple(f(acc) for f in functions), device=device)
    for function, result in zip(functions, results, strict=True):
        np.testing.assert_allclose(result, function(x.astype(np.float64)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("a_shape", "b_shape", "axis"), [((6, 3), (3,), -1), ((3, 2, 4, 3), (3, 5), 0)])
def test_regions_count_along_the_results_own_axes(device, a_shape, b_shape, axis):
    a, b = np.ones(a_shape, np.float32), np.ones(b_shape, np.float32)
    result = ag.gemm(a, b, epilogue=lambda acc: ep.regions(acc, [2], [None, np.negative], axis=axis), device=device)
    np.testing.assert_array_equal(result, np.where(np.indices(result.shape)[axis] < 2, 3, -3))
