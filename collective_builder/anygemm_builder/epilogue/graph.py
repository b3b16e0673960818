"""The graph of an epilogue, in which every value has a type, and the rules that give those types."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm_builder.model.dtypes import BOOL, C64, C128, F32, F64, I32, I64, MASK, U8, U16, U64, DType, widened
from anygemm_builder.model.errors import EpilogueError

from .expression import TRANSCENDENTAL


class Node(NamedTuple):
    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True)
class Graph:
    """A typed epilogue. Nodes follow their arguments, and an `input` node's detail is its place among the inputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def converting(source: DType, *destinations: DType) -> "Graph":
        """Makes the graph that only converts the accumulator, to one output of each destination type."""
        types = list(dict.fromkeys((source, *destinations)))
        nodes = (Node("acc", source), *(Node("convert", dtype, (0,)) for dtype in types[1:]))
        return Graph(nodes, tuple(map(types.index, destinations)))

    def uses(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.nodes)

    @property
    def work(self) -> int:
        """A rough count of the instructions that one element costs."""
        return sum(12 if node.op in TRANSCENDENTAL else 1 for node in self.nodes if node.args or node.op == "input")

    def with_inputs(self, kept: Sequence[int]) -> "Graph":
        """The same graph, for a list of inputs that holds only the `kept` ones."""
        nodes = (node._replace(detail=kept.index(node.detail)) if node.op == "input" else node for node in self.nodes)
        return Graph(tuple(nodes), self.outputs)

    def with_outputs(self, order: Sequence[int]) -> "Graph":
        return Graph(self.nodes, tuple(self.outputs[index] for index in order))

    def transposed(self) -> "Graph":
        other = {"row": "col", "col": "row"}
        return Graph(tuple(node._replace(op=other.get(node.op, node.op)) for node in self.nodes), self.outputs)


COMPARISONS = ("less", "less_equal", "equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_ON_COMPLEX = ("add", "subtract", "multiply", "divide", "negative", "equal", "conjugate")
_GIVE_FLOATS = TRANSCENDENTAL | {"divide", "sqrt", "hypot", "copysign"}
_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}


class GraphBuilder:
    """Builds a graph by the epilogue's type rules. Its methods take and return values as positions of nodes.

    All inexact arithmetic is done in one precision, f32 or f64. Integers keep their width, from 32 bits up.
    """

    def __init__(self, double: bool) -> None:
        self.real, self.complex = (F64, C128) if double else (F32, C64)
        self._positions: dict[Node, int] = {}
        self._nodes: list[Node] = []

    def add(self, op: str, dtype: DType, *args: int, detail: Any = None) -> int:
        node = Node(op, dtype, args, detail)
        if node not in self._positions:
            self._positions[node] = len(self._nodes)
            self._nodes.append(node)
        return self._positions[node]

    def dtype(self, value: int) -> DType:
        return self._nodes[value].dtype

    def whole_constant(self, value: int) -> int | None:
        """The number that a value stands for, if it is an integer constant."""
        node = self._nodes[value]
        return int(node.detail) if node.op == "constant" and node.dtype.is_integer else None

    def register_type(self, dtype: DType) -> DType:
        return {"bool": MASK, "float": self.real, "complex": self.complex}.get(dtype.kind) or widened(dtype)

    def convert(self, value: int, dtype: DType) -> int:
        node = self._nodes[value]
        if node.dtype is dtype:
            return value
        if node.dtype.kind == "complex" and dtype.kind not in ("complex", "bool"):
            raise EpilogueError(f"a complex value cannot be stored as {dtype}; choose a complex type, or take .real")
        return self.add("convert", dtype, value)

    def to_register(self, value: int) -> int:
        return self.convert(value, self.register_type(self.dtype(value)))

    def wrap(self, value: int, dtype: DType) -> int:
        return value if self.dtype(value) is dtype else self.add("wrap", dtype, value)

    def constant(self, number: complex) -> int:
        if isinstance(number, bool):
            dtype = MASK
        elif isinstance(number, int) and -(2**63) <= number < 2**64:
            wide = I64 if number < 2**63 else U64
            dtype = I32 if -(2**31) <= number < 2**31 else wide
        else:
            dtype = self.complex if isinstance(number, complex) else self.real
        return self.add("constant", dtype, detail=repr(number))

    def common_type(self, values: Iterable[int]) -> DType:
        values = list(values)
        types = {self.dtype(value) for value in values}
        for dtype in (self.complex, self.real, U64):
            if dtype in types:
                return dtype
        # As in NumPy, a small constant takes the type of the integer beside it.
        deciding = {self.dtype(value) for value in values if not self._is_small_natural(value)} - {MASK}
        if not deciding:
            return MASK if types == {MASK} else I32
        return deciding.pop() if len(deciding) == 1 else I64

    def _is_small_natural(self, value: int) -> bool:
        node = self._nodes[value]
        return node.op == "constant" and node.dtype is I32 and not node.detail.startswith("-")

    def alike(self, *values: int, wrap: bool) -> list[int]:
        """Converts values to their common type. If that is uint64, negative numbers wrap, or else become 0."""
        dtype = self.common_type(values)
        return [
            self.wrap(v, dtype) if wrap and dtype is U64 and self.dtype(v).kind == "int" else self.convert(v, dtype)
            for v in values
        ]

    def _compare_with_uint64(self, op: str, left: int, right: int) -> int:
        """Compares uint64 with a signed integer. No type holds both, so a negative number is settled first."""
        signed = left if self.dtype(left).kind == "int" else right
        negative = self.apply("less", signed, self.constant(0))
        if_negative = self.constant(op != "equal" and signed == left)
        return self.apply("where", negative, if_negative, self.add(op, MASK, *self.alike(left, right, wrap=False)))

    def _multiplied_out(self, base: int, exponent: int) -> int:
        if exponent < 0:
            return self.apply("divide", self.constant(1), self._multiplied_out(base, -exponent))
        if exponent == 1:
            return base
        half = self._multiplied_out(base, exponent // 2)
        square = self.apply("multiply", half, half)
        return self.apply("multiply", square, base) if exponent % 2 else square

    def _narrow_unsigned_type(self, values: Iterable[int]) -> DType | None:
        """uint8 or uint16, if NumPy would do bitwise operations on these values in that type."""
        numbers = {value: self.whole_constant(value) for value in values}
        types = {self.dtype(value) for value, number in numbers.items() if number is None} - {MASK, BOOL}
        if not types or not types <= {U8, U16}:
            return None
        dtype = U16 if U16 in types else U8
        return dtype if all(0 <= (number or 0) <= dtype.highest for number in numbers.values()) else None

    def apply(self, op: str, *args: int) -> int:
        result = self._in_registers(op, [self.to_register(arg) for arg in args])
        # Otherwise `~` would set the upper bits of the register, and give a negative number.
        narrow = self._narrow_unsigned_type(args) if op in BITWISE else None
        return self.wrap(result, narrow) if narrow else result

    def _in_registers(self, op: str, values: list[int]) -> int:
        if op == "where":
            condition = self.convert(values[0], MASK)
            then, otherwise = self.alike(*values[1:], wrap=False)
            return self.add(op, self.dtype(then), condition, then, otherwise)

        dtype = self.common_type(values)
        if op == "power" and dtype is not self.real and (exponent := self.whole_constant(values[1])):
            return self._multiplied_out(values[0], exponent)
        if dtype is self.complex:
            if op in ("real", "imag"):
                return self.add(op, self.real, *values)
            if op == "absolute":
                return self.apply("hypot", self.apply("real", *values), self.apply("imag", *values))
            if op not in _ON_COMPLEX:
                raise EpilogueError(f"{op} is not available for complex values; apply it to .real, .imag or abs()")
        elif op in ("real", "conjugate") or (op in ("floor", "rint") and dtype is not self.real):
            return values[0]
        elif op == "imag":
            return self.convert(self.constant(0), dtype)
        elif op in BITWISE:
            if dtype is self.real:
                raise EpilogueError(
                    "&, |, ^ and ~ need booleans or integers; put comparisons in brackets: (x > 0) & (x < 1)"
                )
        elif op in _GIVE_FLOATS:
            dtype = self.real
        elif dtype is MASK:
            dtype = MASK if op in _ON_BOOLS else I32
            op = _ON_BOOLS.get(op, op)

        if dtype is U64:
            if op in COMPARISONS and any(self.dtype(value).kind == "int" for value in values):
                return self._compare_with_uint64(op, *values)
            values = self.alike(*values, wrap=op in ("add", "subtract", "multiply", *BITWISE))
        values = [self.convert(value, dtype) for value in values]
        return self.add(op, MASK if op in COMPARISONS else dtype, *values)

    def astype(self, value: int, dtype: DType) -> int:
        value = self.to_register(value)
        if dtype.is_integer and self.dtype(value).is_integer:
            return self.wrap(value, dtype)
        if dtype.is_integer and self.dtype(value) is self.real:
            value = self.add("trunc", self.real, value)
        return self.convert(value, dtype)

    def finish(self, outputs: Iterable[int]) -> Graph:
        """Returns the graph of these outputs, without the nodes that they do not need."""
        outputs = tuple(outputs)
        needed = set(outputs)
        for position in reversed(range(len(self._nodes))):
            if position in needed:
                needed.update(self._nodes[position].args)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        kept = [self._nodes[old] for old in renumbered]
        nodes = [node._replace(args=tuple(renumbered[arg] for arg in node.args)) for node in kept]
        return Graph(tuple(nodes), tuple(renumbered[output] for output in outputs))
