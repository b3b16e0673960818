"""The forward and backward passes of common layers in bf16, against eager PyTorch and `torch.compile`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import anygemm as ag
from anygemm import epilogue as ep

from .timing import Stage, Timing

Layer = Callable[..., Any]


def _parameters(stage: Stage, *shapes: tuple[int, ...], scale: float = 0.03) -> list[Any]:
    made = (stage.torch.randn(shape, device=stage.where, dtype=stage.torch.bfloat16) for shape in shapes)
    return [(each * scale).requires_grad_() for each in made]


def _steps(stage: Stage, name: str, ours: Layer, eager: Layer, inputs: Sequence[Any]) -> Timing:
    torch = stage.torch
    gradient = torch.randn_like(eager(*inputs))

    def step(layer: Layer) -> Any:
        return torch.autograd.grad(layer(*inputs), inputs, gradient)

    for found, expected in zip(step(ours), step(eager), strict=True):
        if not (error := (found - expected).float().norm() / expected.float().norm()) < 0.02:
            raise AssertionError(f"{name}: a gradient is off by {error:.1e} of its norm")
    steps = [partial(step, each) for each in (ours, eager, torch.compile(eager))]
    seconds, peer, compiled = stage.in_turns(steps, 1, burst_seconds=0.03)
    on_device = stage.device_seconds(steps[1]) / stage.device_seconds(steps[0])
    note = f"{compiled / seconds:.2f}x torch.compile; {on_device:.2f}x PyTorch in device time"
    return Timing(name, seconds, "PyTorch", peer, note)


def _gated(gate: Any, up: Any) -> Any:
    return ep.silu(gate) * up


def mlp(stage: Stage, tokens: int = 8192, width: int = 768, hidden: int = 3072) -> Iterator[Timing]:
    from anygemm.torch import linear

    functional = stage.torch.nn.functional

    def ours(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
        return linear(linear(x, up, up_bias, epilogue="gelu"), down, down_bias)

    def eager(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
        return functional.linear(functional.gelu(functional.linear(x, up, up_bias)), down, down_bias)

    inputs = _parameters(stage, (tokens, width), scale=1)
    inputs += _parameters(stage, (hidden, width), (hidden,), (width, hidden), (width,))
    yield _steps(stage, f"Training an MLP with GELU, {tokens}x{width}x{hidden}", ours, eager, inputs)


def gated_mlp(stage: Stage, tokens: int = 16384, hidden: int = 2048, width: int = 1024) -> Iterator[Timing]:
    from anygemm.torch import linear

    functional = stage.torch.nn.functional

    def ours(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return linear(linear(x, ag.Pair(gate, up), epilogue=_gated), down)

    def eager(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)

    inputs = _parameters(stage, (tokens, width), scale=1)
    inputs += _parameters(stage, (hidden, width), (hidden, width), (width, hidden))
    yield _steps(stage, f"Training a gated MLP, {tokens}x{hidden}x{width}", ours, eager, inputs)


def experts(
    stage: Stage, count: int = 64, tokens: int = 8192, width: int = 2048, hidden: int = 1024
) -> Iterator[Timing]:
    """Each token goes to four gated experts, and gets the weighted sum of their results."""
    from anygemm.torch import grouped_gemm

    torch, chosen = stage.torch, 4
    choices = torch.rand(tokens, count, device=stage.where).topk(chosen).indices.flatten()
    routes, ends = choices.argsort() // chosen, choices.bincount(minlength=count).cumsum(0).int()

    def ours(x: Any, share: Any, gate: Any, up: Any, down: Any) -> Any:
        inner = grouped_gemm(x, ag.Pair(gate, up), offsets=ends, gather=routes, epilogue=_gated)
        scaled: dict[str, Any] = {"epilogue": lambda acc, share: acc * share, "epilogue_inputs": {"share": share}}
        return grouped_gemm(
            inner, down, offsets=ends, scatter=routes, accumulate=True, out=torch.zeros_like(x), **scaled
        )

    def eager(x: Any, share: Any, gate: Any, up: Any, down: Any) -> Any:
        rows = x.index_select(0, routes)
        inner = torch.nn.functional.silu(torch._grouped_mm(rows, gate, ends)) * torch._grouped_mm(rows, up, ends)
        return torch.zeros_like(x).index_add_(0, routes, torch._grouped_mm(inner, down, ends) * share)

    inputs = _parameters(stage, (tokens, width), (tokens * chosen, 1), scale=1)
    inputs += _parameters(stage, (count, width, hidden), (count, width, hidden), (count, hidden, width))
    yield _steps(stage, f"Training {count} gated experts, {tokens}x{width}x{hidden}", ours, eager, inputs)


def convolutions(stage: Stage, images: int = 128) -> Iterator[Timing]:
    """ResNet-50's 3x3 layers, with channels last in memory."""
    from anygemm.torch import conv

    stage.torch.backends.cudnn.benchmark = True
    strided = [(56, 128, 2), (28, 256, 2), (14, 512, 2)]
    for side, channels, stride in [(56, 64, 1), (28, 128, 1), (14, 256, 1), (7, 512, 1), *strided]:
        made = _parameters(stage, (images, side, side, channels), (channels, 3, 3, channels))
        inputs = [each.detach().movedim(-1, 1).requires_grad_() for each in made]
        ours = partial(conv, stride=stride, padding=1, channel_axis=1)
        eager = partial(stage.torch.conv2d, stride=stride, padding=1)
        yield _steps(
            stage, f"Training a 3x3 layer, {images}x{side}x{side}x{channels}, stride {stride}", ours, eager, inputs
        )


def training(stage: Stage) -> Iterator[Timing]:
    for program in (mlp, gated_mlp, experts, convolutions):
        yield from program(stage)
