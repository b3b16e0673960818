"""Writes an epilogue's graph as a C++ function over a span of accumulators."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anygemm_builder.model.dtypes import F32, F64, MASK, DType

from .expression import TRANSCENDENTAL
from .graph import Graph, Node

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "invert": "~{}",
    "real": "{}.re",
    "imag": "{}.im",
    "absolute": "anygemm::abs({})",
    "where": "select({}, {}, {})",
}

_HEADERS = {
    "math/division.hpp": ("floor_divide", "remainder", "fmod", "complex divide"),
    "math/powers.hpp": ("exp2", "log2", "log10", "power", "cbrt", "hypot"),
}

_LONG = TRANSCENDENTAL | {"floor_divide", "remainder", "fmod", "hypot", "sqrt", "divide", "floor", "trunc", "rint"}
"""The operations that take many instructions."""
_MOST_INLINED = 56
"""An epilogue whose functions have a greater `_length` in all calls one copy of each, instead of inlining every use.
The time that compilers take grows with the square of the length of straight code."""

_THEN, _ELSE = 1, 2  # the places of the two sides among the arguments of a `where`

Scope = tuple[tuple[int, int], ...]
"""The branches that a node lies in, outermost first. Each is a `where` node's position, and `_THEN` or `_ELSE`."""


class InputKind(NamedTuple):
    """What the C++ must know of one epilogue input. A scalar is passed by value, and varies in neither direction."""

    dtype: DType
    is_scalar: bool
    varies_along_rows: bool
    varies_down_columns: bool


def _literal(text: str, dtype: DType) -> str:
    if dtype is MASK:
        return "-1" if text == "True" else "0"
    if dtype.is_integer:
        return f"{dtype.cpp}({int(text) % 2**64}ull)" if abs(int(text)) >= 2**31 else text
    if dtype.kind == "complex":
        part, number = F64 if dtype.needs_f64 else F32, complex(text)
        return f"{dtype.cpp}{{{_literal(repr(number.real), part)}, {_literal(repr(number.imag), part)}}}"
    with np.errstate(over="ignore"):
        value = float(dtype.numpy.type(float(text)))
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if dtype is F32 else repr(value)
    bits = int.from_bytes(struct.pack("<f" if dtype is F32 else "<d", value), "little")
    return f"__builtin_bit_cast({dtype.cpp}, u{8 * dtype.size}({bits:#x}ull))"


class _Writer:
    def __init__(self, graph: Graph, inputs: Sequence[InputKind]) -> None:
        self.graph, self.nodes, self.inputs = graph, graph.nodes, inputs
        # A node that is the same all along a span is computed once for it, in one lane.
        self.varies: list[bool] = []
        self.predictable: list[bool] = []  # whether a node is independent of the accumulator
        for node in self.nodes:
            along = inputs[node.detail].varies_along_rows if node.op == "input" else node.op in ("acc", "col")
            self.varies.append(along or any(self.varies[arg] for arg in node.args))
            self.predictable.append(node.op != "acc" and all(self.predictable[arg] for arg in node.args))
        self.scopes = self._assign_scopes()
        self.inlines = sum(map(self._length, self.nodes)) <= _MOST_INLINED
        self.functions: dict[str, str] = {}
        """The definitions of the operations that are called, by name."""

    def _length(self, node: Node) -> int:
        """A rough measure of an operation's code. It is 0 for those that are never worth a call."""
        if node.op == "convert":  # the others saturate, or round in software
            return 0 if {node.dtype, self.nodes[node.args[0]].dtype} <= {F32, F64, MASK} else 1
        if node.op in ("minimum", "maximum") or (node.op == "multiply" and node.dtype.kind == "complex"):
            return 1
        return 8 if node.op in _LONG else 0

    def _assign_scopes(self) -> list[Scope]:
        """Puts each node in the innermost branch that holds all its uses. Only a predictable `where` has branches."""
        scopes: dict[int, Scope] = dict.fromkeys(self.graph.outputs, ())
        for position, node in reversed(list(enumerate(self.nodes))):
            branches = node.op == "where" and self.predictable[node.args[0]]
            for which, arg in enumerate(node.args):
                use = scopes[position]
                if branches and which in (_THEN, _ELSE):
                    use = (*use, (position, which))
                shared = scopes.get(arg, use)
                while use[: len(shared)] != shared:  # step outwards until this use is inside too
                    shared = shared[:-1]
                scopes[arg] = shared
        return [scopes[position] for position in range(len(self.nodes))]

    def body(self, scope: Scope = ()) -> list[str]:
        lines = []
        for position, node in enumerate(self.nodes):
            if self.scopes[position] == scope and node.op != "acc":
                args = [self.value(arg, self.varies[position]) for arg in node.args]
                if node.op == "where":
                    for side in (_THEN, _ELSE):
                        side_lines, args[side] = self._branch(position, side, args[side])
                        lines += side_lines
                lines.append(f"const auto v{position} = {self._expression(node, args)};")
        return lines

    def _branch(self, position: int, side: int, value: str) -> tuple[list[str], str]:
        """Writes one side of a `where`, and names its result. A span skips a costly side that it does not need."""
        scope = (*self.scopes[position], (position, side))
        lines = self.body(scope)
        inside = (node for node, its in zip(self.nodes, self.scopes, strict=True) if its[: len(scope)] == scope)
        if not any(node.op in TRANSCENDENTAL for node in inside):
            return lines, value
        node, name = self.nodes[position], f"{'then' if side == _THEN else 'else'}{position}"
        return [
            f"auto {name} = zeros<{node.dtype.cpp}, {'N' if self.varies[position] else 1}>();",
            f"if ({self._any(node.args[0], holds=side == _THEN)}) {{",
            *(f"  {line}" for line in lines),
            f"  {name} = {value};",
            "}",
        ], name

    def _any(self, condition: int, holds: bool) -> str:
        """Writes the test of whether a condition holds (or, without `holds`, fails) anywhere in the span."""
        if boundary := self._boundary(self.nodes[condition]):
            bound, below = boundary
            return f"span.{'starts_below' if below == holds else 'reaches'}(v{bound})"
        return f"any({'' if holds else '~'}v{condition})"

    def _boundary(self, node: Node) -> tuple[int, bool] | None:
        """Recognises `col < bound` and `bound <= col`. Returns the bound, and whether columns below it pass."""
        if node.op in ("less", "less_equal"):
            column, bound = node.args if node.op == "less" else node.args[::-1]
            if self.nodes[column].op == "col" and not self.varies[bound]:
                return bound, node.op == "less"
        return None

    def value(self, position: int, wide: bool) -> str:
        node = self.nodes[position]
        name = f"v{position}" if node.op != "acc" else "inputs.second" if node.detail else "acc"
        return f"broadcast<N>({name})" if wide and not self.varies[position] else name

    def _expression(self, node: Node, args: list[str]) -> str:
        match node.op:
            case "constant":
                return f"Vec<{node.dtype.cpp}, 1>({_literal(node.detail, node.dtype)})"
            case "input":
                source = self.inputs[node.detail]
                if source.is_scalar:
                    return f"Vec<{node.dtype.cpp}, 1>(params.in{node.detail})"
                return f"inputs.in{node.detail}{'.values()' if source.varies_along_rows else ''}"
            case "row" | "col" | "batch":
                return f"span.{node.op}_index()"
            case "add" if self._scales_accumulator(product := self.nodes[node.args[0]]):
                factors = (self.value(arg, wide=True) for arg in product.args)
                return f"multiply_add({', '.join(factors)}, {args[1]})"
            case "equal":
                for column, index in (node.args, node.args[::-1]):
                    if self.nodes[column].op == "col" and not self.varies[index]:
                        return f"span.col_is(v{index})"
        if boundary := self._boundary(node):
            bound, below = boundary
            return f"{'' if below else '~'}span.col_below(v{bound})"
        return _operation(node, args) if self.inlines or not self._length(node) else self._call(node, args)

    def _scales_accumulator(self, node: Node) -> bool:
        """Recognises `alpha * acc` in floats."""
        return node.op == "multiply" and node.dtype in (F32, F64) and self.nodes[node.args[1]].op == "acc"

    def _call(self, node: Node, args: list[str]) -> str:
        name, parameters = f"{node.op}_{node.dtype.cpp}", ["x", "y"][: len(args)]
        self.functions[name] = (
            f"template <class V>\n"
            f"AG_OUT_OF_LINE auto {name}({', '.join(f'V {each}' for each in parameters)}) "
            f"{{ return {_operation(node, parameters)}; }}\n"
        )
        return f"{name}({', '.join(args)})"


def _operation(node: Node, args: list[str]) -> str:
    if node.op in ("convert", "wrap"):
        return f"{'convert' if node.op == 'convert' else 'c_cast'}<{node.dtype.cpp}>({args[0]})"
    return _OPERATORS[node.op].format(*args) if node.op in _OPERATORS else f"anygemm::{node.op}({', '.join(args)})"


_TEMPLATE = """\
struct Epilogue {{
  template <class Span>
  struct Inputs {{{members}
  }};

  // `above` may hold the inputs of the same columns in an earlier row.
  template <class Span>
  AG_DEVICE static Inputs<Span> fetch(const Params& params, const Span& span, const Inputs<Span>* above = nullptr) {{
    return {{{fetches}}};
  }}

  template <class Visit>
  AG_DEVICE static void for_each_input(const Params& params, Visit visit) {{{visits}
  }}

  template <class Span, class Acc, int N, class Put>
  AG_DEVICE static void apply(const Params& params, const Span& span, const Vec<Acc, N>& acc,
                              const Inputs<Span>& inputs, Put put) {{{body}
  }}
}};"""


@lru_cache(maxsize=64)
def epilogue_headers(graph: Graph) -> tuple[str, ...]:
    """The headers that an epilogue needs besides `math.hpp`."""
    used = {f"complex {node.op}" if node.dtype.kind == "complex" else node.op for node in graph.nodes}
    return tuple(header for header, ops in _HEADERS.items() if used.intersection(ops))


@lru_cache(maxsize=64)
def epilogue_source(graph: Graph, inputs: tuple[InputKind, ...], paired: DType | None = None) -> str:
    """The C++ `Epilogue` struct. For a pair, `paired` is the type of the second accumulator."""
    writer = _Writer(graph, inputs)
    body = writer.body() + [
        f"put(Constant<{index}>{{}}, params.out{index}, {writer.value(output, wide=True)});"
        for index, output in enumerate(graph.outputs)
    ]
    members, fetches, visits = [], [], []
    for index, kind in enumerate(inputs):
        if kind.is_scalar:
            continue
        if kind.varies_along_rows:
            members.append(f"typename Span::template Fetched<{kind.dtype.cpp}> in{index};")
            fetch = f"span.fetch(params.in{index})"
        else:
            members.append(f"Vec<{kind.dtype.cpp}, 1> in{index};")
            fetch = f"span.fetch_one(params.in{index})"
        fetches.append(fetch if kind.varies_down_columns else f"above ? above->in{index} : {fetch}")
        visits.append(f"visit(params.in{index});")
    if second := paired or next((node.dtype for node in graph.nodes if node.op == "acc" and node.detail), None):
        members.append(f"Vec<{second.cpp}, Span::kLanes> second;")

    def indented(lines: list[str]) -> str:
        return "".join(f"\n    {line}" for line in lines)

    return "".join(writer.functions.values()) + _TEMPLATE.format(
        members=indented(members), fetches=", ".join(fetches), visits=indented(visits), body=indented(body)
    )
