"""Writes an epilogue's graph as a C++ function over a span of accumulators."""

import math
import struct
from collections.abc import Sequence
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
        name = "acc" if self.nodes[position].op == "acc" else f"v{position}"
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
            case "convert" | "wrap":
                return f"{'convert' if node.op == 'convert' else 'c_cast'}<{node.dtype.cpp}>({args[0]})"
        if boundary := self._boundary(node):
            bound, below = boundary
            return f"{'' if below else '~'}span.col_below(v{bound})"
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


def epilogue_headers(graph: Graph) -> tuple[str, ...]:
    """The headers that an epilogue needs besides `math.hpp`."""
    used = {f"complex {node.op}" if node.dtype.kind == "complex" else node.op for node in graph.nodes}
    return tuple(header for header, ops in _HEADERS.items() if used.intersection(ops))


def epilogue_source(graph: Graph, inputs: Sequence[InputKind]) -> str:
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

    def indented(lines: list[str]) -> str:
        return "".join(f"\n    {line}" for line in lines)

    return _TEMPLATE.format(
        members=indented(members), fetches=", ".join(fetches), visits=indented(visits), body=indented(body)
    )
