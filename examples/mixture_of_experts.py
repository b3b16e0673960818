"""A mixture-of-experts layer in two calls. Tokens are never copied into expert order, or back."""

import numpy as np

import anygemm as ag

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 512, 128, 256, 8, 2
generator = np.random.default_rng(0)
x, router, up, up_bias, down = (
    generator.standard_normal(shape, np.float32) / np.float32(8)
    for shape in (
        (TOKENS, WIDTH),
        (WIDTH, EXPERTS),
        (EXPERTS, WIDTH, HIDDEN),
        (EXPERTS, HIDDEN),
        (EXPERTS, HIDDEN, WIDTH),
    )
)

# Each token picks its two best experts. Sorting the picks by expert gives the groups.
scores = ag.gemm(x, router, epilogue="sigmoid")
experts = np.argsort(-scores)[:, :CHOSEN]
weights = np.take_along_axis(scores, experts, axis=1)
order = np.argsort(experts, axis=None, kind="stable")
tokens, offsets = order // CHOSEN, np.bincount(experts.ravel(), minlength=EXPERTS).cumsum()

hidden = ag.grouped_gemm(x, up, offsets=offsets, gather=tokens, bias=up_bias, epilogue="relu")
y = x.copy()  # the residual
ag.grouped_gemm(
    hidden,
    down,
    offsets=offsets,
    epilogue=lambda acc, weight: acc * weight,
    epilogue_inputs={"weight": weights.ravel()[order, None]},
    scatter=tokens,
    accumulate=True,
    out=y,
)

every = np.maximum(x @ up + up_bias[:, None], 0) @ down
expected = x + (weights[..., None] * every[experts, np.arange(TOKENS)[:, None]]).sum(1)
np.testing.assert_allclose(y, expected, atol=1e-4)
print("tokens for each expert:", np.diff(offsets, prepend=0))
