"""Finds the sentences that are closest in meaning to a question.

It downloads sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0, 90 MB), and needs `pip install transformers`.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import anygemm as ag

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough, and let it rise for an hour.",
    "The comet returns every seventy-six years.",
    "A flat tyre can be patched in ten minutes.",
    "Jupiter has dozens of moons.",
    "Bake the loaf until its crust is brown.",
    "Oil the chain before a long ride.",
]
QUESTIONS = {"How do I make bread?": {0, 4}, "What orbits in the solar system?": {1, 3}}

model, tokenizer = AutoModel.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def embed(texts):
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    return (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)


index = ag.pack(embed(SENTENCES))  # it keeps the norms, so each search reads it only once
for question, expected in QUESTIONS.items():
    (found,), (distances,) = ag.nearest(embed([question]), index, k=2, metric="cosine")
    print(question)
    for row, distance in zip(found.tolist(), distances.tolist(), strict=True):
        print(f"  {distance:.2f}  {SENTENCES[row]}")
    assert set(found.tolist()) == expected
