"""What to tell someone who asks for a function by the name that another library gives it."""

from typing import NoReturn

from anygemm_builder.model.errors import Error

_ADVICE = {
    "matmul dot mm bmm mv matvec vecmat gemv sgemm dgemm hgemm multiply batched_gemm": "anygemm.gemm(a, b)",
    "addmm baddbmm addmv": "anygemm.gemm(a, b, c=c, alpha=alpha, beta=beta)",
    "einsum tensordot inner outer": "anygemm.gemm on transposed or reshaped arrays",
    "linear dense": "anygemm.gemm(x, weight.T, bias=bias), or anygemm.torch.linear for gradients",
    "grouped group_gemm grouped_mm grouped_matmul ragged_dot gmm": "anygemm.grouped_gemm(a, b)",
    "conv1d conv2d conv3d convolution": "anygemm.conv(x, w), with channel_axis=1 for PyTorch's order",
    "convolve correlate correlate2d filter2d": "anygemm.convolve2d(image, kernel), or anygemm.conv not to flip it",
    "cdist pairwise_distances knn nearest_neighbors nearest_neighbours neighbors neighbours": "anygemm.nearest(x, y)",
}


class NoSuchName(Error, AttributeError):
    """A name that anygemm does not have, but for which it has another."""


def refuse(module: str, name: str) -> NoReturn:
    """Raises the error for an attribute that `module`, which is anygemm or one of its packages, does not have."""
    text = f"module {module!r} has no attribute {name!r}"
    advice = next((advice for names, advice in _ADVICE.items() if name.lower() in names.split()), None)
    if advice is None:
        raise AttributeError(text)
    raise NoSuchName(f"{text}; use {advice.replace('anygemm.gemm', module + '.gemm')}")
