"""A language model's last layer and its loss."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .timing import Stage, Timing


def _extra_bytes(stage: Stage, run: Any) -> int:
    cuda = stage.torch.cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    run()
    return int(cuda.max_memory_allocated() - before)


def loss(stage: Stage) -> Iterator[Timing]:
    from anygemm.torch import linear_cross_entropy

    torch, (rows, classes, features) = stage.torch, (8192, 128256, 2048)
    x, weight = (torch.randn(each, features, device=stage.where, dtype=torch.bfloat16) for each in (rows, classes))
    x, weight = x.requires_grad_(), (weight * 0.02).requires_grad_()
    target = torch.randint(classes, (rows,), device=stage.where)
    name = f"The loss at {rows}x{classes}x{features}, bf16"

    def eager(x: Any, weight: Any, target: Any) -> Any:
        return torch.nn.functional.cross_entropy((x @ weight.T).float(), target)

    def step(function: Any) -> Any:
        return torch.autograd.grad(function(x, weight, target), (x, weight))

    for found, expected in zip(step(linear_cross_entropy), step(eager), strict=True):
        if not (error := (found - expected).norm() / expected.norm()) < 0.01:
            raise AssertionError(f"a gradient of the loss is off by {error:.1e} of its norm")
    with torch.no_grad():
        ours, bare = stage.in_turns([partial(linear_cross_entropy, x, weight, target), lambda: x @ weight.T], 0.5)
    yield Timing(f"{name}, forward", ours, "the bare product", bare)

    steps = [partial(step, each) for each in (linear_cross_entropy, torch.compile(eager), eager)]
    ours, compiled = stage.in_turns(steps[:2], 0.5)
    sizes = [_extra_bytes(stage, each) / 1e9 for each in steps]
    note = "{:.1f} GB; compiled {:.1f}, eager {:.1f}".format(*sizes)
    yield Timing(f"{name}, forward and backward", ours, "torch.compile", compiled, note)
