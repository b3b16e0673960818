"""Tensors whose values are not simply those in their memory: traced, transformed, narrow, or freed."""

from types import SimpleNamespace

import pytest

import anygemm as ag
from anygemm import _core

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import BaseTorchDispatchMode  # noqa: E402

import anygemm.torch  # noqa: E402


@pytest.fixture
def ones(device):
    if device.kind != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return lambda *shape, **options: torch.ones(shape, device="cpu" if device.kind == "cpu" else "cuda", **options)


def ways_to_call(w):
    """Functions of an array like `w`. Each has been called once, so that its layouts are in the caches."""
    plan, listed = ag.plan(ag.gemm, w, w), ag.plan(ag.grouped_gemm, [w], [w])
    bound, bound_list = plan.bind(w, w), listed.bind([w], [w], out=[torch.empty_like(w)])
    ways = {
        "gemm": lambda x: ag.gemm(x, w),
        "plan": lambda x: plan(w, x),
        "list": lambda x: ag.grouped_gemm([x], [w])[0],
        "planned list": lambda x: listed([w], [x])[0],
        "bound": lambda x: bound() * x,
        "bound list": lambda x: bound_list()[0] * x,
    }
    for way in ways.values():
        assert (way(w) == 4).all()
    return ways


def exported(function, x, strict):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, (x,), strict=strict).module()


def under(mode):
    def run(function, x):
        with mode():
            return function(x)

    return run


RECORDERS = {
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx, fake": lambda function, x: make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "make_fx, before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "export": lambda function, x: exported(function, x, strict=False),
    "FakeTensorMode": under(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "TorchDispatchMode": under(BaseTorchDispatchMode),
}
TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "symbolic_trace": lambda function, x: torch.fx.symbolic_trace(function),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECORDERS | TRANSFORMS)
def test_a_tracer_is_refused_even_if_the_layouts_are_cached(ones, name):
    for way, function in ways_to_call(ones(4, 4)).items():
        if name in TRANSFORMS and way.startswith("bound"):
            continue  # their operands are constants to a transform
        with pytest.raises(ag.Error, match=r"anygemm\.torch"):
            (RECORDERS | TRANSFORMS)[name](function, ones(4, 4))
        assert (function(ones(4, 4)) == 4).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["jit.trace", "symbolic_trace"])
def test_no_operation_is_traced(ones, device, name):
    w = ones(4, 4)
    for function in (
        lambda x: ag.nearest(w, x),
        lambda x: ag.conv(x[None], w[:, None]),
        lambda x: ag.convolve2d(w, x),
        lambda x: ag.grouped_gemm(x, w[None], offsets=[4]),
        lambda x: ag.gemm([x, x], w),
        lambda x: ag.gemm(w, w, epilogue=lambda acc, y: acc * y, epilogue_inputs={"y": x}),
        lambda x: ag.to_device(x, device),
    ):
        with pytest.raises(ag.Error, match=r"anygemm\.torch"):
            (RECORDERS | TRANSFORMS)[name](function, ones(4, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["jit.trace", "make_fx", "make_fx, before dispatch", "export"])
def test_the_operator_that_the_refusal_points_to_is_traced(ones, name):
    replay = RECORDERS[name](lambda x: anygemm.torch.gemm(x, x), ones(4, 4))
    assert (replay(3 * ones(4, 4)) == 36).all()


def test_compile_runs_the_call_between_its_graphs(ones):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for function in ways_to_call(ones(4, 4)).values():
        torch.compiler.reset()
        compiled = torch.compile(lambda x, function=function: function(x + 1) + 1, backend=backend)
        assert [compiled(value * ones(4, 4))[0, 0] for value in (1, 2)] == [9, 13]
        torch.compiler.reset()
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"anygemm\.torch"):
            torch.compile(function, backend=backend, fullgraph=True)(ones(4, 4))
    assert all("anygemm/" not in (node.stack_trace or "").split("tests/")[-1] for g in graphs for node in g.graph.nodes)


def test_a_first_call_may_be_compiled_if_pytorch_is_imported_last(cpu, python):
    script = """
from anygemm import grouped_gemm
import torch
print(torch.compile(lambda x: grouped_gemm([x + 1], [x])[0], backend="eager")(torch.ones(4, 4))[0, 0].item())
"""
    assert python(script) == "8.0\n"


def test_a_tangent_is_never_dropped(ones):
    ways = ways_to_call(ones(4, 4))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(ones(4, 4), ones(4, 4))
        for name in ("gemm", "plan", "list"):
            with pytest.raises(ag.ArgumentError, match="tangent"), torch.no_grad():
                ways[name](dual)
            assert (ways[name](dual.detach()) == 4).all()
        with pytest.raises(ag.ArgumentError, match="tangent"):
            ag.gemm(ones(4, 4), ones(4, 4), out=dual)
        assert (anygemm.torch.gemm(ones(4, 4), ones(4, 4)) == 4).all()


def test_a_subclass_is_refused_only_if_it_defines_its_own_operators(ones):
    class Labelled(torch.Tensor):
        pass

    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            raise AssertionError(f"{operator} was called")

    assert (ag.gemm(ones(4, 4).as_subclass(Labelled), ones(4, 4)) == 4).all()
    with pytest.raises(ag.ArgumentTypeError, match=r"Doubled.*anygemm\.torch"):
        ag.gemm(torch.Tensor._make_subclass(Doubled, ones(4, 4)), ones(4, 4))


def test_a_default_device_is_no_obstacle(ones):
    x = ones(4, 4)
    with torch.device("meta"):
        product = ag.gemm(x, x)
    assert (product == 4).all()


@pytest.mark.parametrize("name", ["uint1", "uint4", "uint7", "int4", "float4_e2m1fn_x2", "float8_e4m3fnuz", "bits8"])
def test_a_type_that_only_looks_like_a_byte_is_refused(ones, device, name):
    plain = ones(4, 4, dtype=torch.uint8)
    assert (ag.gemm(plain, plain) == 4).all()
    narrow = plain.view(getattr(torch, name))
    for call in (
        lambda: ag.gemm(narrow, plain),
        lambda: ag.gemm(plain, plain, bias=narrow),
        lambda: ag.gemm(plain, plain, out=narrow),
        lambda: ag.grouped_gemm([plain, plain], [plain, narrow]),
        lambda: ag.to_device(narrow, device),
    ):
        with pytest.raises(ag.ArgumentTypeError, match="type"):
            call()


@pytest.mark.parametrize("kept_bytes", [0, 64, 188])
def test_a_storage_smaller_than_its_view_is_refused_in_every_role(ones, device, kept_bytes):
    w, whole, out = ones(4, 4), ones(12, 4), ones(4, 4)
    x, ways = whole[8:], ways_to_call(w)
    listed = ag.plan(ag.grouped_gemm, [w, w], [w, w])
    bound = [ag.plan(ag.gemm, w, w).bind(x, w), listed.bind([w, w], [w, x], out=[ones(4, 4), out])]
    assert (ways["gemm"](x) == 4).all()
    whole.untyped_storage().resize_(kept_bytes)
    for call in (
        *(lambda name=name: ways[name](x) for name in ("gemm", "plan", "list", "planned list")),
        *bound,
        lambda: ag.gemm(w, w, out=x),
        lambda: ag.gemm(w, w, c=x, out=out),
        lambda: ag.gemm(w, w, epilogue=lambda acc, y: acc * y, epilogue_inputs={"y": x}),
        lambda: ag.gemm([x], w),
        lambda: ag.grouped_gemm([w], [w], out=[x]),
        lambda: ag.nearest(w, x),
        lambda: ag.convolve2d(x, w),
        lambda: ag.to_device(x, device),
    ):
        with pytest.raises(ag.ArgumentError, match="storage is smaller than the view"):
            call()
    assert (out == 1).all()
    whole.untyped_storage().resize_(192)
    whole.fill_(2)
    assert (bound[0]() == 8).all()
    assert (bound[1]()[1] == 8).all()


def test_plain_tensors_and_parameters_are_read_without_python(ones, monkeypatch):
    from anygemm.arrays.torch_tensors import Torch

    x, weight = ones(4, 4), torch.nn.Parameter(ones(4, 4))
    ag.gemm(x, x)
    monkeypatch.delattr(Torch, "view")
    with torch.no_grad():
        assert (ag.gemm(x, weight) == 4).all()


def test_an_xpu_is_waited_for_and_then_finds_the_result_complete(cpu, monkeypatch):
    """Host tensors play the part: they claim to be on an XPU, and export themselves as the SYCL device's memory."""

    class OnXpu(torch.Tensor):
        is_cpu, device = False, torch.device("xpu", 0)

    def to_dlpack(tensor):
        view = _core.View.from_dlpack(torch._C._to_dlpack(tensor))
        return _core.View(view.address, view.dtype, view.shape, view.strides, cpu.memory, owner=view).to_dlpack(False)

    a, b, out = torch.zeros(600, 600), torch.ones(600, 600), torch.zeros(600, 600)
    pending = SimpleNamespace(synchronize=lambda: a.fill_(2))
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", to_dlpack)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: pending)
    ag.gemm(a.as_subclass(OnXpu), b.as_subclass(OnXpu), out=out.as_subclass(OnXpu))
    assert out[-1, -1] == 1200
    assert (out == 1200).all()
