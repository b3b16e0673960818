"""Quantises a small language model, and prints its memory, its speed, and how far its predictions moved.

It downloads distilbert/distilgpt2 (Apache 2.0, 350 MB), and needs `pip install transformers`.
"""

import statistics
import time
from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anygemm as ag
import anygemm.torch

NAME = "distilbert/distilgpt2"
TEXT = (
    "A matrix is a rectangular array of numbers. To multiply two of them, take each row of the first with each column."
)

where, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
original = AutoModelForCausalLM.from_pretrained(NAME).eval().to(where, dtype)
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(where)


def megabytes(model):
    """Of the transformer's blocks. The head shares its weight with the embedding, and so stays as it is."""
    blocks = model.transformer.h
    weights = [getattr(layer, "weight", None) for layer in blocks.modules()]
    quantized = [weight for weight in weights if isinstance(weight, ag.Quantized)]
    return sum(each.nbytes for each in [*blocks.parameters(), *quantized]) / 1e6


def milliseconds_for_a_token(model):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        model(tokens[:, :1]).logits.sum().item()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


with torch.no_grad():
    expected = original(tokens).logits.float().log_softmax(-1)
    print(f"original {megabytes(original):6.1f} MB {milliseconds_for_a_token(original):5.1f} ms a token")
    for format, most_divergence in (("int8", 0.05), ("int4", 0.5)):
        model = anygemm.torch.accelerate(deepcopy(original), quantize=format, precision="int8")
        found = model(tokens).logits.float().log_softmax(-1)
        divergence = (expected.exp() * (expected - found)).sum(-1).mean()
        agreement = (found.argmax(-1) == expected.argmax(-1)).float().mean()
        print(
            f"{format:8} {megabytes(model):6.1f} MB {milliseconds_for_a_token(model):5.1f} ms a token; "
            f"KL divergence {divergence:.3f}, and the same likeliest token {agreement:.0%} of the time"
        )
        assert divergence < most_divergence and megabytes(model) < 0.55 * megabytes(original)
