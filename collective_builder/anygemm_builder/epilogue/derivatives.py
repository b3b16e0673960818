"""The derivative of each operation that an epilogue can trace. At kinks they follow PyTorch."""

import math
from collections.abc import Callable

from .expression import CLIP, Expr, power
from .tracing import Step

Rule = Callable[..., Expr]
"""It takes the gradient of the operation's value, that value, and the arguments. It gives one argument's gradient."""

_GELU_TANH = math.sqrt(8 / math.pi), 0.044715


def _where(condition: object, then: object, otherwise: object) -> Expr:
    return Expr("where", condition, then, otherwise)


def _shared(g: Expr, loses: Expr, is_tied: Expr) -> Expr:
    return _where(loses, 0, _where(is_tied, g * 0.5, g))


def _gated(g: Expr, x: Expr, weight: Expr, inner_slope: object) -> Expr:
    """The gradient of x in `x * weight`, where the weight is the sigmoid of a function with the slope `inner_slope`."""
    return g * (weight + x * (weight * (1 - weight)) * inner_slope)


def _gelu_slope(g: Expr, value: Expr, x: Expr) -> Expr:
    density = Expr("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * density * (2 - x * x)


def _gelu_tanh(g: Expr, value: Expr, x: Expr) -> Expr:
    (scale, cubic), square = _GELU_TANH, x * x
    weight = Expr("sigmoid", x * (scale + scale * cubic * square))
    return _gated(g, x, weight, scale + 3 * scale * cubic * square)


def _same(g: Expr, *_: Expr) -> Expr:
    return g


def _negated(g: Expr, *_: Expr) -> Expr:
    return -g


def _zero(g: Expr, *_: Expr) -> Expr:
    return _where(True, 0, g)


_RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "multiply": (lambda g, v, x, y: g * y, lambda g, v, x, y: g * x),
    "divide": (lambda g, v, x, y: g / y, lambda g, v, x, y: -g * v / y),
    "floor_divide": (_zero, _zero),
    "remainder": (_same, lambda g, v, x, y: -g * (x // y)),
    "fmod": (_same, lambda g, v, x, y: -g * Expr("rint", (x - Expr("fmod", x, y)) / y)),
    "negative": (_negated,),
    "absolute": (lambda g, v, x: _where(x > 0, g, _where(x < 0, -g, 0)),),
    "minimum": (lambda g, v, x, y: _shared(g, x > y, x == y), lambda g, v, x, y: _shared(g, x < y, x == y)),
    "maximum": (lambda g, v, x, y: _shared(g, x < y, x == y), lambda g, v, x, y: _shared(g, x > y, x == y)),
    "floor": (_zero,),
    "rint": (_zero,),
    "copysign": (lambda g, v, x, y: _where(x == 0, 0, g * Expr("copysign", 1.0, x) * Expr("copysign", 1.0, y)), _zero),
    "sqrt": (lambda g, v, x: g / (2 * v),),
    "cbrt": (lambda g, v, x: g / (3 * v * v),),
    "hypot": (lambda g, v, x, y: g * x / v, lambda g, v, x, y: g * y / v),
    "power": (
        lambda g, v, x, y: _where(y == 0, 0, g * y * power(x, y - 1.0)),
        lambda g, v, x, y: _where((x == 0) & (y >= 0), 0, g * v * Expr("log", x)),
    ),
    "exp": (lambda g, v, x: g * v,),
    "exp2": (lambda g, v, x: g * v * math.log(2),),
    "log": (lambda g, v, x: g / x,),
    "log2": (lambda g, v, x: g / (x * math.log(2)),),
    "log10": (lambda g, v, x: g / (x * math.log(10)),),
    "erf": (lambda g, v, x: g * Expr("exp", -x * x) * (2 / math.sqrt(math.pi)),),
    "tanh": (lambda g, v, x: g * (1 - v * v),),
    "sigmoid": (lambda g, v, x: g * (v * (1 - v)),),
    "silu": (lambda g, v, x: _gated(g, x, Expr("sigmoid", x), 1),),
    "gelu": (lambda g, v, x: g * Expr("gelu_slope", x),),
    "gelu_slope": (_gelu_slope,),
    "gelu_tanh": (_gelu_tanh,),
    "real": (_same,),
    "imag": (_zero,),
    "conjugate": (_same,),
    "where": (None, _same, _same),
}
_CLIPS: dict[str, tuple[Rule, ...]] = {
    "maximum": (lambda g, v, x, low: _where(x >= low, g, 0), lambda g, v, x, low: _where(x < low, g, 0)),
    "minimum": (lambda g, v, x, high: _where(x <= high, g, 0), lambda g, v, x, high: _where(x > high, g, 0)),
}
"""A value that lies on a bound keeps its whole gradient, where `maximum` and `minimum` would share it."""


def rules_of(step: Step) -> tuple[Rule | None, ...]:
    """The rule for each of a step's arguments. It is None for one that has no gradient, as in a comparison."""
    if step.op in ("cast", "astype"):
        return (_same if step.detail.is_inexact else None,)
    if step.op == "reduce":
        return (None if step.detail[0] in ("argmax", "argmin") else _same,)
    if step.op in _CLIPS and step.detail == CLIP:
        return _CLIPS[step.op]
    return _RULES.get(step.op) or (None,) * len(step.args)
