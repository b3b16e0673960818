"""Whole models with random weights. Each is timed after `accelerate`, beside a copy that stays on eager PyTorch."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from anygemm.bench.contest import installed
from anygemm_builder.model.dtypes import as_dtype

from .timing import Stage, Timing

_DECODER = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
"""A Llama of 1.2 billion parameters."""
_WARM_UP_SECONDS = 6


def _accelerated(model: Any, **options: Any) -> Any:
    import anygemm.torch

    return anygemm.torch.accelerate(deepcopy(model), **options)


def _check(stage: Stage, found: Any, expected: Any) -> None:
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    if not error < 16 * stage.torch.finfo(found.dtype).eps + 1e-5:
        raise AssertionError(f"the accelerated model's output is off by {error:.1e} of its norm")


def _training_step(stage: Stage, model: Any, loss_of: Any) -> Any:
    optimiser = stage.torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> None:
        optimiser.zero_grad()
        loss_of(model).backward()
        optimiser.step()

    return step


def mlp(stage: Stage) -> Iterator[Timing]:
    torch, nn = stage.torch, stage.torch.nn
    plain = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)).to(stage.where, torch.bfloat16)
    x = torch.randn(8192, 768, device=stage.where, dtype=torch.bfloat16, requires_grad=True)
    fast = _accelerated(plain)
    _check(stage, fast(x), plain(x))
    steps = [_training_step(stage, each, lambda model: model(x).square().mean()) for each in (fast, plain)]
    ours, theirs = stage.in_turns(steps, _WARM_UP_SECONDS)
    yield Timing("MLP of 8192x768x3072, bf16, a training step", ours, "PyTorch", theirs)


def decoder(stage: Stage) -> Iterator[Timing]:
    torch, transformers = stage.torch, installed("transformers")
    with torch.device(stage.where):
        plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER)).to(torch.bfloat16).eval()
        prompt, batch = (torch.randint(3, plain.config.vocab_size, shape) for shape in ((1, 100), (4, 1024)))
    models = _accelerated(plain), plain
    with torch.no_grad():
        _check(stage, *(model(prompt).logits for model in models))

    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    ours, theirs = stage.in_turns([partial(each.generate, prompt, **settings) for each in models], _WARM_UP_SECONDS)
    yield Timing("1B decoder, bf16, 32 tokens after 100", ours, "PyTorch", theirs)

    steps = [_training_step(stage, each.train(), lambda model: model(batch, labels=batch).loss) for each in models]
    ours, theirs = stage.in_turns(steps, 2 * _WARM_UP_SECONDS, burst_seconds=0.3)
    yield Timing("1B decoder, bf16, a training step of 4x1024", ours, "PyTorch", theirs)


def encoder(stage: Stage, dtype: str = "f32") -> Iterator[Timing]:
    torch, transformers = stage.torch, installed("transformers")
    plain = transformers.BertModel(transformers.BertConfig()).to(getattr(torch, as_dtype(dtype).numpy_name)).eval()
    models = {"": _accelerated(plain), ", frozen": _accelerated(plain, frozen=True)}
    for tokens in (16, 512):
        ids = torch.randint(plain.config.vocab_size, (1, tokens))
        with torch.no_grad():
            for model in models.values():
                _check(stage, model(ids)[0], plain(ids)[0])
            runs = [partial(model, ids) for model in (*models.values(), plain)]
            *ours, theirs = stage.in_turns(runs, _WARM_UP_SECONDS)
        for suffix, seconds in zip(models, ours, strict=True):
            yield Timing(f"BERT-base, {dtype}, {tokens} tokens{suffix}", seconds, "PyTorch", theirs)
