"""Loads the pickles of release 4b60035, which name that release's private modules.

Those modules' names lead here. Each class below keeps the shape that it had in that release, and must not change.
"""

from collections import namedtuple
from typing import Any

import anygemm
from anygemm.arrays.placement import device_named
from anygemm.planning import plans
from anygemm.planning.explanation import Explanation
from anygemm.planning.stored import to_plain

from .grouped.indices import OffsetError

__all__ = ["Explanation", "OffsetError", "device_named"]

Request = namedtuple("Request", "operation trace input_names out_dtypes backend device config precision")
Trace = namedtuple("Trace", "steps outputs returns_tuple")
Step = namedtuple("Step", "op args detail")
# Unpickling fills in the attributes of these: an operation's options, under their keywords' names.
ConvOptions = type("ConvOptions", (), {})
Gemm = type("Gemm", (), {"function": "gemm", "names": ("a", "b", "alpha", "beta", "c", "bias")})
Conv = type("Conv", (), {"function": "conv", "names": ("x", "w", "bias")})
Convolve2d = type("Convolve2d", (), {"function": "convolve2d", "names": ("image", "kernel")})
Nearest = type("Nearest", (), {"function": "nearest", "names": ("x", "y")})
Grouped = type(
    "Grouped", (), {"function": "grouped_gemm", "names": ("a", "b", "offsets", "gather", "scatter", "cols", "bias")}
)


def __getattr__(name: str) -> Any:
    """The old modules also defined public functions and classes, such as `gemm` and `Neighbours`."""
    return getattr(anygemm, name)


class Plan(plans.Plan):
    """Becomes an `anygemm.Plan` as it is loaded, by way of a state of format 1."""

    def __setstate__(self, state: Any) -> None:
        request, specs, target, config, tuned = state
        self.__class__ = plans.Plan  # type: ignore[assignment]
        operation = getattr(anygemm, request.operation.function)
        choice = {"target": target and vars(target), "config": config.to_json(), "tuned": tuned}
        self.__setstate__({"format": 1, "operation": operation, "keywords": _keywords(request, specs)} | choice)


def _keywords(request: Request, specs: tuple[Any, ...]) -> dict[str, Any]:
    """The call in format 1. `specs` are the operation's own arguments, the epilogue's inputs, and the outputs."""
    operation, trace = request.operation, request.trace
    options = dict(vars(getattr(operation, "options", operation)))
    options.pop("lists", None)
    marked = options.pop("per_group", ())
    values = [{"per_group": to_plain(each)} if at in marked else to_plain(each) for at, each in enumerate(specs)]
    first_input, first_out = len(operation.names), len(values) - len(request.out_dtypes)
    keywords = options | dict(zip(operation.names, values, strict=False))
    if (cols := keywords.pop("cols", None)) is not None:
        keywords["scatter"] = (keywords["scatter"], cols)
    if keywords.get("c") is not None and keywords["beta"] is None:
        keywords["beta"] = 0
    several = operation.function == "nearest" or (trace and trace.returns_tuple)
    keywords["out"] = tuple(values[first_out:]) if several else values[first_out]
    if any(each is not None for each in request.out_dtypes):
        keywords["out_dtype"] = request.out_dtypes if several else request.out_dtypes[0]
    if trace:
        inputs = dict(zip(request.input_names, values[first_input:first_out], strict=True))
        keywords |= {"epilogue": {"epilogue": to_plain(tuple(trace))}, "epilogue_inputs": {"named": inputs}}
    return keywords | {name: to_plain(getattr(request, name)) for name in ("backend", "device", "config", "precision")}
