"""Trains a mixture of gated experts, and its router, to imitate a random network."""

import torch
from torch.nn import functional

import anygemm as ag
import anygemm.torch
from anygemm import epilogue as ep

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 256, 16, 32, 4, 2
torch.manual_seed(0)
shapes = (WIDTH, EXPERTS), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
router, gate, up, down = parameters = [torch.nn.Parameter(0.2 * torch.randn(shape)) for shape in shapes]


def mixture(x):
    shares, experts = (x @ router).softmax(-1).topk(CHOSEN)
    # Sorting the picks by expert gives the groups. An expert that nobody picks gets a gradient of zero.
    order = experts.flatten().argsort()
    tokens, offsets = order // CHOSEN, experts.flatten().bincount(minlength=EXPERTS).cumsum(0)
    hidden = ag.torch.grouped_gemm(
        x, ag.Pair(gate, up), offsets=offsets, gather=tokens, epilogue=lambda g, u: ep.silu(g) * u
    )
    return ag.torch.grouped_gemm(
        hidden,
        down,
        offsets=offsets,
        epilogue=lambda acc, share: acc * share,
        epilogue_inputs={"share": shares.flatten()[order, None]},  # the router learns through this
        scatter=tokens,
        accumulate=True,
        out=torch.zeros_like(x),
    )


teacher, optimiser, losses = torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.optim.Adam(parameters, lr=0.02), []
for _ in range(100):
    x = torch.randn(TOKENS, WIDTH)
    loss = functional.mse_loss(mixture(x), (x @ teacher).relu())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.3f}")
assert losses[-1] < 0.2 * losses[0]
