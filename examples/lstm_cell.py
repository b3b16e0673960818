"""An LSTM cell whose four gates come out of one kernel, activations included."""

import numpy as np
import torch

import anygemm as ag
from anygemm import epilogue as ep

torch.manual_seed(0)
batch, features, hidden = 32, 40, 50
cell = torch.nn.LSTMCell(features, hidden).requires_grad_(False)
x, h, c = torch.randn(batch, features), torch.randn(batch, hidden), torch.randn(batch, hidden)


def gates(acc, hidden):
    # PyTorch's order is input, forget, cell, output.
    return ep.regions(acc, [2 * hidden, 3 * hidden], [ep.sigmoid, ep.tanh, ep.sigmoid])


activated = ag.gemm(
    torch.cat([x, h], dim=1),
    torch.cat([cell.weight_ih, cell.weight_hh], dim=1).T,
    bias=cell.bias_ih + cell.bias_hh,
    epilogue=gates,
    epilogue_inputs={"hidden": hidden},  # a different size runs the same kernel
)
input_gate, forget_gate, candidate, output_gate = activated.chunk(4, dim=1)
next_c = forget_gate * c + input_gate * candidate
next_h = output_gate * next_c.tanh()

for ours, theirs in zip((next_h, next_c), cell(x, (h, c)), strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
print(f"matches torch.nn.LSTMCell; |h| = {next_h.norm():.4f}")
