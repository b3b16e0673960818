"""Runs every linear layer of a sentence-embedding model through anygemm, and gets the same embeddings.

It downloads sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0, 90 MB), and needs `pip install transformers`.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import anygemm.torch

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Matrix multiplication is associative."]

where = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained(NAME).eval().to(where)
tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt").to(where)


@torch.no_grad()
def embed():
    states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
    return torch.nn.functional.normalize(states.sum(1))


expected = embed()
anygemm.torch.accelerate(model, frozen=True)  # frozen promises that the weights will not change
found = embed()

torch.testing.assert_close(found, expected)
assert not anygemm.torch.left_on_pytorch(model)
print(f"the embeddings differ by at most {(found - expected).abs().max():.1e}")
print("similarity to the first sentence:", anygemm.gemm(found, found[0]).tolist())
