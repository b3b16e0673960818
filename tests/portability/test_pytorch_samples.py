"""`gradcheck` and `opcheck` on the inputs that PyTorch tests its own operators with."""

import pytest

torch = pytest.importorskip("torch")
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import anygemm.torch as agt  # noqa: E402


def conv(x, w, bias=None, **options):
    return agt.conv(x, w, bias=bias, channel_axis=1, **options)


OURS = {"matmul": agt.gemm, "nn.functional.linear": agt.linear} | {f"nn.functional.conv{n}d": conv for n in (1, 2, 3)}


class FirstCall(TorchDispatchMode):
    """Keeps the arguments with which our operator is first called."""

    arguments = None

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        if operator is torch.ops.anygemm.call.default and self.arguments is None:
            self.arguments = [each.detach().requires_grad_() for each in args[0]], args[1]
        return operator(*args, **keywords or {})


@pytest.mark.parametrize("name", OURS)
def test_sample_inputs(device, name):
    """Neighbouring samples of a convolution differ little and need many kernels, so every third gets gradients."""
    (known,) = (each for each in op_db if each.name == name and not each.variant_test_name)
    samples = list(known.sample_inputs("cpu" if device.kind == "cpu" else "cuda", torch.float64, requires_grad=True))
    assert samples
    for number, sample in enumerate(samples):
        inputs = (sample.input, *(each for each in sample.args if each is not None))

        def ours(*inputs, sample=sample):
            return OURS[name](*inputs, **sample.kwargs)

        with FirstCall() as first:
            torch.testing.assert_close(ours(*inputs), known(*inputs, **sample.kwargs))
        if OURS[name] is conv and number % 3:
            continue
        assert torch.autograd.gradcheck(ours, inputs, fast_mode=True), sample
        assert set(torch.library.opcheck(torch.ops.anygemm.call.default, first.arguments).values()) == {"SUCCESS"}
