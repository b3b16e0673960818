"""The state in a pickled plan. It is plain data, so it outlives any change to our private classes.

    {"format": 1, "operation": anygemm.gemm, "keywords": {...}, "target": {...}, "config": "JSON", "tuned": False}

`keywords` are the operation's own arguments by name. Among their values, each dict has one key, which says what the
value stands for: an "array", a "quantized" one, a "pair", a "per_group" mark, a "config", an "epilogue", or
"named" values.
"""

from dataclasses import dataclass
from typing import Any

from anygemm.epilogue import per_group
from anygemm_builder.epilogue.tracing import Step, Trace
from anygemm_builder.model.config import Config
from anygemm_builder.model.dtypes import DType, as_dtype
from anygemm_builder.model.quantized import QuantizedSpec
from anygemm_builder.model.tensors import TensorSpec

FORMAT = 1
_NUMBER_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}


@dataclass(frozen=True, eq=False)
class Halves:
    """The base of `anygemm.Pair`, with no checks. A stored plan uses it for a pair of specs."""

    first: Any
    second: Any


def to_plain(value: Any) -> Any:
    """Turns the value of a keyword into the plain data that a pickle holds."""
    match value:
        case Halves():
            return {"pair": to_plain([value.first, value.second])}
        case TensorSpec():
            return {"array": [value.shape, value.dtype.name, value.byte_strides]}
        case QuantizedSpec():
            return {"quantized": value.to_plain()}
        case per_group():
            return {"per_group": to_plain(value.values)}
        case Config():
            return {"config": value.to_json()}
        case Trace():
            return {"epilogue": [to_plain(list(value.steps)), list(value.outputs), value.returns_tuple]}
        case dict():
            return {"named": {name: to_plain(each) for name, each in value.items()}}
        case list():
            return list(map(to_plain, value))
        case tuple():
            return tuple(map(to_plain, value))
        case DType():
            return value.name
        case type():  # of a constant in an epilogue
            return value.__name__
    return value


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`."""
    match value:
        case {"array": [shape, dtype, byte_strides]}:
            return TensorSpec(shape, dtype, byte_strides=byte_strides)
        case {"quantized": plain}:
            return QuantizedSpec.from_plain(plain)
        case {"per_group": values}:
            return per_group(from_plain(values))
        case {"pair": values}:
            return Halves(*from_plain(values))
        case {"config": text}:
            return Config.from_json(text)
        case {"epilogue": [steps, outputs, returns_tuple]}:
            return Trace(tuple(_step(*each) for each in steps), tuple(outputs), returns_tuple)
        case {"named": values}:
            return {name: from_plain(each) for name, each in values.items()}
        case list() | tuple():
            return type(value)(map(from_plain, value))
    return value


def number_from(kind: str, text: str) -> Any:
    """The number that has this type's name and this `repr`."""
    return text == "True" if kind == "bool" else _NUMBER_TYPES[kind](text)


def _step(op: str, args: tuple[int, ...], detail: Any) -> Step:
    if op == "constant":
        detail = _NUMBER_TYPES[detail[0]], detail[1]
    elif op in ("cast", "astype"):
        detail = as_dtype(detail)
    return Step(op, args, detail)
