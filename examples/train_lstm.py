"""Trains an LSTM to recall the first symbol of a sequence. One kernel gives all four gates, activations included."""

import torch
from torch.nn import functional

import anygemm as ag
import anygemm.torch
from anygemm import epilogue as ep

SYMBOLS, HIDDEN, LENGTH, BATCH = 8, 32, 5, 64
torch.manual_seed(0)
cell, head = torch.nn.Linear(SYMBOLS + HIDDEN, 4 * HIDDEN), torch.nn.Linear(HIDDEN, SYMBOLS)


def gates(acc):
    return ep.regions(acc, [3 * HIDDEN], [ep.sigmoid, ep.tanh])


def recall(sequences):
    h = c = torch.zeros(BATCH, HIDDEN)
    for x in functional.one_hot(sequences, SYMBOLS).float():
        activated = ag.torch.linear(torch.cat([x, h], dim=1), cell.weight, cell.bias, epilogue=gates)
        input_gate, forget_gate, output_gate, candidate = activated.chunk(4, dim=1)
        c = forget_gate * c + input_gate * candidate
        h = output_gate * c.tanh()
    return head(h)


optimiser, losses = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=0.02), []
for _ in range(80):
    sequences = torch.randint(SYMBOLS, (LENGTH, BATCH))
    loss = functional.cross_entropy(recall(sequences), sequences[0])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.3f}")
assert losses[-1] < 0.1 * losses[0]
