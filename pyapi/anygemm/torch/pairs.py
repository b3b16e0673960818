"""Two products that meet in a Python epilogue. They are one kernel unless PyTorch has to see inside the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import anygemm as ag
from anygemm.operations.fused import traced
from anygemm_builder.epilogue.expression import Expr, as_expr
from anygemm_builder.epilogue.tracing import SECOND

from . import autocast, eager
from .replay import Replay


def is_fusable(*given: Any) -> bool:
    """Whether nothing among these tensors, Pairs and quantised weights needs a gradient, or is being traced."""
    halves = [half for each in given for half in (each if isinstance(each, ag.Pair) else [each])]
    return eager.kind_of(*[each for each in halves if not isinstance(each, ag.Quantized)]) == eager.PLAIN


def fused(a: Tensor, b: ag.Pair, **keywords: Any) -> Any:
    if isinstance(b.first, ag.Quantized) or isinstance(b.second, ag.Quantized):
        a, _ = autocast.narrowed(a, a.new_empty(0))
    else:
        (_, first), (a, second) = autocast.narrowed(a.new_empty(0), b.first), autocast.narrowed(a, b.second)
        b = ag.Pair(first, second)
    with torch.no_grad():
        return ag.gemm(a, b, **keywords)


def unfused(product: Callable[[Any, Any], Tensor], b: ag.Pair, bias: Any, epilogue: Any, has_rows: bool) -> Any:
    """`product` multiplies by one half of `b`, and adds one bias."""
    if not torch.compiler.is_compiling() or not callable(epilogue):
        traced(epilogue, None, lambda: "that of the products", paired=True)  # which raises what a kernel's call would
    biases = (bias.first, bias.second) if isinstance(bias, ag.Pair) else (bias, bias)
    replay = Replay([product(b.first, biases[0]), product(b.second, biases[1])], (has_rows, b.first.ndim > 1))
    # The function itself is called, so that torch.compile notices all that it reads.
    returned = epilogue(Expr("acc"), Expr("acc", detail=SECOND))
    if isinstance(returned, (tuple, list)):
        return tuple([replay.result(as_expr(each)) for each in returned])
    return replay.result(as_expr(returned))
